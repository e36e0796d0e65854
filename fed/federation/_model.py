"""One trainer serves all clients: each loads its own tensors into it when its turn comes."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from fed._storage import Tensors
from fed.clip._text import Prompt
from fed.federation._trainer import Batch, Classes, Trainer

_SCORED_AT_ONCE = 4096


class Model:
    def __init__(self, trainer: Trainer, mode: str) -> None:
        self.trainer = trainer
        self.parameters: dict[str, nn.Parameter] = {
            name: parameter for name, parameter in trainer.named_parameters() if parameter.requires_grad
        }
        everything = list(trainer.state_dict())
        if absent := set(trainer.personal) - {name.split(".")[0] for name in everything}:
            raise ValueError(f"{type(trainer).__name__}.personal names {sorted(absent)}, which it does not have")
        self._shared = {
            "centralised": everything,
            "local": [],
            "federated": [name for name in self.parameters if name.split(".")[0] not in trainer.personal],
        }[mode]
        self._personal = [name for name in everything if name not in self._shared]
        self.initial_shared, self.initial_personal = self.shared(), self.personal()

    def shared(self) -> Tensors:
        return self._copy(self._shared)

    def personal(self) -> Tensors:
        return self._copy(self._personal)

    def load(self, state: Tensors) -> None:
        self.trainer.load_state_dict(state)

    @torch.no_grad()
    def logits(self, state: Tensors, classes: Classes, features: Tensor) -> Tensor:
        self.load(state)
        self.trainer.eval()
        return torch.cat([self.trainer.logits(classes, Batch(part)) for part in features.split(_SCORED_AT_ONCE)])

    @torch.no_grad()
    def prompt(self, state: Tensors, classes: Classes) -> Prompt | None:
        self.load(state)
        self.trainer.eval()
        prompt = self.trainer.prompt(classes)
        return prompt and prompt.with_context(prompt.context.detach().clone())

    def _copy(self, names: Iterable[str]) -> Tensors:
        state = self.trainer.state_dict()
        return {name: state[name].clone() for name in names}
