"""Which side of the split each of a user's images is on, and the list of those that a run keeps."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from fed.utils.files import naming_damage, read_json, write_json
from fed.utils.hashing import digest

IMAGES = "images.json"  # in a run folder

_TRAIN_UP_TO, _VAL_UP_TO = 0.5, 0.7


class Listed(NamedTuple):
    """One image of a run. `side` is train, val or test, and `left_out` says why it was not scored, if so."""

    path: str
    fingerprint: str
    site: str
    label: str
    side: str
    left_out: str = ""


def side_of(fingerprint: str) -> str:
    """About half of all images get train, a fifth val and the rest test. No other image can change the answer."""
    place = int(digest("side", fingerprint), 16) / 2**128
    return "train" if place < _TRAIN_UP_TO else "val" if place < _VAL_UP_TO else "test"


def write_list(run: Path, images: Iterable[Listed]) -> None:
    write_json(run / IMAGES, {"images": [image._asdict() for image in images]})


def read_list(run: Path) -> list[Listed]:
    """The run's images in its own order. Empty for a run of the first release, or one on a published dataset."""
    if not (file := run / IMAGES).is_file():
        return []
    with naming_damage(file, "restore it"):
        return [Listed(**image) for image in read_json(file)["images"]]
