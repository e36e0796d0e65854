"""Stored files: written whole or not at all, and carrying a format number."""

import json
import os
import shutil
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from uuid import uuid4

import platformdirs
import safetensors
import safetensors.torch
import torch
from filelock import FileLock
from torch import Tensor

from fed.utils.errors import UserError

FORMAT = 1
_START_AGAIN = "restore it, or start again with another OUTPUT_DIR"

Tensors = dict[str, Tensor]


def cache_root() -> Path:
    return Path(os.environ.get("FEDPROMPT_CACHE") or platformdirs.user_cache_dir("fedprompt")).expanduser()


def write_bytes(path: Path, content: bytes, secret: bool = False) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid4().hex}.partial")
    try:
        partial.touch(0o600 if secret else 0o666)
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        error.filename, error.filename2 = str(path), None  # a full disk names no file by itself
        raise
    finally:
        partial.unlink(missing_ok=True)


def remove_partial_files(folder: Path) -> None:
    """Those that a killed process left. No other process may be writing there."""
    for partial in filter(Path.is_file, folder.rglob(f".{'[0-9a-f]' * 32}.partial")):
        partial.unlink()


def build_folder(folder: Path, fill: Callable[[Path], object]) -> Path:
    """Have `fill` write into an empty folder that then takes this name, unless the folder exists already."""
    if not folder.is_dir():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_name(f".{folder.name}.lock")):
            if not folder.is_dir():
                partial = folder.with_name(f".{folder.name}.partial")
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir()
                fill(partial)
                partial.rename(folder)
    return folder


def write_json(path: Path, record: Mapping[str, Any], secret: bool = False) -> None:
    text = json.dumps({"format": FORMAT, **record}, indent=1, allow_nan=False)
    write_bytes(path, f"{text}\n".encode(), secret)


def read_json(path: Path, cure: str = _START_AGAIN) -> dict[str, Any]:
    with _naming_damage(path, cure):
        return _without_format(json.loads(path.read_bytes()), path)


def write_tensors(path: Path, tensors: Mapping[str, Tensor], record: Mapping[str, Any] | None = None) -> None:
    copies = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    text = json.dumps({"format": FORMAT, **(record or {})})
    write_bytes(path, safetensors.torch.save(copies, {"fedprompt": text, "checksum": _checksum(text, copies)}))


def read_tensors(path: Path, verified: bool = True, cure: str = _START_AGAIN) -> tuple[Tensors, dict[str, Any]]:
    with _naming_damage(path, cure), safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
        record = _without_format(json.loads(metadata["fedprompt"]), path)
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if verified and "checksum" in metadata and metadata["checksum"] != _checksum(metadata["fedprompt"], tensors):
            raise ValueError("its checksum is wrong")
        return tensors, record


def under(prefix: str, tensors: Tensors) -> Tensors:
    return {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}


def _checksum(text: str, tensors: Tensors) -> str:
    total = zlib.crc32(text.encode())
    for name, tensor in sorted(tensors.items()):
        total = zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data, zlib.crc32(name.encode(), total))
    return f"{total:08x}"


def _without_format(record: dict[str, Any], path: Path) -> dict[str, Any]:
    if (found := record.pop("format")) > FORMAT:
        raise UserError(f"{path} has format {found}, but this release reads up to {FORMAT}; upgrade fedprompt")
    return record


@contextmanager
def _naming_damage(path: Path, cure: str) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
        raise UserError(f"{path} is missing or damaged ({error}); {cure}") from error
