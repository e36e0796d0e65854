"""Images without their labels, identified by a hash of their content."""

import hashlib
import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image

from fed.data import decoding
from fed.data.corruptions import CORRUPTIONS, corrupt
from fed.data.dataset import Datum
from fed.utils.errors import UserError
from fed.utils.hashing import digest
from fed.utils.progress import progress
from fed.utils.seeding import generator
from fed.utils.text import a_few, printable

log = logging.getLogger(__name__)

# Part of every cache key. Raise it whenever a change to decoding, corruptions or views changes the pixels.
RENDERING = 2
_LARGEST_SMALL_IMAGE = 64
_READER_THREADS, READ_AT_ONCE = 4, 256
_SMALLEST_THREADED_BYTES = 16_000  # on smaller files, threads spend more on passing the GIL around than they save


@dataclass(frozen=True)
class Corruption:
    """Applies one of the 15 common corruptions. The seed and the image fix which one, and its random draws."""

    seed: int
    severity: int
    parameter_set: int  # 32, 224, or 0 to go by the image's size

    def apply(self, image: Image.Image, identity: str) -> Image.Image:
        """A corrupted copy of `image`, whose content hash is `identity`."""
        rng = generator(self.seed, "corruption", identity)
        name = CORRUPTIONS[rng.integers(len(CORRUPTIONS))]
        parameter_set = self.parameter_set or (32 if min(image.size) <= _LARGEST_SMALL_IMAGE else 224)
        return corrupt(image, name, self.severity, parameter_set, rng)


@dataclass(frozen=True)
class Picture:
    """An image that is decoded only on demand. `source` is its file, a file's bytes, or uint8 [H, W, 3]."""

    identity: str  # a hash of the content
    source: str | bytes | np.ndarray = field(compare=False, repr=False)
    corruption: Corruption | None = None

    @classmethod
    def of(cls, datum: Datum) -> "Picture":
        """Read, check and hash the item's image. Raises a UserError that names a damaged file."""
        pixels = getattr(datum, "pixels", None)  # Dassl's Datum has none
        if pixels is not None:
            return cls(_hash(str(pixels.shape).encode() + pixels.tobytes()), pixels)
        if identity := getattr(datum, "checked_hash", ""):
            return cls(identity, datum.impath)
        with _naming(datum.impath):
            content = _read_file(datum.impath)
            decoding.check(content)
        return cls(_hash(content), datum.impath)

    @classmethod
    def in_memory(cls, image: Image.Image | np.ndarray | bytes, name: str) -> "Picture":
        """Check and hash an image that has no file. Raises a UserError, with this `name`, if it cannot be read."""
        with _naming(name):
            if not isinstance(image, bytes):
                return cls.of(Datum(pixels=decoding.pixels_of(image)))
            decoding.check(image)
        return cls(_hash(image), image)

    def corrupted(self, corruption: Corruption) -> "Picture":
        """The same image, to be rendered with this corruption."""
        return Picture(self.identity, self.source, corruption)

    @cached_property
    def key(self) -> str:
        """The key of its features in the cache."""
        return digest(RENDERING, self.identity, self.corruption and vars(self.corruption))

    def render(self) -> Image.Image:
        """The RGB image before the backbone's preprocessing, corrupted if it has a corruption."""
        if isinstance(self.source, np.ndarray):
            image = Image.fromarray(self.source)
        else:
            image = self._decode(self.source) if isinstance(self.source, str) else decoding.decode(self.source)
        return self.corruption.apply(image, self.identity) if self.corruption else image

    def _decode(self, path: str) -> Image.Image:
        with _naming(path):
            content = _read_file(path)
            if _hash(content) != self.identity:  # its features would be cached under the old content's key
                raise UserError(f"{path} changed during the run; start the run again")
            return decoding.decode(content)


class _UnreadableError(UserError):
    def __init__(self, path: str, cause: object) -> None:
        super().__init__(path, str(cause))  # kept in `args`, so that the error can be pickled by a worker process
        self.what = f"{printable(path)} ({cause})"

    def __str__(self) -> str:
        return f"cannot read the image {self.what}; replace or remove it"


def read_pictures(items: Sequence[Datum], skip: bool = False, how_to_skip: str = "") -> list[Picture | None]:
    """Read, check and hash the items' images, in order. All unreadable images are reported together.

    Args:
        items: ours or Dassl's.
        skip: give None for an unreadable image, instead of raising a UserError.
        how_to_skip: tells the user how to turn `skip` on, at the end of that error.
    """
    found: list[Picture | _UnreadableError] = []
    with (
        ThreadPoolExecutor(_READER_THREADS) as threads,
        progress("Reading images", "image", total=len(items), delay=1) as bar,
    ):
        for first in range(0, len(items), READ_AT_ONCE):
            chunk = items[first : first + READ_AT_ONCE]
            if _is_large_unread_file(chunk[0]):  # a guess at the whole chunk, which affects only speed
                found += threads.map(_picture_or_error, chunk)
            else:
                found += map(_picture_or_error, chunk)
            bar.update(len(chunk))
    unreadable = [error.what for error in found if isinstance(error, _UnreadableError)]
    for what in unreadable:
        log.warning(f"{'Skipped' if skip else 'Cannot read'}: {what}")
    if unreadable and not skip:
        images, them = "the image", "it"
        if len(unreadable) > 1:
            images, them = f"{len(unreadable):,} images, listed above:", "them"
        otherwise = f", or {how_to_skip}" if how_to_skip else ""
        raise UserError(f"cannot read {images} {a_few(unreadable, 1)}; replace or remove {them}{otherwise}")
    return [picture if isinstance(picture, Picture) else None for picture in found]


def _is_large_unread_file(item: Datum) -> bool:
    identity: str = getattr(item, "checked_hash", "")  # Dassl's Datum has neither attribute
    if identity or getattr(item, "pixels", None) is not None:
        return False
    try:
        return Path(item.impath).stat().st_size >= _SMALLEST_THREADED_BYTES
    except (OSError, ValueError):  # reading it will report the cause
        return False


def _picture_or_error(item: Datum) -> Picture | _UnreadableError:
    try:
        return Picture.of(item)
    except _UnreadableError as error:
        error.__cause__ = error.__context__ = None  # their tracebacks would keep the file's content in memory
        return error.with_traceback(None)


def _read_file(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123  (Path.read_bytes takes twice as long on small files)
        return file.read()


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


@contextmanager
def _naming(path: str) -> Iterator[None]:
    """Turn a failure to read or decode the file into an error that names it."""
    try:
        yield
    except decoding.FAILURES as error:
        raise _UnreadableError(path, getattr(error, "strerror", None) or error) from error
