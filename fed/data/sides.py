"""Which side of the split each of a user's images is on, and the list of those that a run keeps."""

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple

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


def write_list(run: Path, images: Iterable[Listed], trained: Collection[str]) -> None:
    """`trained` has the fingerprints of the images that the run's weights have seen, in earlier runs too."""
    write_json(run / IMAGES, {"images": [image._asdict() for image in images], "trained": sorted(trained)})


def read_list(run: Path) -> list[Listed]:
    """The run's images in its own order. Empty for a run of the first release, or one on a published dataset."""
    if not (file := run / IMAGES).is_file():
        return []
    with naming_damage(file, "restore it"):
        return [Listed(**image) for image in read_json(file)["images"]]


def read_trained(run: Path) -> set[str] | None:
    """The fingerprints that `write_list` was given, or None if the run has no list."""
    if not (file := run / IMAGES).is_file():
        return None
    with naming_damage(file, "restore it"):
        return set(read_json(file)["trained"])


def summary_of(trained: Collection[str]) -> dict[str, Any]:
    """What an export says of its training images. Their fingerprints would show anyone which pictures they were."""
    by_content = all(side_of(fingerprint) == "train" for fingerprint in trained)
    return {"count": len(trained), "digest": digest(sorted(trained)), "by_content": by_content}
