"""Decodes an image file's bytes to the colours that an image viewer would show."""

import struct
from contextlib import suppress
from io import BytesIO

import numpy as np
from PIL import Image, ImageOps

from fed.utils.limits import MOST_ELONGATION, MOST_PIXELS

with suppress(ImportError):  # the heic extra
    from pillow_heif import register_heif_opener

    register_heif_opener()

# Pillow's default limit refuses a phone's 200 megapixels, so we raise it, unless the host program has set its own.
if Image.MAX_IMAGE_PIXELS == 2**30 // 4 // 3:
    Image.MAX_IMAGE_PIXELS = MOST_PIXELS

# Pillow's plug-ins raise errors with no common base class on a damaged file.
FAILURES = (OSError, SyntaxError, ValueError, EOFError, RuntimeError, struct.error, Image.DecompressionBombError)

_SIGNATURES = {"JPEG": b"\xff\xd8\xff", "PNG": b"\x89PNG\r\n\x1a\n"}


def check(content: bytes) -> None:
    """Raise one of `FAILURES` if `decode` would fail on these bytes. Faster than decoding."""
    image = _opened(content)
    if image.format in ("JPEG", "MPO"):
        image.draft(None, (1, 1))  # decoding at the smallest scale is far faster, and still finds damage
    image.load()
    if image.mode != "RGB" or image.has_transparency_data:  # otherwise no later step of `decode` can fail
        _as_shown(image)


def decode(content: bytes) -> Image.Image:
    """The image turned upright, in 8-bit RGB, with any transparent parts on white."""
    return _as_shown(_opened(content))


def pixels_of(image: Image.Image | np.ndarray) -> np.ndarray:
    """An image in memory as `decode` would show it, uint8 [H, W, 3]. Raises one of `FAILURES` if it is unusable."""
    if isinstance(image, np.ndarray):
        if image.dtype != np.uint8 or not (image.ndim == 2 or (image.ndim == 3 and image.shape[2] in (3, 4))):
            found = f"{image.dtype} {list(image.shape)}"
            raise ValueError(f"it is {found}, and an array must be uint8 from 0 to 255: [H, W, 3], [H, W, 4] or [H, W]")
        image = Image.fromarray(image)
    _check_size(image)
    return np.asarray(_as_shown(image.copy()))


def _as_shown(image: Image.Image) -> Image.Image:
    image.load()
    with suppress(*FAILURES):  # if the EXIF block is damaged, leave the image unrotated, as viewers do
        image.getexif()
        image.info.pop("exif", None)  # otherwise Pillow rewrites the block, which fails on any odd field
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):  # Pillow would clip these to 8 bits, not scale them
        image = _eight_bits(np.asarray(image))
    if image.has_transparency_data:  # the colour beneath a transparent pixel is arbitrary, and often black
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _opened(content: bytes) -> Image.Image:
    """Read the header only, and refuse an image that is too large or too elongated."""
    # Pillow would otherwise try dozens of plug-ins in turn, which is slow beside decoding a small image.
    formats = [name for name, signature in _SIGNATURES.items() if content.startswith(signature)]
    try:
        image = Image.open(BytesIO(content), formats=formats or None)
    except Image.UnidentifiedImageError as error:
        is_heic = content[4:8] == b"ftyp" and content[8:12] in (b"heic", b"heix", b"mif1") and "HEIF" not in Image.OPEN
        cause = "HEIC needs `pip install 'fedprompt[heic]'`" if is_heic else "not an image that Pillow reads"
        raise ValueError(cause) from error
    except Image.DecompressionBombError as error:
        raise ValueError(f"it is past the limit of {Image.MAX_IMAGE_PIXELS:,} pixels") from error
    _check_size(image)
    return image


def _check_size(image: Image.Image) -> None:
    if not min(image.size):
        raise ValueError("it has no pixels")
    if image.width * image.height > MOST_PIXELS:
        raise ValueError(f"its {image.width} × {image.height} are past the limit of {MOST_PIXELS:,} pixels")
    if max(image.size) > MOST_ELONGATION * min(image.size):
        raise ValueError(f"its sides, {image.width} and {image.height}, are past the limit of {MOST_ELONGATION:,} to 1")


def _eight_bits(values: np.ndarray) -> Image.Image:
    """Scale grey values to 8 bits. For types wider than 16 bits, white is guessed from the largest value."""
    if values.itemsize == 2:
        return Image.fromarray((values >> 8).astype(np.uint8))
    values = np.nan_to_num(values, posinf=0)
    white = next((white for white in (1, 255, 65_535) if values.max() <= white), values.max())
    return Image.fromarray(np.rint(values * (255 / white)).clip(0, 255).astype(np.uint8))
