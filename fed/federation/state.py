"""What a client keeps from one round to the next, in memory or on disk."""

from pathlib import Path
from typing import NamedTuple

from fed.utils.tensor_files import Tensors, read_tensors, under, write_tensors


class State(NamedTuple):
    """A client's personal tensors and its optimiser's state, each by name."""

    personal: Tensors
    optimiser: Tensors


class KeptState:
    """Holds one client's state between rounds, in files that are named after their round.

    Args:
        initial: the state before any training. It counts as round 0, which needs no file.
        folder: the client's own folder.
        in_memory: if False, the state is written after every round and read back when needed, to save memory.
    """

    def __init__(self, initial: State, folder: Path, in_memory: bool) -> None:
        self._folder, self._in_memory = folder, in_memory
        self._held: State | None = initial  # None while it is on disk only
        self.round = 0  # the last round in which this client trained
        self._written = 0  # the round of the newest file
        self._checkpointed = 0  # the round that `save` last reported to the server

    def get(self) -> State:
        """The current state, from memory or from its file."""
        if self._held is not None:
            return self._held
        tensors = read_tensors(self._file(self.round))[0]
        return State(*(under(f"{part}/", tensors) for part in State._fields))

    def put(self, state: State, round_number: int) -> None:
        """Replace the state by the one after this round."""
        self._held, self.round = state, round_number
        if not self._in_memory:
            superseded = self._written
            self._write()
            self._held = None
            if superseded != self._checkpointed:
                self._file(superseded).unlink(missing_ok=True)

    def save(self) -> int:
        """Write the state for a checkpoint, delete older files, and return the state's round.

        The file of the previous checkpoint stays, in case the server never completes this checkpoint.
        """
        self._write()
        for stale in set(self._folder.glob("round-*")) - {self._file(self._checkpointed), self._file(self.round)}:
            stale.unlink()
        self._checkpointed = self.round
        return self.round

    def restore(self, round_number: int) -> None:
        """Go back to the state that `save` wrote for this round."""
        if round_number:
            self.round = self._written = self._checkpointed = round_number
            self._held = None
            state = self.get()  # read it now, so that a damaged file is reported before any long work
            self._held = state if self._in_memory else None

    def _write(self) -> None:
        if self._written != self.round:
            tensors: Tensors = {}
            for part, of_part in zip(State._fields, self.get(), strict=True):
                tensors |= {f"{part}/{name}": tensor for name, tensor in of_part.items()}
            write_tensors(self._file(self.round), tensors)
            self._written = self.round

    def _file(self, round_number: int) -> Path:
        return state_file(self._folder, round_number)


def state_file(folder: Path, round_number: int) -> Path:
    """Where the client with this folder keeps its state after this round."""
    return folder / f"round-{round_number}.safetensors"
