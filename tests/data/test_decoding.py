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


@pytest.mark.parametrize("bits", [8, 10, 12, 14])
@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_a_cameras_fewer_bits_in_a_16_bit_file(bits, kind):
    content = saved(Image.fromarray(GREY.astype(np.uint16) << (bits - 8)), kind)
    assert (shown(content) == GREY[..., None]).all()
    assert check(content).variant  # so that features cached from the black image are not used


def test_only_images_whose_pixels_changed_have_new_cache_keys():
    same = [Image.fromarray(COLOUR), Image.fromarray(GREY.astype(np.uint16) * 257), Image.fromarray(GREY.astype("f"))]
    assert not any(check(saved(image, "TIFF")).variant for image in same)


@pytest.mark.parametrize(
    "values",
    [GREY.astype(np.int32) - 100, GREY.astype(np.uint16) // 50, GREY.astype("f") / 100, GREY.astype("f") * 1e4],
)
def test_a_depth_that_cannot_be_told_is_refused(values):
    with pytest.raises(ValueError, match="bit depth"):
        check(saved(Image.fromarray(values), "TIFF"))


def deep_colour_png(values):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", *values.shape[1::-1], 16, 2, 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def test_deep_colour_is_read_or_refused_and_never_black():
    assert (shown(deep_colour_png(COLOUR.astype(int) * 257)) == COLOUR).all()
    with pytest.raises(ValueError, match="nearly black"):
        check(deep_colour_png(COLOUR.astype(int) * 4))


@pytest.mark.parametrize(("mode", "kind"), [("RGB", "JPEG"), ("RGBA", "PNG"), ("P", "GIF")])
def test_a_very_large_image_is_shrunk_as_it_is_decoded(mode, kind, monkeypatch):
    image = Image.radial_gradient("L").resize((1000, 610)).convert("RGB").convert(mode, dither=Image.Dither.NONE)
    whole = decode(content := saved(image, kind))
    monkeypatch.setattr("fed.data.decoding._LARGEST_KEPT", 400_000)
    monkeypatch.setattr("fed.data.decoding._SHRUNK_TO", 100_000)
    assert abs(shown(content) - np.asarray(whole.reduce(4))).mean() < 1
    assert check(content).variant


@pytest.mark.parametrize("bits", [8, 10, 12, 14])
def test_a_hot_pixel_never_darkens_an_image(bits):
    values = np.linspace(1, 2**bits - 1, 64 * 64).reshape(64, 64).astype(np.uint16)
    values[3, 3] = 2**16 - 1
    with pytest.raises(ValueError, match="stray pixels"):
        decode(saved(Image.fromarray(values), "TIFF"))


def test_a_lossless_webp_is_a_copy_of_its_png():
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (16, 16, 3), dtype=np.uint8))
    png, webp = (check(saved(image, kind, lossless=True), closely=True) for kind in ("PNG", "WEBP"))
    assert png.fingerprint == webp.fingerprint
