"""From an image file's bytes to the colours that a viewer shows."""

from contextlib import suppress
from io import BytesIO

import numpy as np
from PIL import Image, ImageOps

from fed._limits import MOST_PIXELS

with suppress(ImportError):  # the heic extra
    from pillow_heif import register_heif_opener

    register_heif_opener()

# Pillow's usual guard refuses a phone's 200 megapixels, so ours stands in for it. One that a program has set stays.
if Image.MAX_IMAGE_PIXELS == 2**30 // 4 // 3:
    Image.MAX_IMAGE_PIXELS = MOST_PIXELS

FAILURES = (OSError, SyntaxError, ValueError, EOFError, Image.DecompressionBombError)


def check(content: bytes) -> None:
    """Raises one of `FAILURES` if `decode` would."""
    image = _opened(content)
    image.draft(None, (1, 1))  # a JPEG decodes far faster small, and shows damage all the same
    image.load()


def decode(content: bytes) -> Image.Image:
    """Upright, in 8-bit RGB, on white."""
    image = _opened(content)
    image.getexif()
    image.info.pop("exif", None)  # or turning would write the block anew, and fail on any odd field in it
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):  # Pillow would clip these to 8 bits, not scale them
        image = _eight_bits(np.asarray(image))
    if image.has_transparency_data:  # the colour beneath a clear pixel is arbitrary, and often black
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _opened(content: bytes) -> Image.Image:
    try:
        image = Image.open(BytesIO(content))
    except Image.UnidentifiedImageError as error:
        is_heic = content[4:8] == b"ftyp" and content[8:12] in (b"heic", b"heix", b"mif1") and "HEIF" not in Image.OPEN
        cause = "HEIC needs `pip install 'fedprompt[heic]'`" if is_heic else "not an image that Pillow reads"
        raise ValueError(cause) from error
    except Image.DecompressionBombError as error:
        raise ValueError(f"it is past the limit of {Image.MAX_IMAGE_PIXELS:,} pixels") from error
    if image.width * image.height > MOST_PIXELS:
        raise ValueError(f"its {image.width} × {image.height} are past the limit of {MOST_PIXELS:,} pixels")
    return image


def _eight_bits(values: np.ndarray) -> Image.Image:
    """Whole numbers run to 65,535, and floats to 1, or to 255 if any is above 1."""
    if values.dtype.kind == "f":
        values = np.nan_to_num(values)
        values = np.rint(values * (255 if values.max() <= 1 else 1))
    else:
        values = values >> 8
    return Image.fromarray(values.clip(0, 255).astype(np.uint8))
