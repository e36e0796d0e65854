"""An image without its label, known by its content."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from fed._errors import UserError
from fed._seeding import digest, generator
from fed.data._corruptions import CORRUPTIONS, corrupt
from fed.data._dataset import Datum

# Part of every cache key. Raise it when decoding, a corruption or a view comes to give other pixels.
RENDERING = 1
_LARGEST_SMALL_IMAGE = 64


@dataclass(frozen=True)
class Corruption:
    """One of the fifteen, chosen and drawn by the seed and the image."""

    seed: int
    severity: int
    parameter_set: int  # 32, 224, or 0 to go by the image's size

    def apply(self, image: Image.Image, identity: str) -> Image.Image:
        rng = generator(self.seed, "corruption", identity)
        name = CORRUPTIONS[rng.integers(len(CORRUPTIONS))]
        parameter_set = self.parameter_set or (32 if min(image.size) <= _LARGEST_SMALL_IMAGE else 224)
        return corrupt(image, name, self.severity, parameter_set, rng)


@dataclass(frozen=True)
class Picture:
    identity: str  # a hash of the content
    source: str | np.ndarray = field(compare=False, repr=False)
    corruption: Corruption | None = None

    @classmethod
    def of(cls, datum: Datum) -> "Picture":
        pixels = getattr(datum, "pixels", None)  # Dassl's Datum has none
        if pixels is not None:
            return cls(_hash(str(pixels.shape).encode() + pixels.tobytes()), pixels)
        with _naming(datum.impath):
            content = Path(datum.impath).read_bytes()
            image = Image.open(BytesIO(content))
            image.draft(None, (1, 1))  # a JPEG decodes far faster small, and shows damage all the same
            image.load()
        return cls(_hash(content), datum.impath)

    @cached_property
    def key(self) -> str:
        return digest(RENDERING, self.identity, self.corruption and vars(self.corruption))

    def render(self) -> Image.Image:
        """RGB at the stored resolution: the backbone's own preprocessing does the rest."""
        image = self._decode(self.source) if isinstance(self.source, str) else Image.fromarray(self.source)
        return self.corruption.apply(image, self.identity) if self.corruption else image

    def _decode(self, path: str) -> Image.Image:
        with _naming(path):
            content = Path(path).read_bytes()
            if _hash(content) != self.identity:  # else its features would be cached under the old content
                raise UserError(f"{path} changed during the run; start the run again")
            image: Image.Image = Image.open(BytesIO(content))
            image.getexif()
            image.info.pop("exif", None)  # or turning would write the block anew, and fail on any odd field in it
            ImageOps.exif_transpose(image, in_place=True)
            if image.mode.startswith("I;16"):  # Pillow would clip these to 8 bits, not scale them
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            return image.convert("RGB")


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


@contextmanager
def _naming(path: str) -> Iterator[None]:
    try:
        yield
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        cause = "not an image that Pillow reads" if isinstance(error, Image.UnidentifiedImageError) else error
        raise UserError(f"cannot read the image {path} ({cause}); replace or remove it") from error
