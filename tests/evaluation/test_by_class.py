import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fed import DatasetBase, Datum, UserError
from fed.evaluation.by_class import class_ranges
from fed.evaluation.protocols import make_federation, summarise
from fed.settings.config import resolve

# The number of classes, and of each client's, in FedTPG's benchmark.
NINE = {
    "Caltech101": (100, [20, 30]),
    "OxfordFlowers": (102, [20, 20, 11]),
    "FGVCAircraft": (100, [20, 30]),
    "UCF101": (101, [20, 20, 11]),
    "OxfordPets": (37, [19]),
    "Food101": (101, [20, 20, 11]),
    "DescribableTextures": (47, [24]),
    "StanfordCars": (196, [20] * 4 + [18]),
    "SUN397": (397, [20] * 9 + [19]),
}


def dataset(classes):
    """Each image's pixels spell its class and its split."""

    def items(split):
        pixels = [np.array([[[*divmod(label, 256), split]]], dtype=np.uint8) for label in range(classes)]
        return [Datum(label=label, classname=f"n_{label}", pixels=pixels[label]) for label in range(classes)]

    return DatasetBase(items(0), val=items(1), test=items(2))


def spelled(examples, classes):
    """Checks that labels point at the right names, and gives the splits that the images come from."""
    for example in examples:
        high, low, _ = map(int, example.picture.source[0, 0])
        assert classes.names[example.label] == f"n {256 * high + low}"
    assert len(examples) == len(classes.names)
    return {int(example.picture.source[0, 0, 2]) for example in examples}


def config(protocol, **chosen):
    return resolve({"TRAINER.NAME": "FedCSAP", "DATASET.NAME": "all", "PROTOCOL": protocol, "SEED": 1, **chosen})


def test_the_nine_datasets_give_30_clients_and_593_base_classes():
    cfg = config("base2new")
    assert cfg.DATASET.NAME.split(",") == list(NINE)
    assert (cfg.DATASET.NUM_SHOTS, cfg.FED.ROUNDS, cfg.FED.FRACTION) == (8, 500, 1)
    made = make_federation(cfg, {name: dataset(classes) for name, (classes, _) in NINE.items()}, {}, False)
    sizes = [len(client.classes.names) for client in made.clients.values()]
    assert sizes == [size for _, of_dataset in NINE.values() for size in of_dataset]
    assert (len(sizes), sum(sizes)) == (30, 593)
    for client in made.clients.values():
        assert (spelled(client.train, client.classes), spelled(client.streams["local"], client.classes)) == ({0}, {2})
    for base, new in zip(made.held_out[::2], made.held_out[1::2], strict=True):
        trained = [name for client in made.clients_of(base.dataset) for name in made.clients[client].classes.names]
        assert list(base.classes.names) == trained
        assert base.classes.names + new.classes.names == tuple(f"n {at}" for at in range(NINE[base.dataset][0]))
        assert spelled(base.examples, base.classes) == spelled(new.examples, new.classes) == {2}
    classes, pooled = made.pooled()
    assert spelled(pooled, classes) == {0}


@given(classes=st.integers(2, 1200), each=st.integers(2, 60))
def test_every_class_goes_to_one_client(classes, each):
    runs = class_ranges(classes, each)
    assert [label for run in runs for label in run] == list(range(classes))
    assert all(len(run) == each for run in runs[:-1])
    assert min(classes, each / 2) <= len(runs[-1]) <= 1.5 * each


def test_validation_scores_no_test_image():
    made = make_federation(config("base2new", **{"TEST.SPLIT": "val"}), {"one": dataset(60)}, {}, False)
    assert {int(example.picture.source[0, 0, 2]) for examples in made.test_sets() for example in examples} == {1}


def test_cross_dataset_gives_200_clients_and_tests_each_target_whole():
    cfg = config("cross_dataset")
    made = make_federation(cfg, {"source": dataset(1000)}, {"one": dataset(7), "other": dataset(200)}, False)
    assert (len(made.clients), cfg.FED.FRACTION) == (200, 0.1)
    assert {len(client.classes.names) for client in made.clients.values()} == {5}
    assert [(test.column, len(test.classes.names), spelled(test.examples, test.classes)) for test in made.held_out] == [
        ("one", 7, {2}),
        ("other", 200, {2}),
    ]
    assert made.clients_of("one") == list(made.clients)


def test_too_few_classes_or_test_images_are_named():
    with pytest.raises(UserError, match="tiny has 3 classes; base and new need two"):
        make_federation(config("base2new"), {"tiny": dataset(3)}, {}, False)
    lacking = dataset(8)
    del lacking.test[4:]
    with pytest.raises(UserError, match="lacking has no test image of its classes 'n 4' to 'n 7'"):
        make_federation(config("base2new"), {"lacking": lacking}, {}, False)


def test_harmonic_means_are_the_published_ones():
    clip = [("all", "local", 76.72), ("all", "base", 70.51), ("all", "new", 75.78)]
    assert summarise("base2new", clip)[0]["hm"] == pytest.approx(74.24, abs=0.01)  # from rounded terms
    coop = [("all", "base", 82.69), ("all", "new", 63.22)]
    assert summarise("coop_base2new", coop)[0]["hm"] == pytest.approx(71.66, abs=0.005)


def test_clients_are_averaged_within_a_dataset_and_the_hm_is_of_the_averages():
    scores = [("a", "local", 100), ("a", "local", 60), ("b", "local", 40)]
    scores += [("a", "base", 50), ("a", "new", 0), ("b", "base", 70), ("b", "new", 60)]
    overall, each = summarise("base2new", scores)
    assert overall == pytest.approx({"local": 60, "base": 60, "new": 30, "hm": 45})
    assert each["a"] == {"local": 80, "base": 50, "new": 0, "hm": 0}


def test_the_cross_dataset_mean_is_over_the_targets():
    scores = [("a", "local", 90), ("b", "b", 10), ("c", "c", 30)]
    assert summarise("cross_dataset", scores)[0] == {"local": 90, "b": 10, "c": 30, "avg": 20}
