"""What a client keeps from one round to the next, in memory or on disk."""

from pathlib import Path
from typing import NamedTuple

from fed.utils.tensor_files import Tensors, read_tensors, under, write_tensors


class State(NamedTuple):
    personal: Tensors
    optimiser: Tensors


class KeptState:
    """Each file is named after its round. Round 0 is the initial state, which needs none."""

    def __init__(self, initial: State, folder: Path, in_memory: bool) -> None:
        self._folder, self._in_memory = folder, in_memory
        self._held: State | None = initial
        self.round = 0
        self._written = 0
        self._checkpointed = 0  # the round that the server was last told

    def get(self) -> State:
        if self._held is not None:
            return self._held
        tensors = read_tensors(self._file(self.round))[0]
        return State(*(under(f"{part}/", tensors) for part in State._fields))

    def put(self, state: State, round_number: int) -> None:
        self._held, self.round = state, round_number
        if not self._in_memory:
            superseded = self._written
            self._write()
            self._held = None
            if superseded != self._checkpointed:
                self._file(superseded).unlink(missing_ok=True)

    def save(self) -> int:
        """The file of the server's last checkpoint stays too, in case the server never completes this one."""
        self._write()
        for stale in set(self._folder.glob("round-*")) - {self._file(self._checkpointed), self._file(self.round)}:
            stale.unlink()
        self._checkpointed = self.round
        return self.round

    def restore(self, round_number: int) -> None:
        if round_number:
            self.round = self._written = self._checkpointed = round_number
            self._held = None
            state = self.get()  # now in any case, so that damage is met before any long work
            self._held = state if self._in_memory else None

    def _write(self) -> None:
        if self._written != self.round:
            parts = self.get()._asdict().items()
            tensors = {f"{part}/{name}": tensor for part, of_part in parts for name, tensor in of_part.items()}
            write_tensors(self._file(self.round), tensors)
            self._written = self.round

    def _file(self, round_number: int) -> Path:
        return state_file(self._folder, round_number)


def state_file(folder: Path, round_number: int) -> Path:
    return folder / f"round-{round_number}.safetensors"
