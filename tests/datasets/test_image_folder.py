import shutil
import unicodedata

import pytest

from fed import UserError
from fed._config import resolve
from fed._experiment import load_dataset
from support import write_images


def load(folder):
    return load_dataset(resolve({"TRAINER.NAME": "CoOp", "DATASET.NAME": "ImageFolder", "DATASET.ROOT": str(folder)}))


def sizes(dataset):
    return [len(dataset.train_x), len(dataset.val), len(dataset.test)]


def test_plain_class_folders_get_a_fixed_split(tmp_path):
    dataset = load(write_images(tmp_path / "data", ("bus", "train"), each=10))
    assert (sizes(dataset), dataset.official_split) == ([10, 4, 6], False)
    assert {(item.label, item.classname) for item in dataset.test} == {(0, "bus"), (1, "train")}
    assert load(tmp_path / "data").test == dataset.test


@pytest.mark.parametrize("scored", ["test", "Test", "val"])
def test_a_given_split_is_kept_and_labels_span_it(tmp_path, scored):
    write_images(tmp_path / "train", ("ant", "bee", "cat"), each=3)
    write_images(tmp_path / scored, ("bee", "cat"), each=2)
    dataset = load(tmp_path)
    assert (sizes(dataset), dataset.official_split) == ([9, 0, 4], True)
    assert {(item.label, item.classname) for item in dataset.test} == {(1, "bee"), (2, "cat")}


def test_clutter_is_passed_over_and_accents_are_one_class(tmp_path):
    write_images(tmp_path / "train", ("crème", "tea"), each=2)
    write_images(tmp_path / "test", (unicodedata.normalize("NFD", "crème"), "tea"), each=2)
    for name in ("README.txt", "train/.DS_Store", "train/tea/._0.png", "train/tea/Thumbs.db", "train/tea/notes.pdf"):
        (tmp_path / name).write_text("clutter")
    for name in ("__MACOSX", "train/.ipynb_checkpoints", "train/tea/@eaDir"):
        shutil.copytree(tmp_path / "test/tea", tmp_path / name)
    dataset = load(tmp_path)
    assert sizes(dataset) == [4, 0, 4]
    assert {item.classname for item in dataset.train_x + dataset.test} == {"crème", "tea"}


@pytest.mark.parametrize(
    ("folders", "words"),
    [
        (["only"], "has 1 class folders"),
        (["site/cat", "other/cat"], "inside what would be the class"),
        (["train/cat", "train/dog", "test"], "is no split of class folders"),
    ],
)
def test_an_unclear_layout_is_explained(tmp_path, folders, words):
    with pytest.raises(UserError, match=words):
        load(write_images(tmp_path / "data", folders, each=1))


def test_an_empty_class_is_named(tmp_path):
    (write_images(tmp_path / "data", each=1) / "yak").mkdir()
    with pytest.raises(UserError, match=r"'yak'.*holds no image"):
        load(tmp_path / "data")
