import struct
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms import RandomResizedCrop

from fed import Datum, UserError
from fed.data import images
from fed.data.images import Corruption, Picture
from fed.data.views import View, crop_box


def noise(seed, size=32):
    return Picture.of(Datum(pixels=np.random.default_rng(seed).integers(256, size=(size, size, 3), dtype=np.uint8)))


def corrupted(picture, seed=1, severity=5, parameter_set=0):
    return Picture(picture.identity, picture.source, Corruption(seed, severity, parameter_set))


def test_a_corruption_is_fixed_by_the_seed_and_the_image():
    def rendered(seed):
        return [corrupted(noise(number), seed).render().tobytes() for number in range(20)]

    assert rendered(1) == rendered(1)
    assert sum(one != other for one, other in zip(rendered(1), rendered(2), strict=True)) > 15


def test_the_fifteen_are_drawn_evenly_and_the_set_follows_the_size(monkeypatch):
    calls = []
    monkeypatch.setattr(images, "corrupt", lambda image, *how: calls.append(how[:3]))
    for number in range(1500):
        corrupted(noise(number, size=2)).render()
    counts = Counter(calls)
    assert len(counts) == 15
    assert 65 < min(counts.values()) <= max(counts.values()) < 135
    assert calls[-1][1:] == (5, 32)
    corrupted(noise(0, size=100), severity=2).render()
    assert calls[-1][1:] == (2, 224)


def test_whatever_changes_the_pixels_changes_the_key():
    picture = noise(0)
    variants = [picture, noise(1), *(corrupted(picture, *how) for how in ((1, 5), (2, 5), (1, 4), (1, 5, 224)))]
    variants += [View(source, seed, number) for source in variants[:3] for seed in (1, 2) for number in (1, 2)]
    assert len({variant.key for variant in variants}) == len(variants)


def test_views_are_repeatable_and_differ_from_each_other():
    def views():
        return [View(noise(0), 1, number).render((16, 24)) for number in range(8)]

    assert {view.size for view in views()} == {(24, 16)}
    assert views() == views()
    assert len({view.tobytes() for view in views()}) == 8


@given(width=st.integers(1, 500), height=st.integers(1, 500), seed=st.integers(0, 99))
def test_a_crop_lies_inside_its_image(width, height, seed):
    left, top, right, bottom = crop_box(width, height, (0.08, 1), np.random.default_rng(seed))
    assert 0 <= left < right <= width
    assert 0 <= top < bottom <= height


def test_crops_follow_torchvisions_distribution():
    rng, image = np.random.default_rng(0), Image.new("RGB", (160, 100))
    torch.manual_seed(0)
    ours = np.array([crop_box(160, 100, (0.08, 1), rng) for _ in range(4000)])
    drawn = [RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(4000)]
    theirs = np.array([(left, top, left + wide, top + high) for top, left, high, wide in drawn])
    np.testing.assert_allclose([ours.mean(0), ours.std(0)], [theirs.mean(0), theirs.std(0)], atol=2)


def test_sixteen_bit_and_rotated_files_show_what_a_viewer_shows(tmp_path):
    Image.fromarray(np.full((2, 3), 128 * 256, np.uint16)).save(tmp_path / "deep.png")
    assert Picture.of(Datum(str(tmp_path / "deep.png"))).render().getpixel((0, 0)) == (128, 128, 128)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (30, 20)).save(tmp_path / "phone.jpg", exif=exif)
    assert Picture.of(Datum(str(tmp_path / "phone.jpg"))).render().size == (20, 30)


@pytest.mark.parametrize("suffix", ["png", "jpg"])
@pytest.mark.parametrize("kept", [0, 0.7])
def test_a_broken_file_is_named_when_it_is_first_read(tmp_path, suffix, kept):
    path = tmp_path / f"broken.{suffix}"
    noise(0, size=64).render().save(path)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(UserError, match=f"broken.{suffix}.*replace or remove"):
        Picture.of(Datum(str(path)))


def test_a_photograph_is_turned_though_another_exif_field_is_odd(tmp_path):
    entries = struct.pack("<HHII", 0x112, 3, 1, 6) + struct.pack("<HHI4s", 0x11A, 2, 3, b"72")  # a resolution as text
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)
    Image.new("RGB", (30, 20)).save(tmp_path / "odd.jpg", exif=exif)
    assert Picture.of(Datum(str(tmp_path / "odd.jpg"))).render().size == (20, 30)
