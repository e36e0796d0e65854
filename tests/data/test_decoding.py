"""Each kind of image file gives the colours that a viewer shows."""

import struct
import zlib
from io import BytesIO

import numpy as np
import pytest
from PIL import Image

from fed.data.decoding import FAILURES, check, decode

GREY = np.arange(0, 240, 10, dtype=np.uint8).reshape(4, 6)
COLOUR = np.stack([GREY, GREY[::-1], 255 - GREY], axis=-1)


def saved(image, kind, **options):
    file = BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def shown(content):
    check(content)
    return np.asarray(decode(content)).astype(int)


@pytest.mark.parametrize(
    ("mode", "kind"),
    [("RGB", "BMP"), ("RGB", "WEBP"), ("RGBA", "PNG"), ("CMYK", "TIFF"), ("P", "PNG"), ("P", "GIF"), ("RGB", "TIFF")],
)
def test_colour(mode, kind):
    image = Image.fromarray(COLOUR).convert(mode, palette=Image.Palette.ADAPTIVE)
    assert (shown(saved(image, kind, lossless=True)) == COLOUR).all()


@pytest.mark.parametrize(("mode", "kind"), [("CMYK", "JPEG"), ("RGB", "HEIF")])
def test_lossy_colour(mode, kind):
    image = Image.new("RGB", (64, 64), (200, 30, 90)).convert(mode)
    assert abs(shown(saved(image, kind, quality=95)) - (200, 30, 90)).max() <= 3


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (GREY, "PNG"),
        (GREY.astype(np.uint16) * 257, "PNG"),
        ((GREY.astype(np.uint16) * 257).astype(">u2"), "TIFF"),
        (GREY.astype(np.int32) * 257, "TIFF"),
        (GREY.astype(np.int32) * 257, "PPM"),
        (GREY.astype(np.float32) / 255, "TIFF"),
        (GREY.astype(np.float32), "TIFF"),
        (GREY.astype(np.int32), "TIFF"),
        (GREY.astype(np.float32) * 257, "TIFF"),
    ],
)
def test_grey_of_any_depth(values, kind):
    assert (shown(saved(Image.fromarray(values), kind)) == GREY[..., None]).all()


def test_what_is_clear_shows_white():
    clear = Image.fromarray(np.array([[[0, 0, 0, 0], [0, 100, 0, 51]]], np.uint8))
    assert shown(saved(clear, "PNG")).tolist() == [[[255, 255, 255], [204, 224, 204]]]
    assert (shown(saved(Image.new("P", (2, 2)), "GIF", transparency=0)) == 255).all()
    assert (shown(saved(Image.new("LA", (2, 2)), "PNG")) == 255).all()


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP"])
def test_an_image_is_turned_once(kind):
    exif = Image.Exif()
    exif[0x0112] = 6
    assert (shown(saved(Image.fromarray(np.rot90(COLOUR)), kind, exif=exif, lossless=True)) == COLOUR).all()


@pytest.mark.filterwarnings("ignore:.*EXIF")
@pytest.mark.parametrize("exif", [b"garbage!garbage", b"II*\0"])
@pytest.mark.parametrize("kind", ["PNG", "WEBP"])
def test_damaged_exif_turns_nothing(kind, exif):
    assert (shown(saved(Image.fromarray(COLOUR), kind, exif=b"Exif\0\0" + exif, lossless=True)) == COLOUR).all()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "AVIF", "HEIF"])
def test_a_damaged_file_fails_its_check_or_else_decodes(kind):
    if kind == "AVIF" and ".avif" not in Image.registered_extensions():
        pytest.skip("this Pillow has no AVIF")
    content, rng = saved(Image.fromarray(COLOUR).resize((64, 64)), kind), np.random.default_rng(0)
    for at in rng.integers(len(content), size=25):
        damaged = content[:at] + bytes([content[at] ^ 4]) + content[at + 1 :]
        try:
            check(damaged)
        except FAILURES:
            continue
        assert decode(damaged).mode == "RGB"


def test_a_sliver_is_refused():
    with pytest.raises(ValueError, match="past the limit of 1,000 to 1"):
        check(saved(Image.new("L", (1, 30_000)), "PNG"))


def test_heic_without_its_extra_names_it(monkeypatch):
    content = saved(Image.new("RGB", (64, 64)), "HEIF")
    monkeypatch.delitem(Image.OPEN, "HEIF")
    monkeypatch.setattr(Image, "ID", [kind for kind in Image.ID if kind != "HEIF"])
    with pytest.raises(ValueError, match=r"fedprompt\[heic\]"):
        check(content)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [18_000, 100_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    small = saved(Image.new("L", (1, 1)), "PNG")
    header = b"IHDR" + struct.pack(">II", side, side) + small[24:29]
    with pytest.raises(ValueError, match="past the limit of 300,000,000 pixels"):
        check(small[:12] + header + struct.pack(">I", zlib.crc32(header)) + small[33:])
