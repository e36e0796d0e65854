"""What a method defines: its parameters, its logits and its loss. The engine runs the loops.

In shapes, N counts images, C classes and M context tokens. D is the width of a token, and E that of a feature.
"""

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
    """The classes that a model must tell apart. They may differ by client, and again at test time.

    Args:
        names: the class names, in label order.
        template: the dataset's hand-written prompt, with `{}` for a name.
    """

    names: tuple[str, ...]
    template: str = "a photo of a {}."

    @classmethod
    def joined(cls, lists: Sequence["Classes"]) -> "Classes":
        """Several class lists end to end. If their templates differ, the default template is used."""
        names = tuple(name for classes in lists for name in classes.names)
        templates = {classes.template for classes in lists}
        return cls(names, templates.pop()) if len(templates) == 1 else cls(names)


class Trainer(HasOptions, nn.Module):
    """A method as one client sees it: its parameters, how images become logits, and its loss.

    A subclass makes its parameters in `build`, and defines `prompt` or `logits`. Parameters are shared through the
    server unless `personal` names them, and buffers never leave the client. A few instances serve all clients in turn,
    so whatever must last belongs in a parameter or a buffer.

    The members marked as the engine's are not yet for users, and may change. docs/extending.md shows the others.

    Args:
        clip: the frozen backbone.
        options: the values of this trainer's config keys, such as `options.N_CTX`.
        classnames: every class that some client trains on. Other classes may come at test time.
    """

    mode: ClassVar[str] = "federated"  # or "local" or "centralised"; FED.MODE overrides it
    personal: ClassVar[tuple[str, ...]] = ()  # names of the parameters or submodules that are never uploaded
    preset: ClassVar[dict[str, Any]] = {}  # config values that this method sets, unless the user sets them
    needs: tuple[str, ...] = ("features",)  # the parts of a `Batch` that it reads
    prompts_per_image = False  # if True, a step takes its images a few at a time, to bound the text tower's memory

    # The remaining attributes are the engine's, and not yet for users.

    trains_as: ClassVar[str] = ""  # for a method that adds only test-time steps: the trainer whose training it uses
    coop_equivalent: ClassVar[str] = ""  # the trainer in CoOp's repository that gives the same logits from its tensors
    holds_from_other_clients = ""  # what a client's model holds of other clients', in words, for an export's warning
    first_round_needs_all = False  # if True, every client trains in the first round, whatever FED.FRACTION is
    # A class sets this if its `logits`, `loss` and `observe` get learned text features only from
    # `learned_class_features`, so that clients can share one call. A subclass that overrides them must set it again.
    uses_learned_class_features = True
    precomputed_class_features: Tensor | None = None  # set by the engine while it knows `learned_class_features`
    config_section = "TRAINER"
    common_options = {
        "LR": Option(
            -1.0,
            at_least=0,
            yields_to="OPTIM.LR",
            help="one trainer's learning rate; -1 is `OPTIM.LR`. Setting `OPTIM.LR` yourself clears those of a preset",
        ),
        "MAX_ROUNDS": Option(
            -1, at_least=1, help="a cap on one trainer's rounds or epochs; -1 is none. The table mentions it"
        ),
    }

    def __init__(self, clip: Backbone, options: CfgNode, classnames: tuple[str, ...] = ()) -> None:
        super().__init__()
        self.clip = clip
        self.options = options
        self.classnames = classnames
        self.notes: list[str] = []  # lines to print under the table of results
        self.build()

    def build(self) -> None:
        """Make the parameters and buffers. The engine seeds torch first, and moves them to the device afterwards."""

    def observe(self, batch: Batch) -> None:
        """Look at a whole training batch or test set, before it goes through `loss` or `logits` in chunks.

        `self.training` tells which of the two it is.
        """

    def prompt(self, classes: Classes) -> Prompt | None:
        """The prompt that gives one text feature per class, or None if the method has no such prompt.

        Its context is [M, D], or [C, M, D] if each class has its own. Adapters start from this prompt.
        """
        return None

    def logits(self, classes: Classes, batch: Batch) -> Tensor:
        """Class scores, [N, C]. By default, the scaled cosines between the images and the text features of `prompt`.

        Args:
            classes: the C classes to score.
            batch: N images, which may be one chunk of a larger batch.
        """
        return self.clip.logit_scale * batch.features @ self.learned_class_features(classes).mT

    def loss(self, classes: Classes, batch: Batch, labels: Tensor) -> Tensor:
        """The loss of each image, [N], which is cross-entropy by default. The engine takes the mean over all chunks.

        Args:
            classes: the client's C classes.
            batch: N images, which may be one chunk of a larger batch.
            labels: [N], as indices into `classes.names`.
        """
        return F.cross_entropy(self.logits(classes, batch), labels, reduction="none")

    # The remaining methods are the engine's, and not yet for users.

    def differentiated_prompt(self, classes: Classes) -> Prompt:
        """The prompt that training differentiates. A method with no `prompt` for adapters may still define this."""
        if (prompt := self.prompt(classes)) is None:
            raise NotImplementedError(f"{type(self).__name__} must define prompt() or logits()")
        return prompt

    def learned_class_features(self, classes: Classes) -> Tensor:
        """The unit text features of `differentiated_prompt`: [C, E], or [B, C, E] for a batch of B contexts.

        The engine may have computed them already, in one call that many chunks or clients share.
        """
        known = self.precomputed_class_features
        return self.clip.text.encode(self.differentiated_prompt(classes)) if known is None else known

    @classmethod
    def can_share_text_calls(cls) -> bool:
        """True if every class that supplies `logits`, `loss` or `observe` sets `uses_learned_class_features` itself."""
        for method in ("logits", "loss", "observe"):
            owner = next(base for base in cls.__mro__ if method in vars(base))
            if "uses_learned_class_features" not in vars(owner):
                return False
        return True

    @classmethod
    def offers_prompt(cls, options: CfgNode) -> bool:
        """True if `prompt` returns a prompt under these options. It is asked before any backbone is loaded."""
        return cls.prompt is not Trainer.prompt

    def tokens_to_inspect(self, classes: Classes) -> Tensors:
        """The learned tokens that `fedprompt inspect` shows, by name. Each is [M, D], or a batch of those."""
        contexts: Tensors = {name: tensor for name, tensor in self.named_parameters() if name.endswith("ctx")}
        if contexts or not list(self.parameters()):
            return contexts
        prompt = self.prompt(classes)
        return {"the context": prompt.context} if prompt else {}

    def own_learning_rates(self) -> dict[str, float]:
        """Constant learning rates, by attribute name, for parameters or submodules that ignore the schedule."""
        return {}

    def shape_advice(self, name: str, stored_shape: Sequence[int]) -> str:
        """What the user should change when a tensor in a checkpoint does not fit, for the end of an error message.

        Args:
            name: the tensor's name in this trainer's `state_dict`.
            stored_shape: its shape in the checkpoint.
        """
        return "use the backbone and settings that it was trained with"

    def make_server(self, shared: Tensors, by_size: bool, seed: int) -> FedAvg:
        """The server for federated training.

        Args:
            shared: the initial values of the shared parameters, by name.
            by_size: whether to weigh each upload by its client's number of training images.
            seed: the run's seed, for a server that draws at random.
        """
        return FedAvg(shared, by_size)
