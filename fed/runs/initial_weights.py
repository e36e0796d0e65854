"""Weights that a method takes from elsewhere: from a checkpoint of CoOp's, or from a run on other data."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from torch import nn

from fed.runs.coop_checkpoints import FOLDER
from fed.settings.values import Values
from fed.utils.errors import UserError
from fed.utils.tensor_files import Tensors

WEIGHTS, USE = "loaded weights", "the use of the loaded weights"  # among a run's settings

Use = Literal["initial", "final", "resumed"]


@dataclass(frozen=True)
class Start:
    source: Path
    tensors: Tensors
    use: Use
    epochs_done: int = 0
    optimiser: Tensors = field(default_factory=dict)
    protocol: str = ""  # of their training, where that is known
    classnames: tuple[str, ...] = ()  # likewise

    @property
    def settings(self) -> Values:
        content = hashlib.sha256()
        for name, tensor in sorted((self.tensors | self.optimiser).items()):
            content.update(name.encode() + tensor.contiguous().numpy().tobytes())
        use = f"resumed after epoch {self.epochs_done}" if self.use == "resumed" else self.use
        return {WEIGHTS: content.hexdigest()[:32], USE: use}

    def note(self, method: str) -> str:
        return {
            "initial": f"{method} started from the weights in {self.source}.",
            "final": f"{method} was not trained here: its weights are those in {self.source}.",
            "resumed": f"{method} carried on after epoch {self.epochs_done} of {self.source}.",
        }[self.use]

    def load_into(self, trainer: nn.Module, method: str, node: str) -> None:
        """Every tensor must find its place. Only the start of a training may leave some parameters as they are."""
        own = trainer.state_dict()
        places = {name.rpartition(f"{FOLDER}.")[2]: name for name in own} | {name: name for name in own}
        if extra := [name for name in self.tensors if name not in places]:
            raise UserError(f"{self.source} holds {extra[0]}, which {method} has not; use the trainer that wrote it")
        placed = {places[name]: tensor for name, tensor in self.tensors.items()}
        missing = [name for name, _ in trainer.named_parameters() if name not in placed]
        if missing and self.use != "initial":
            raise UserError(
                f"{self.source} lacks {method}'s {missing[0]}; use the trainer that wrote it, "
                "or train from it with MODEL.INIT_WEIGHTS"
            )
        for name, tensor in placed.items():
            if tensor.shape != own[name].shape:
                raise self._misfit(name, list(tensor.shape), list(own[name].shape), node)
        trainer.load_state_dict(placed, strict=False)

    def _misfit(self, name: str, there: list[int], here: list[int], node: str) -> UserError:
        cure = "use the backbone and settings that it was trained with"
        if name.endswith("ctx") and len(there) > 1 and there[-1] == here[-1]:
            if there[-2] != here[-2]:
                cure = f"set {node}.N_CTX {there[-2]}, with no CTX_INIT of another length"
            elif len(there) != len(here):
                cure = f"set {node}.CSC {len(there) == 3}"
            else:
                cure = "a context for each class fits only the classes that it was trained on"
        return UserError(f"{name} has the shape {there} in {self.source}, but {here} here; {cure}")
