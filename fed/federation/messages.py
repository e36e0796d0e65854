"""All that passes between the server and its clients."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from fed.utils.tensor_files import Tensors


@dataclass(frozen=True)
class Message:
    """An order from the server, or a client's reply."""

    tensors: Tensors = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)  # what JSON can carry


class Transport(Protocol):
    """How the round loop reaches the clients of one method."""

    @property
    def clients(self) -> list[str]: ...

    @property
    def away(self) -> list[str]:
        """The clients that are known to be offline."""

    def call(self, verb: str, messages: Mapping[str, Message], label: str = "") -> dict[str, Message]:
        """Have each client named do `verb`. Replies may be missing. A `label` asks for a progress bar."""
