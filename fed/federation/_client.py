"""A client's side of training. Its data, personal tensors and optimiser state never leave this object."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from fed._errors import UserError
from fed._progress import progress
from fed._seeding import generator, seeded_torch
from fed._storage import Tensors, read_tensors, write_tensors
from fed.clip._features import ImageFeatures
from fed.data._images import Picture
from fed.data._streams import Example
from fed.data._views import Augmentation, View
from fed.federation._messages import Message
from fed.federation._model import Model
from fed.federation._optimisation import Optimisation, state_of
from fed.federation._trainer import Batch, Classes


@dataclass(frozen=True)
class Common:
    """What all clients of one method have alike."""

    model: Model
    features: ImageFeatures
    optimisation: Optimisation
    seed: int
    augmentation: Augmentation | None = None


class Client:
    def __init__(self, name: str, train: Sequence[Example], classes: Classes, common: Common, folder: Path) -> None:
        self.name, self.classes, self.common, self.folder = name, classes, common, folder
        self.personal = common.model.initial_personal
        self._pictures: list[Picture] = [example.picture for example in train]
        self._labels = torch.tensor([example.label for example in train], device=common.model.trainer.clip.device)
        self._optimiser_state: Tensors = {}
        self._saved_at = 0  # the round of the file that holds the state above; 0 is the initial state
        self._changed = False

    def fit(self, message: Message) -> Message:
        """Train from the shared tensors received, and upload the result."""
        model, asked = self.common.model, message.values
        model.load(message.tensors | self.personal)
        occasion = f"round {asked['round']}"
        loss, self._optimiser_state = self._train(asked["epochs"], asked["lr"], self._optimiser_state, occasion)
        self.personal, self._changed = model.personal(), True
        return Message(model.shared(), {"examples": len(self._pictures), "loss": loss})

    def personalise(self, message: Message) -> Message:
        """Fine-tune a copy of everything with a new optimiser. The result stays here."""
        if not self._personalised_file.exists():
            model = self.common.model
            model.load(message.tensors | self.personal)
            self._train(message.values["epochs"], message.values["lr"], {}, "fine-tuning")
            write_tensors(self._personalised_file, model.trainer.state_dict())
        return Message()

    def personalised(self) -> Tensors:
        return read_tensors(self._personalised_file)[0]

    def save(self, message: Message) -> Message:
        """Write the state if it has changed, and reply with the round of the file that holds it.

        The file of the server's last checkpoint is kept, in case the server never completes this one.
        """
        previous = self._saved_at
        if self._changed:
            self._saved_at, self._changed = message.values["round"], False
            state = {f"personal/{name}": tensor for name, tensor in self.personal.items()}
            state |= {f"optimiser/{name}": tensor for name, tensor in self._optimiser_state.items()}
            write_tensors(self._state_file(self._saved_at), state)
        for stale in set(self.folder.glob("round-*")) - {
            self._state_file(previous),
            self._state_file(self._saved_at),
        }:
            stale.unlink()
        return Message(values={"round": self._saved_at})

    def restore(self, message: Message) -> Message:
        if saved_at := message.values["round"]:
            state = read_tensors(self._state_file(saved_at))[0]
            self.personal, self._optimiser_state = _under("personal/", state), _under("optimiser/", state)
            self._saved_at = saved_at
        return Message()

    def _train(self, epochs: int, lr: float, optimiser_state: Tensors, occasion: str) -> tuple[float, Tensors]:
        """The mean loss, and the optimiser's new state."""
        model, optimisation, seed = self.common.model, self.common.optimisation, self.common.seed
        optimiser = optimisation.optimiser(model.parameters, lr, optimiser_state)
        rng = generator(seed, "order", self.name, occasion)
        steps = [
            (f"{occasion}, epoch {epoch}", rows)
            for epoch in range(epochs)
            for rows in optimisation.batches(torch.from_numpy(rng.permutation(len(self._pictures))))
        ]
        losses = []
        model.trainer.train()
        with seeded_torch(seed, "training", self.name, occasion):
            for epoch, rows in progress(f"Client {self.name}", "step", steps, delay=2):
                loss = model.trainer.loss(self.classes, self._batch(rows, epoch), self._labels[rows]).mean()
                optimiser.zero_grad()
                loss.backward()
                optimiser.step()
                losses.append(loss.detach())
        mean_loss = torch.stack(losses).mean()
        if not all(tensor.isfinite().all() for tensor in (mean_loss, *model.parameters.values())):
            raise UserError(
                f"the loss of client {self.name} became NaN in {occasion}, at a rate of {lr:g}; the last good "
                "checkpoint is kept. Start a new run with a lower OPTIM.LR or FED.FINETUNE_LR"
            )
        return mean_loss.item(), state_of(optimiser, model.parameters)

    def _batch(self, rows: Tensor, epoch: str) -> Batch:
        if augmentation := self.common.augmentation:
            views = [View(self._pictures[row], self.common.seed, epoch, augmentation) for row in rows.tolist()]
            return Batch(self.common.features.uncached(views))
        return Batch(self._features[rows])

    @cached_property
    def _features(self) -> Tensor:
        return self.common.features(self._pictures)

    @property
    def _personalised_file(self) -> Path:
        return self.folder / "personalised.safetensors"

    def _state_file(self, round_number: int) -> Path:
        return self.folder / f"round-{round_number}.safetensors"


def _under(prefix: str, state: Tensors) -> Tensors:
    return {key.removeprefix(prefix): tensor for key, tensor in state.items() if key.startswith(prefix)}
