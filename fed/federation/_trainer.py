"""What a method defines. The loops are the engine's."""

from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.nn import functional as F
from yacs.config import CfgNode

from fed._options import HasOptions
from fed.clip._backbone import Backbone
from fed.clip._text import Prompt


@dataclass(frozen=True)
class Classes:
    """The classes being told apart, in label order, and the dataset's hand-written prompt for them."""

    names: tuple[str, ...]
    template: str = "a photo of a {}."


@dataclass(frozen=True)
class Batch:
    features: Tensor  # [N, E], of unit length


class Trainer(HasOptions, nn.Module):
    """One client's view of a method: its tensors, how features become logits, and its loss.

    Parameters are shared through the server unless `personal` names them. Buffers never leave the client.
    """

    mode: ClassVar[str] = "federated"  # or "local" or "centralised"; FED.MODE overrides it
    personal: ClassVar[tuple[str, ...]] = ()  # attributes: parameters, or whole submodules
    preset: ClassVar[dict[str, Any]] = {}  # config values that belong to this method; the user's own win
    trains_as: ClassVar[str] = ""  # for a method that adds only test-time steps: the trainer beneath it
    _section = "TRAINER"

    def __init__(self, clip: Backbone, options: CfgNode) -> None:
        super().__init__()
        self.clip = clip
        self.options = options
        self.build()

    def build(self) -> None:
        """Make the parameters. torch's generator is seeded, and they are moved to the device afterwards."""

    def prompt(self, classes: Classes) -> Prompt | None:
        """The prompt that gives one text feature per class, if the method has one. Adapters start from it."""
        return None

    def logits(self, classes: Classes, batch: Batch) -> Tensor:
        if (prompt := self.prompt(classes)) is None:
            raise NotImplementedError(f"{type(self).__name__} must define prompt() or logits()")
        return self.clip.logits(batch.features, prompt)

    def loss(self, classes: Classes, batch: Batch, labels: Tensor) -> Tensor:
        """One value per image."""
        return F.cross_entropy(self.logits(classes, batch), labels, reduction="none")
