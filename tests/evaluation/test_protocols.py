import random
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from fed import DatasetBase, Datum, UserError
from fed.evaluation.protocols import make_federation, summarise
from fed.settings.config import resolve


def items(count, seed, classes=10):
    pixels = np.random.default_rng(seed).integers(256, size=(count, 4, 4, 3), dtype=np.uint8)
    return [Datum(label=at % classes, classname=f"class_{at % classes}", pixels=pixels[at]) for at in range(count)]


def federation(dataset=None, centralised=False, **chosen):
    values = {"TRAINER.NAME": "PromptFL", "DATASET.NAME": "ImageFolder", "SEED": 1, "FED.NUM_CLIENTS": 4}
    cfg = resolve(values | {"PROTOCOL": "BRFL"} | {key.replace("__", "."): value for key, value in chosen.items()})
    dataset = dataset or DatasetBase(items(300, 0), val=items(20, 1), test=items(80, 2))
    clients = make_federation(cfg, {"things": dataset}, {}, centralised).clients
    return SimpleNamespace(
        train={name: client.train for name, client in clients.items()},
        streams={name: client.streams for name, client in clients.items()},
    )


def identities(examples):
    return {example.picture.identity for example in examples}


def test_the_four_streams():
    made = federation()
    trained = identities(example for train in made.train.values() for example in train)
    for client, streams in made.streams.items():
        assert {name: len(stream) for name, stream in streams.items()} == {"ori": 20, "corr": 20, "ooc": 20, "mix": 60}
        others = identities(one for other in made.streams if other != client for one in made.streams[other]["ori"])
        assert identities(streams["corr"]) == identities(streams["ori"])
        assert all(example.picture.corruption.severity == 5 for example in streams["corr"])
        assert not any(example.picture.corruption for example in streams["ori"] + streams["ooc"])
        assert identities(streams["ooc"]) <= others
        assert Counter(streams["mix"]) == Counter(streams["ori"] + streams["corr"] + streams["ooc"])
        assert streams["mix"][:20] != streams["ori"]
        assert not identities(streams["mix"]) & trained


def test_validation_streams_hold_no_test_image_and_leave_training_alone():
    test, val = federation(), federation(TEST__SPLIT="val")
    seen = [identities(one for streams in made.streams.values() for one in streams["mix"]) for made in (test, val)]
    assert not seen[0] & seen[1]
    assert test.train == val.train


def test_the_seed_and_the_content_decide_everything():
    shuffled = items(300, 0) + items(20, 1) + items(80, 2)
    random.Random(0).shuffle(shuffled)
    assert federation(DatasetBase(shuffled)) == federation()
    assert federation(SEED=2).train != federation().train


def test_a_list_that_is_both_val_and_test_is_pooled_once():
    both = items(100, 2)
    assert sum(map(len, federation(DatasetBase(items(300, 0), val=both, test=both)).train.values())) == 240


def test_test_images_never_pass_for_validation():
    both = items(100, 2)
    with pytest.raises(UserError, match="val images of things are its test images"):
        federation(DatasetBase(items(300, 0), val=both, test=both), PROTOCOL="official", TEST__SPLIT="val")


@pytest.mark.parametrize("partition", ["", "dirichlet"])
def test_the_official_protocol_keeps_the_split(partition):
    whole = federation(centralised=True, PROTOCOL="official")
    assert [len(whole.train["0"]), len(whole.streams["0"]["accuracy"])] == [300, 80]
    dealt = federation(PROTOCOL="official", FED__PARTITION=partition, FED__ALPHA=1)
    assert len(dealt.train) == 4
    assert Counter(one for train in dealt.train.values() for one in train) == Counter(whole.train["0"])
    tested = Counter(one for streams in dealt.streams.values() for one in streams["accuracy"])
    assert tested == Counter(whole.streams["0"]["accuracy"])


def test_classes_need_names_and_labels_without_gaps():
    with pytest.raises(UserError, match="no image with label 1"):
        federation(DatasetBase([item for item in items(100, 0) if item.label != 1]))
    with pytest.raises(UserError, match="no name for class 0"):
        federation(DatasetBase([Datum(label=item.label, pixels=item.pixels) for item in items(100, 0)]))


def test_streams_are_averaged_over_clients_and_then_over_streams():
    accuracies = [("things", "ori", 100), ("things", "ooc", 0), ("things", "ori", 50), ("things", "ooc", 50)]
    assert summarise("BRFL", accuracies) == ({"ori": 75, "ooc": 25, "avg": 50}, {})
