"""Whole runs under each partition, and what a run records of its course."""

from statistics import fmean, pstdev

import pytest

import support
from fed.data.partitions import PARTITIONS
from support import CLASSES, FEW_ITERATIONS, write_images

OFFICIAL = ["PROTOCOL", "official", "FED.ROUNDS", 2, "FED.FINETUNE_EPOCHS", 1]


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sites")
    write_images(folder / "avg", ["Blue Whale", *CLASSES[2:]], each=10)
    write_images(folder / "north", each=10, seed=1)
    write_images(folder / "south/train", each=4, seed=2)
    write_images(folder / "south/test", CLASSES[:2], each=7, seed=3)
    return folder


@pytest.mark.parametrize("partition", PARTITIONS)
def test_a_partition_serves_trainers_and_adapters_and_keeps_the_split(images, sites, backbone, tmp_path, partition):
    data, sizes = (sites, (79, 47)) if partition == "domain" else (images, (60, 36))
    keys = [*OFFICIAL, "FED.PARTITION", partition, "FED.NUM_CLIENTS", 2, "TTA.METHODS", "PL,TENT,TPT,COTE"]
    keys += [*FEW_ITERATIONS, "TTA.VIEWS", 2, "OPTIM.MAX_EPOCH", 2]
    results = support.train(
        data, backbone, tmp_path / "all", *keys, "TRAINER.ROWS", "COTE,FedOTP,pFedMoAP,CoOp", trainer="COTE"
    )
    assert len(results["methods"]) == 9
    assert sum(results["training_images"].values()) == sizes[0]
    for clients in results["clients"].values():
        assert sum(score["total"] for streams in clients.values() for score in streams.values()) == sizes[1]
    alone = support.train(data, backbone, tmp_path / "alone", *keys, "TRAINER.ROWS", "ZeroshotCLIP", trainer="COTE")
    assert alone["label_counts"] == results["label_counts"]


def test_domains_are_columns_and_spellings_are_one_class(sites, backbone, tmp_path, capsys):
    keys = [*OFFICIAL, "FED.PARTITION", "domain", "FED.CLIENTS_PER_DOMAIN", 2]
    results = support.train(sites, backbone, tmp_path, *keys, trainer="ZeroshotCLIP")
    assert "The class 'blue_whale' is also spelt 'Blue Whale'" in capsys.readouterr().out
    assert {label for counts in results["label_counts"].values() for label in counts} == set("012345")
    found = [score["accuracy"] for streams in results["clients"]["ZeroshotCLIP"].values() for score in streams.values()]
    groups = {"avg/": found[:2], "north": found[2:4], "south": found[4:], "avg": found}
    for figure, measure in (("methods", fmean), ("client_deviation", pstdev)):
        assert results[figure]["ZeroshotCLIP"] == pytest.approx({name: measure(own) for name, own in groups.items()})


def test_a_folder_without_domains_is_refused(train, refusal):
    assert "needs SITE/CLASS/IMAGE" in refusal(train, "run", *OFFICIAL, "FED.PARTITION", "domain")


@pytest.mark.parametrize("protocol", ["official", "BRFL"])
def test_sites_are_the_clients_unless_another_partition_is_named(sites, backbone, tmp_path, protocol):
    keys = ["PROTOCOL", protocol, "FED.ROUNDS", 1, "FED.NUM_CLIENTS", 2]
    results = support.train(sites, backbone, tmp_path / "sites", *keys, trainer="PromptFL")
    assert results["training_images"] == {"0": 25, "1": 30, "2": 24}
    tested = [next(iter(streams.values()))["total"] for streams in results["clients"]["PromptFL"].values()]
    assert tested == [15, 18, 14]
    assert ("ooc" in results["methods"]["PromptFL"]) == (protocol == "BRFL")
    pooled = support.train(sites, backbone, tmp_path / "pool", *keys, "FED.PARTITION", "dirichlet", trainer="PromptFL")
    assert pooled["num_clients"] == 2


@pytest.mark.parametrize("trainer", ["PromptFL", "pFedMoAP", "FedCSAP"])
def test_validation_scores_the_val_split_and_changes_no_training(train, tmp_path, trainer):
    watched = train("watched", "FED.VALIDATE_EVERY", 2, trainer=trainer)
    on_val = train("plain", "TEST.SPLIT", "val", trainer=trainer)
    assert [one["round"] for one in watched["rounds"][trainer] if "val_accuracy" in one] == [2, 3]
    assert watched["rounds"][trainer][-1]["val_accuracy"] == pytest.approx(on_val["methods"][trainer]["ori"])
    one, other = (support.stored_tensors(tmp_path / name) for name in ("watched", "plain"))
    assert all(tensor.equal(other[key]) for key, tensor in one.items())
