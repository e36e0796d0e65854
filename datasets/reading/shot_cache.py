"""Reads the few-shot samples that CoOp pickled. We never write these files, since CoOp would then load ours."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fed import Datum, UserError
from fed.datasets.reading.splits import Splits


class _StoredDatum:
    """Stands in for Dassl's Datum, whose attributes the pickle holds."""

    _impath: str
    _label: int


class _Unpickler(pickle.Unpickler):
    """Builds only `_StoredDatum`, so that the file cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) != ("dassl.data.datasets.base_dataset", "Datum"):
            raise pickle.UnpicklingError(f"it asks for {module}.{name}")
        return _StoredDatum


def read_shots(path: Path, pools: Mapping[str, list[Datum]], images: Path) -> Splits:
    """The items of each split that the cache lists.

    Args:
        path: the cache file.
        pools: all the items of each split, by the split's name.
        images: the images' folder. Paths are matched below it, since the data may have moved.
    """
    try:
        with path.open("rb") as file:
            stored = _Unpickler(file).load()
        listed = {
            name: [(item._impath.replace("\\", "/"), int(item._label)) for item in stored[name]]  # noqa: SLF001
            for name in pools
        }
    except (pickle.UnpicklingError, EOFError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise UserError(f"{path} is not a few-shot cache of CoOp's ({error}); move it away to draw afresh") from error
    if {label for _, label in listed["train"]} != {item.label for item in pools["train"]}:
        raise UserError(f"{path} was drawn from other classes than the dataset now has; move it away to draw afresh")
    return {name: _find(listed[name], pool, images, path) for name, pool in pools.items()}


def _find(listed: list[tuple[str, int]], pool: list[Datum], images: Path, cache: Path) -> list[Datum]:
    start = len(str(images)) + 1
    by_name = {(item.impath[start:].replace("\\", "/"), item.label): item for item in pool}
    found = []
    for impath, label in listed:
        parts = impath.split("/")
        endings = (("/".join(parts[first:]), label) for first in range(len(parts)))
        if (key := next(filter(by_name.__contains__, endings), None)) is None:
            # A cache from another split could put test images into training.
            raise UserError(f"{cache} lists {impath}, so it was drawn from another split; move it away to draw afresh")
        found.append(by_name[key])
    return found
