"""What a method defines. The loops are the engine's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.nn import functional as F
from yacs.config import CfgNode

from fed.clip.backbone import Backbone
from fed.clip.batch import Batch
from fed.clip.text import Prompt
from fed.federation.server import FedAvg
from fed.settings.options import HasOptions, Option
from fed.utils.tensor_files import Tensors


@dataclass(frozen=True)
class Classes:
    """The classes being told apart, in label order, and the dataset's hand-written prompt for them."""

    names: tuple[str, ...]
    template: str = "a photo of a {}."

    @classmethod
    def joined(cls, lists: Sequence["Classes"]) -> "Classes":
        template, *others = {classes.template for classes in lists}
        return cls(tuple(name for classes in lists for name in classes.names), cls.template if others else template)


class Trainer(HasOptions, nn.Module):
    """One client's view of a method: its tensors, how features become logits, and its loss.

    Parameters are shared through the server unless `personal` names them. Buffers never leave the client.
    """

    mode: ClassVar[str] = "federated"  # or "local" or "centralised"; FED.MODE overrides it
    personal: ClassVar[tuple[str, ...]] = ()  # attributes: parameters, or whole submodules
    preset: ClassVar[dict[str, Any]] = {}  # config values that belong to this method; the user's own win
    trains_as: ClassVar[str] = ""  # for a method that adds only test-time steps: the trainer beneath it
    needs: tuple[str, ...] = ("features",)  # the parts of a `Batch` that it reads
    prompts_per_image = False  # if so, a step takes its images a few at a time, to bound the memory
    coop_equivalent: ClassVar[str] = ""  # the trainer in CoOp's repository that gives the same logits from its tensors
    holds_from_other_clients = ""  # what a client's model holds of theirs
    first_round_needs_all = False  # whether every client trains in the first round, whatever FED.FRACTION
    # A class that says so itself vouches that its `logits` and `loss` read the tower through `learned_class_features` alone.
    uses_learned_class_features = True
    precomputed_class_features: Tensor | None = None
    config_section = "TRAINER"
    common_options = {
        "LR": Option(
            -1.0,
            at_least=0,
            yields_to="OPTIM.LR",
            help="one trainer's rate; -1 is `OPTIM.LR`. Setting `OPTIM.LR` yourself clears those of a preset",
        ),
        "MAX_ROUNDS": Option(
            -1, at_least=1, help="a cap on one trainer's rounds or epochs; -1 is none. The table mentions it"
        ),
    }

    def __init__(self, clip: Backbone, options: CfgNode, classnames: tuple[str, ...] = ()) -> None:
        super().__init__()
        self.clip = clip
        self.options = options
        self.classnames = classnames  # all that any client trains on; others may come at test time
        self.notes: list[str] = []  # printed under the table
        self.build()

    def build(self) -> None:
        """Make the parameters. torch's generator is seeded, and they are moved to the device afterwards."""

    def observe(self, batch: Batch) -> None:
        """Sees a whole training batch, or a whole test set, before it goes through `loss` or `logits` in chunks."""

    def prompt(self, classes: Classes) -> Prompt | None:
        """The prompt that gives one text feature per class, if the method has one. Adapters start from it."""
        return None

    def logits(self, classes: Classes, batch: Batch) -> Tensor:
        return self.clip.logit_scale * batch.features @ self.learned_class_features(classes).mT

    def loss(self, classes: Classes, batch: Batch, labels: Tensor) -> Tensor:
        """One value per image."""
        return F.cross_entropy(self.logits(classes, batch), labels, reduction="none")

    def learned_prompt(self, classes: Classes) -> Prompt:
        if (prompt := self.prompt(classes)) is None:
            raise NotImplementedError(f"{type(self).__name__} must define prompt() or logits()")
        return prompt

    def learned_class_features(self, classes: Classes) -> Tensor:
        """Of `learned_prompt`. The engine may know them already, from a call that many chunks or clients share."""
        known = self.precomputed_class_features
        return self.clip.text.encode(self.learned_prompt(classes)) if known is None else known

    @classmethod
    def can_share_text_calls(cls) -> bool:
        owners = [next(kind for kind in cls.__mro__ if name in vars(kind)) for name in ("logits", "loss", "observe")]
        return all("uses_learned_class_features" in vars(owner) for owner in owners)

    @classmethod
    def offers_prompt(cls, options: CfgNode) -> bool:
        """Whether `prompt` gives one, for when no backbone is loaded yet."""
        return cls.prompt is not Trainer.prompt

    def tokens_to_inspect(self, classes: Classes) -> Tensors:
        """The learned tokens, by name, for a user to look at."""
        named = {name: tensor for name, tensor in self.named_parameters() if name.endswith("ctx")}
        prompt = None if named or not list(self.parameters()) else self.prompt(classes)
        return {"the context": prompt.context} if prompt else dict(named)

    def own_learning_rates(self) -> dict[str, float]:
        """Attributes that train at a constant rate of their own."""
        return {}

    def shape_advice(self, name: str, stored_shape: Sequence[int]) -> str:
        """Which setting to change so that the parameter `name` gets the `stored_shape` of a checkpoint."""
        return "use the backbone and settings that it was trained with"

    def make_server(self, shared: Tensors, by_size: bool, seed: int) -> FedAvg:
        return FedAvg(shared, by_size)
