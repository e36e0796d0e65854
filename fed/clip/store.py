"""The feature cache's storage: rows of numbers on disk, found by key.

A store is a folder of shard files that never change once written, so runs can share it with no lock, on any
file system. Each row carries a checksum, and a damaged row counts as missing.
"""

import errno
import logging
import os
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

import torch
from torch import Tensor

from fed.utils.errors import UserError
from fed.utils.tensor_files import read_tensors, write_tensors

log = logging.getLogger(__name__)

_READ_ONLY = errno.EACCES, errno.EPERM, errno.EROFS


class MemoryStore:
    """Like `RowStore`, for rows that need not outlast it."""

    def __init__(self) -> None:
        self._rows: dict[str, Tensor] = {}

    def missing(self, keys: Iterable[str]) -> set[str]:
        return {key for key in keys if key not in self._rows}

    def get(self, keys: Iterable[str]) -> dict[str, Tensor]:
        return {key: self._rows[key] for key in keys if key in self._rows}

    def put(self, keys: Sequence[str], rows: Tensor) -> None:
        for key, row in zip(keys, rows, strict=True):
            self._rows.setdefault(key, row)


class RowStore:
    """Tensors of one shape, stored by key in `folder`. If that is read-only, new ones are kept in memory."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._indexed: set[Path] = set()
        self._places: dict[str, tuple[Path, int]] = {}
        self._unwritten, self._is_read_only = MemoryStore(), False

    def missing(self, keys: Iterable[str]) -> set[str]:
        """The keys that have no stored row."""
        absent = self._unwritten.missing(key for key in keys if key not in self._places)
        if absent:  # another run may have added them
            for shard in sorted(set(self._folder.glob("*.safetensors")) - self._indexed):
                self._index(shard, self._read(shard)[0])
        return {key for key in absent if key not in self._places}

    def get(self, keys: Iterable[str]) -> dict[str, Tensor]:
        """The rows by key. Missing and damaged rows are left out, and a damaged shard is deleted."""
        keys, by_shard = list(keys), defaultdict(list)
        for key in keys:
            if key in self._places:
                by_shard[self._places[key][0]].append(key)
        found = self._unwritten.get(keys)
        for shard, wanted in by_shard.items():
            stored, rows, checksums = self._read(shard)
            places = [self._places[key][1] for key in wanted]
            if stored and all(_checksum(stored[at], rows[at]) == checksums[at] for at in places):
                found.update(zip(wanted, rows[places], strict=True))
                with suppress(OSError):
                    os.utime(shard)  # `fedprompt cache trim` goes by when a file was last used
            else:
                self._discard(shard)
        return found

    def put(self, keys: Sequence[str], rows: Tensor) -> None:
        """Store `rows`, [len(keys), ...]. An existing row is never replaced, so all readers get the same values."""
        absent = self.missing(keys)  # another run may have written them meanwhile
        if new := {key: row for key, row in zip(keys, rows, strict=True) if key in absent}:
            shard = self._folder / f"{uuid4().hex}.safetensors"
            record = {"keys": list(new), "checksums": [_checksum(key, row) for key, row in new.items()]}
            stacked = torch.stack(list(new.values()))
            try:
                write_tensors(shard, {"rows": stacked}, record)
                self._index(shard, list(new))
            except OSError as error:
                if error.errno not in _READ_ONLY:
                    raise
                if not self._is_read_only:
                    log.warning(f"The cache {self._folder} is read-only, so new features are kept for this run only.")
                self._is_read_only = True
                self._unwritten.put(list(new), stacked)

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
            with suppress(OSError):
                shard.unlink()
        self._places = {key: place for key, place in self._places.items() if place[0] != shard}


def _checksum(key: str, row: Tensor) -> int:
    return zlib.crc32(row.numpy().tobytes(), zlib.crc32(key.encode()))
