"""One trainer serves all clients: each loads its own tensors into it when its turn comes."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from fed._progress import progress
from fed._storage import Tensors
from fed.clip._batch import Batch
from fed.clip._text import Prompt
from fed.federation._trainer import Classes, Trainer

_FEATURES_AT_ONCE = 4096
_PATCHES_AT_ONCE = 128  # images
_TYPICAL_CONTEXT = 4  # tokens; the names' own outnumber them anyway
_PIXELS_AT_ONCE = {"cpu": 16, "cuda": 64}


class Model:
    def __init__(self, trainer: Trainer, mode: str, chunk: int = 0) -> None:
        self.trainer, self._chunk = trainer, chunk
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
        self.has_personal_parameters = any(name in self.parameters for name in self._personal)
        self.initial_shared, self.initial_personal = self.shared(), self.personal()

    def shared(self) -> Tensors:
        return self._copy(self._shared)

    def personal(self) -> Tensors:
        return self._copy(self._personal)

    def load(self, state: Tensors) -> None:
        self.trainer.load_state_dict(state)

    def backward(self, classes: Classes, batch: Batch, labels: Tensor) -> Tensor:
        """The batch's mean loss. Its gradient is added up chunk by chunk, so memory does not grow with the batch."""
        self.trainer.train()
        self.trainer.observe(batch)
        size, losses = self._chunk_size(classes), []
        for first in range(0, len(batch), size):
            rows = slice(first, first + size)
            loss = self.trainer.loss(classes, batch[rows], labels[rows]).sum() / len(batch)
            loss.backward()
            losses.append(loss.detach())
        return torch.stack(losses).sum()

    @torch.no_grad()
    def logits(self, state: Tensors, classes: Classes, batch: Batch) -> Tensor:
        self.load(state)
        self.trainer.eval()
        self.trainer.observe(batch)
        size = self._chunk_size(classes)
        firsts = progress("Scoring", "chunk", range(0, len(batch), size), delay=2)
        return torch.cat([self.trainer.logits(classes, batch[first : first + size]) for first in firsts])

    @torch.no_grad()
    def prompt(self, state: Tensors, classes: Classes) -> Prompt | None:
        self.load(state)
        self.trainer.eval()
        prompt = self.trainer.prompt(classes)
        return prompt and prompt.with_context(prompt.context.detach().clone())

    def _chunk_size(self, classes: Classes) -> int:
        trainer, sizes = self.trainer, [_FEATURES_AT_ONCE]
        if "pixels" in trainer.needs:
            sizes.append(_PIXELS_AT_ONCE[trainer.clip.device.type])
        if "patches" in trainer.needs:
            sizes.append(_PATCHES_AT_ONCE)
        if trainer.prompts_per_image:
            typical = Prompt(torch.empty(_TYPICAL_CONTEXT, 0), tuple(f"{name}." for name in classes.names))
            sizes.append(trainer.clip.text._contexts_at_once(typical))
        return self._chunk or min(sizes)

    def _copy(self, names: Iterable[str]) -> Tensors:
        state = self.trainer.state_dict()
        return {name: state[name].clone() for name in names}
