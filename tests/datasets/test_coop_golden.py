"""The few-shot draw and the base/new cut, against values from CoOp's own dataset classes."""

import hashlib
from pathlib import Path

import pytest
from yacs.config import CfgNode

from fed import DATASET_REGISTRY
from fed.data.subsets import keep_classes, keep_shots

DATA = Path(__file__).parents[3] / "shared" / "data"
pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="needs the image samples in ../shared")

GOLDEN = {
    ("Caltech101", "all"): (
        (400, 200, 999),
        ("face", "yin_yang"),
        "d5e90f813d9802f84e331f5ed98b8d70a7e435c51c0a30f77565c59c23080955",
        "b19061462d60e5a3d4790adf44495374abdf654d71d123bab12cecd66218adc3",
    ),
    ("Caltech101", "base"): (
        (200, 100, 500),
        ("face", "helicopter"),
        "014533a46023d11db6ef09db57d931a1cc06646931dbb3006078b59eeb10f7e3",
        "80c412a2050a1cc1622137dacae58eddbadec96c2c7d73fa8beb64af8a1d3316",
    ),
    ("Caltech101", "new"): (
        (200, 100, 499),
        ("ibis", "yin_yang"),
        "32dbbe990de5cefd74df962b273576353d4c93a282b8b2171fd27dafd6430736",
        "8c951c554a246a18bec751878bac75f43f4ef9a71861c31b6027400730a90a1d",
    ),
    ("OxfordFlowers", "all"): (
        (408, 204, 1020),
        ("pink primrose", "blackberry lily"),
        "e7e86af93c0a7490b24fa39d38f5df1d0be8dbc500a9ccf44fcf2d83bb17c9ef",
        "c1de2d1d1b3993b3709f021348eac92e474f10a1d62bf6b58dfb61327d60794d",
    ),
    ("OxfordFlowers", "base"): (
        (204, 102, 510),
        ("pink primrose", "petunia"),
        "03bf3acd868bba1b1f926faa9bb633554591649a1ea70dd45f39e17c960a4d2b",
        "94550cca608fda2707b4c8cb28709c01d3706f5cade606e4a42ef59dedd5fb26",
    ),
    ("OxfordFlowers", "new"): (
        (204, 102, 510),
        ("wild pansy", "blackberry lily"),
        "55ae0f5303b7315b0a2f5beec3c558823371e7cf57f4f87f8c8108b650b205d2",
        "8736a8d5a5ddf671b80927fa35c4cf783f9e2cb14843b00103b1020d018974d1",
    ),
    ("EuroSAT", "all"): (
        (40, 40, 300),
        ("Annual Crop Land", "Sea or Lake"),
        "3d1ac77d77e6aa8b0fda66f1c2ab495ef1a0cb6c9b021c5095205978b5237ad6",
        "c409f098d1e7dc20d91ed128781c4bda0f7ebf0d8bd3598acdf4dbf5a6ad16f5",
    ),
    ("EuroSAT", "base"): (
        (20, 20, 150),
        ("Annual Crop Land", "Industrial Buildings"),
        "eb5c9d012ec195d54099abbd8cd27e55e891196fa8a66badd154a2610d7f581f",
        "8901692b50ea9637773c370f2be10f9d25f9345cdde1683b3cf6e5d2b24bb4b2",
    ),
    ("EuroSAT", "new"): (
        (20, 20, 150),
        ("Pasture Land", "Sea or Lake"),
        "cfa5ee4bc007dcb86dbf07d7a870e30af86f5b051b074b3292b773b27532240c",
        "a76839ee1000279afa011c0f53007dad1e5e15bde7f5e1f31b2eb0a321d2b82c",
    ),
}


def four_shots(name, which, seed):
    dataset = DATASET_REGISTRY.get(name)(CfgNode({"DATASET": {"ROOT": str(DATA)}}))
    keep_shots(dataset, 4, seed)
    keep_classes(dataset, which)
    return dataset


def digest(dataset, items):
    images = DATA / dataset.folder / dataset.image_dir
    names = (Path(item.impath).relative_to(images).as_posix() for item in items)
    return hashlib.sha256("\n".join(names).encode()).hexdigest()


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize(("name", "which"), GOLDEN)
def test_the_draw_equals_coops(name, which, seed):
    sizes, ends, *digests = GOLDEN[name, which]
    dataset = four_shots(name, which, seed)
    names = {item.label: item.classname for item in dataset.train_x}
    assert (len(dataset.train_x), len(dataset.val), len(dataset.test)) == sizes
    assert (names[0], names[len(names) - 1]) == ends
    assert digest(dataset, dataset.train_x) == digests[seed - 1]
    assert dataset.official_split


@pytest.mark.parametrize(("seed", "start"), [(1, "d34d0d55b47089ab"), (2, "582186dfefa43bcf")])
def test_val_is_drawn_next_from_the_same_generator(seed, start):
    dataset = four_shots("EuroSAT", "all", seed)
    assert digest(dataset, dataset.val).startswith(start)


@pytest.mark.parametrize("name", ["Caltech101", "EuroSAT"])
def test_class_folders_give_the_split_files_labels_and_names(name, tmp_path):
    official = four_shots(name, "all", 1)
    (tmp_path / official.folder).mkdir()
    (tmp_path / official.folder / official.image_dir).symlink_to(DATA / official.folder / official.image_dir)
    raw = DATASET_REGISTRY.get(name)(CfgNode({"DATASET": {"ROOT": str(tmp_path)}}))
    assert {(item.label, item.classname) for item in raw.test} == {(i.label, i.classname) for i in official.test}
