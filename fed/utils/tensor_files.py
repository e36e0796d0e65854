"""Named tensors, stored as safetensors files with a JSON record and a checksum."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from fed.utils.files import FORMAT, START_AGAIN, naming_damage, without_format, write_bytes

Tensors = dict[str, Tensor]


def write_tensors(path: Path, tensors: Mapping[str, Tensor], record: Mapping[str, Any] | None = None) -> None:
    """Write a safetensors file atomically. Its metadata holds `record` as JSON, and a checksum of both."""
    copies = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    text = json.dumps({"format": FORMAT, **(record or {})})
    write_bytes(path, safetensors.torch.save(copies, {"fedprompt": text, "checksum": _checksum(text, copies)}))


def read_tensors(path: Path, verified: bool = True, cure: str = START_AGAIN) -> tuple[Tensors, dict[str, Any]]:
    """The tensors and the record. Unless `verified` is off, a wrong or missing checksum is refused."""
    with naming_damage(path, cure), safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
        record = without_format(json.loads(metadata["fedprompt"]), path)
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if verified and metadata.get("checksum") != _checksum(metadata["fedprompt"], tensors):
            raise ValueError("its checksum is wrong")
        return tensors, record


def prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    """The tensors with `prefix` before their names. The inverse of `under`."""
    return {prefix + name: tensor for name, tensor in tensors.items()}


def under(prefix: str, tensors: Tensors) -> Tensors:
    """The tensors whose names start with `prefix`, renamed without it."""
    return {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}


def _checksum(text: str, tensors: Tensors) -> str:
    total = zlib.crc32(text.encode())
    for name, tensor in sorted(tensors.items()):
        total = zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data, zlib.crc32(name.encode(), total))
    return f"{total:08x}"
