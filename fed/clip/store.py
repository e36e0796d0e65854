"""The feature cache's storage: rows of numbers on disk, found by key.

A store is a folder of shard files that never change once written, so runs can share it with no lock, on any
file system. Each row carries a checksum, and a damaged row counts as missing.
"""

import logging
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from uuid import uuid4

import torch
from torch import Tensor

from fed.utils.errors import UserError
from fed.utils.tensor_files import read_tensors, write_tensors

log = logging.getLogger(__name__)


class RowStore:
    """Tensors of one shape, stored by key in `folder`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._indexed: set[Path] = set()
        self._places: dict[str, tuple[Path, int]] = {}

    def missing(self, keys: Iterable[str]) -> set[str]:
        """The keys that have no stored row."""
        absent = {key for key in keys if key not in self._places}
        if absent:  # another run may have added them
            for shard in sorted(set(self._folder.glob("*.safetensors")) - self._indexed):
                self._index(shard, self._read(shard)[0])
        return {key for key in absent if key not in self._places}

    def get(self, keys: Iterable[str]) -> dict[str, Tensor]:
        """The rows by key. Missing and damaged rows are left out, and a damaged shard is deleted."""
        by_shard = defaultdict(list)
        for key in keys:
            if key in self._places:
                by_shard[self._places[key][0]].append(key)
        found: dict[str, Tensor] = {}
        for shard, wanted in by_shard.items():
            stored, rows, checksums = self._read(shard)
            places = [self._places[key][1] for key in wanted]
            if stored and all(_checksum(stored[at], rows[at]) == checksums[at] for at in places):
                found.update(zip(wanted, rows[places], strict=True))
            else:
                self._discard(shard)
        return found

    def put(self, keys: Sequence[str], rows: Tensor) -> None:
        """Store `rows`, [len(keys), ...]. An existing row is never replaced, so all readers get the same values."""
        absent = self.missing(keys)  # another run may have written them meanwhile
        if new := {key: row for key, row in zip(keys, rows, strict=True) if key in absent}:
            shard = self._folder / f"{uuid4().hex}.safetensors"
            record = {"keys": list(new), "checksums": [_checksum(key, row) for key, row in new.items()]}
            write_tensors(shard, {"rows": torch.stack(list(new.values()))}, record)
            self._index(shard, list(new))

    def _index(self, shard: Path, keys: Sequence[str]) -> None:
        self._indexed.add(shard)
        self._places.update((key, (shard, at)) for at, key in enumerate(keys))

    def _read(self, shard: Path) -> tuple[list[str], Tensor, list[int]]:
        try:
            tensors, record = read_tensors(shard, verified=False)  # verifying the file would read every row
            return record["keys"], tensors["rows"], record["checksums"]
        except (UserError, KeyError):
            self._discard(shard)
            return [], torch.empty(0), []

    def _discard(self, shard: Path) -> None:
        if shard.exists():
            log.warning(f"The cache file {shard} is damaged; its features will be computed again")
            shard.unlink(missing_ok=True)
        self._places = {key: place for key, place in self._places.items() if place[0] != shard}


def _checksum(key: str, row: Tensor) -> int:
    return zlib.crc32(row.numpy().tobytes(), zlib.crc32(key.encode()))
