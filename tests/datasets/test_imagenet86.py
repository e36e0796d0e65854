"""BRFL's ImageNet, on small folders in the real layouts."""

import os
import pickle
import shutil
from importlib.resources import files

import numpy as np
import pytest
from PIL import Image
from timm.data import ImageNetInfo
from yacs.config import CfgNode

import support
from fed import DATASET_REGISTRY, UserError
from fed.datasets.imagenet86 import LABELS_AT_32, PLACES, WORDNET_IDS

ALL_IDS = ImageNetInfo().label_names()
WRITTEN_PLACES = [0, *map(int, PLACES)]  # the tench is not one of the 86
V2 = "imagenetv2/imagenetv2-matched-frequency-format-val"


def picture(place, number):
    """Its first pixel says which of the 1,000 classes it is."""
    pixels = np.random.default_rng([place, number]).integers(0, 256, (32, 32, 3), dtype=np.uint8)
    pixels[0, 0] = *divmod(place, 256), 0
    return pixels


def place_of(item):
    high, low, _ = (np.asarray(Image.open(item.impath)) if item.pixels is None else item.pixels)[0, 0].tolist()
    return 256 * high + low


def write_batch(path, numbers):
    labels = [449, *map(int, LABELS_AT_32)] * len(numbers)
    data = np.stack([picture(place, at).transpose(2, 0, 1).ravel() for at in numbers for place in WRITTEN_PLACES])
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".npz":
        np.savez(path, data=data, labels=labels)
    else:
        path.write_bytes(pickle.dumps({"data": data, "labels": labels, "mean": data.mean(0)}, protocol=3))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    homes = {"imagenet/images/train": 3, "imagenet/images/val": 1, V2: 1}
    homes |= {"imagenet-adversarial/imagenet-a": 2, "imagenet-rendition/imagenet-r": 3}
    for first, (home, each) in enumerate(homes.items()):
        for place in range(1000) if home == V2 else WRITTEN_PLACES:
            (folder := root / home / (str(place) if home == V2 else ALL_IDS[place])).mkdir(parents=True)
            for number in range(each):
                Image.fromarray(picture(place, 100 * first + number)).save(folder / f"{number}.png")
        names = "".join(f"{wordnet_id} thing {place}\n" for place, wordnet_id in enumerate(ALL_IDS))
        (root / home.split("/")[0] / "classnames.txt").write_text(names)
    for number in range(1, 11):  # as the two kinds of archive unpack
        name = f"train_data_batch_{number}"
        write_batch(root / "imagenet32" / (name if number % 2 else f"Imagenet32_train_npz/{name}.npz"), [number])
    write_batch(root / "imagenet32/val_data", [11, 12])
    return root


def load(name, root):
    return DATASET_REGISTRY.get(name)(CfgNode({"DATASET": {"ROOT": str(root)}}))


def test_the_classes_are_those_that_timm_lists_for_both_a_and_r():
    a, r = (set(files("timm.data").joinpath(f"_info/imagenet_{one}_synsets.txt").read_text().split()) for one in "ar")
    assert list(WORDNET_IDS) == sorted(a & r) == [ALL_IDS[int(place)] for place in PLACES]


@pytest.mark.parametrize(
    ("name", "sizes", "first"), [("ImageNet86", (3, 1), "thing 6"), ("ImageNet32", (10, 2), "stingray")]
)
def test_every_set_has_the_same_86_labels(root, name, sizes, first):
    dataset = load(name, root)
    sets = [dataset.train_x, dataset.test, *dataset.shifted_sets().values()]
    assert [len(items) for items in sets] == [86 * each for each in (*sizes, 2, 1, 3)]
    assert all(place_of(item) == int(PLACES[item.label]) for items in sets for item in items)
    assert (dataset.train_x[0].classname, dataset.official_split) == (first, True)


def test_imagenet32s_pixels_come_out_as_they_went_in(root):
    assert np.array_equal(load("ImageNet32", root).test[0].pixels, picture(6, 11))


def test_brfl_scores_the_natural_streams_and_keeps_them_out_of_validation(root, backbone, tmp_path, capsys):
    keys = ["--root", root, "TTA.METHODS", "TENT", "FED.ROUNDS", 1, "FED.FINETUNE_EPOCHS", 0, "FED.ALPHA", 0.01]
    results = support.train("imagenet32", backbone, tmp_path / "test", *keys)
    *streams, mean = results["methods"]["TENT"].items()
    assert [name for name, _ in streams] == ["ori", "a", "v2", "r", "ooc", "mix"]
    assert mean == ("avg", pytest.approx(sum(score for _, score in streams) / 6))
    assert "Method Ori A V2 R OoC Mix Avg" in " ".join(capsys.readouterr().out.split())
    chosen_on = support.train("imagenet32", backbone, tmp_path / "val", *keys, "TEST.SPLIT", "val")
    assert list(chosen_on["methods"]["TENT"]) == ["ori", "corr", "ooc", "mix", "avg"]


def test_a_client_with_no_share_of_a_stream_is_left_out_of_its_mean(root, backbone, tmp_path, capsys):
    keys = ["--root", root, "FED.NUM_CLIENTS", 60, "FED.ALPHA", 100]
    results = support.train("imagenet86", backbone, tmp_path, *keys, trainer="ZeroshotCLIP")
    scores = [streams["v2"]["accuracy"] for streams in results["clients"]["ZeroshotCLIP"].values() if "v2" in streams]
    assert f"{60 - len(scores)} clients get no image of the stream 'v2'" in capsys.readouterr().out
    assert results["methods"]["ZeroshotCLIP"]["v2"] == pytest.approx(np.mean(scores))
    assert list(results["methods"]["ZeroshotCLIP"])[:4] == ["ori", "a", "v2", "r"]


def test_what_is_missing_or_unsafe_is_named(root, tmp_path):
    class Intruder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "intruded"),)

    copy = shutil.copytree(root, tmp_path / "data")
    shutil.rmtree(copy / "imagenet-rendition/imagenet-r" / WORDNET_IDS[3])
    with pytest.raises(UserError, match=f"imagenet-r lacks the class folder {WORDNET_IDS[3]}"):
        load("ImageNet86", copy).shifted_sets()
    for content in (pickle.dumps(Intruder()), (copy / "imagenet32/val_data").read_bytes()[:999]):
        (copy / "imagenet32/val_data").write_bytes(content)
        with pytest.raises(UserError, match="val_data is not a file of ImageNet32"):
            load("ImageNet32", copy)
    assert not (tmp_path / "intruded").exists()
    (copy / "imagenet32/train_data_batch_3").unlink()
    with pytest.raises(UserError, match="holds no train_data_batch_3"):
        load("ImageNet32", copy)
