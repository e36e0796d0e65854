"""An image's side follows from its content."""

import shutil
from collections import Counter
from hashlib import sha256
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin

from fed.data.decoding import check
from fed.data.sides import side_of
from fed.data.subsets import keep_shots
from support import load_own, write_images

PIXELS = np.random.default_rng(0).integers(256, size=(24, 6, 6, 3), dtype=np.uint8)
PLACES = ["north/ant", "north/bee", "south/ant", "south/bee"]
STEPS = st.tuples(
    st.sampled_from(["add", "remove", "rename"]),
    st.integers(0, len(PIXELS) - 1),
    st.sampled_from(PLACES),
    st.text("019az", min_size=1, max_size=2),
    st.sampled_from([".png", ".bmp"]),
)


def sides(folder):
    dataset = load_own(folder, LAYOUT="sites")
    splits = {"train": dataset.train_x, "val": dataset.val, "test": dataset.test}
    return [(np.asarray(Image.open(item.impath)).tobytes(), side) for side, items in splits.items() for item in items]


@given(st.lists(STEPS, min_size=1, max_size=10))
def test_no_addition_removal_copy_or_renaming_moves_an_image(steps):
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for number, pixels in enumerate(PIXELS[:12]):
            (folder / PLACES[number % 4]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(folder / PLACES[number % 4] / f"{'m' if number < 4 else 'k'}{number}.png")
        known = dict(sides(folder))
        for action, number, place, name, suffix in steps:
            files = sorted(file for file in folder.glob("*/*/*") if not file.name.startswith("m"))
            if action == "add":  # which is often a copy
                Image.fromarray(PIXELS[number]).save(folder / place / f"{name}{suffix}")
            elif files and action == "remove":
                files[number % len(files)].unlink()
            elif files:
                file = files[number % len(files)]
                file.replace(folder / place / f"{name}{file.suffix}")
            assert all(known.setdefault(content, side) == side for content, side in sides(folder))


def test_the_shares_are_about_a_half_a_fifth_and_the_rest():
    found = Counter(side_of(str(number)) for number in range(10_000))
    assert [found[side] for side in ("train", "val", "test")] == pytest.approx([5000, 2000, 3000], abs=150)


def test_the_rule_never_changes():
    assert [side_of(str(number)) for number in range(8)] == [
        "test",
        "train",
        "train",
        "test",
        "val",
        "train",
        "test",
        "val",
    ]
    Image.new("RGB", (2, 3), (1, 2, 3)).save(file := BytesIO(), "BMP")
    assert check(file.getvalue(), closely=True).fingerprint == sha256(b"(2, 3)" + bytes([1, 2, 3] * 6)).hexdigest()[:32]


def test_metadata_and_a_lossless_format_change_no_fingerprint(tmp_path):
    def fingerprint(name, pixels=PIXELS[0], **options):
        Image.fromarray(pixels).save(tmp_path / name, **options)
        return check((tmp_path / name).read_bytes(), closely=True).fingerprint

    exif, text = Image.Exif(), PngImagePlugin.PngInfo()
    exif[0x010E] = "a caption"
    text.add_text("Title", "a caption")
    assert fingerprint("a.jpg") == fingerprint("b.jpg", exif=exif, comment="edited") != fingerprint("c.jpg", PIXELS[1])
    assert fingerprint("a.png") == fingerprint("b.png", pnginfo=text) == fingerprint("a.tif") != fingerprint("a.jpg")


def test_names_do_not_decide_the_shots(tmp_path):
    renamed = shutil.copytree(write_images(tmp_path / "one", ["ant", "bee"]), tmp_path / "other")
    for number, file in enumerate(sorted(renamed.glob("*/*"))):
        file.rename(file.with_name(f"x{99 - number}.png"))
    datasets = [load_own(tmp_path / name) for name in ("one", "other")]
    for dataset in datasets:
        keep_shots(dataset, 3, seed=1)
    one, other = ([item.checked.identity for item in dataset.train_x] for dataset in datasets)
    assert one == other
