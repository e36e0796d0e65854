"""What a method defines: its parameters, its logits and its loss. The engine runs the loops.

In shapes, N counts images, C classes and M context tokens. D is the width of a token, and E that of a feature.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from yacs.config import CfgNode

from fed.clip.backbone import Backbone
from fed.clip.batch import Batch
from fed.clip.text import Prompt
from fed.federation.checks import checked_tensor, described, title
from fed.federation.server import Server
from fed.settings.options import HasOptions, Option
from fed.utils.errors import UserError
from fed.utils.tensor_files import Tensors


@dataclass(frozen=True)
class Classes:
    """The classes that a model must tell apart. They may differ by client, and again at test time.

    Args:
        names: the class names, in label order.
        template: the dataset's hand-written prompt, with `{}` for a name, or a list of them with `|` between.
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
    so whatever must last beyond a round belongs in a parameter or a buffer.

    Args:
        clip: the frozen backbone.
        options: the values of this trainer's config keys, such as `options.N_CTX`.
        classnames: every class that some client trains on. Other classes may come at test time.

    Attributes:
        defaults: set it to the method's config keys by name, each a plain value or an `Option`.
        mode: set it to "federated" (the default), "local" or "centralised". FED.MODE overrides it.
        personal: set it to the names of the parameters or submodules that are never uploaded.
        preset: set it to config values for this method, which the user's override. `presets_from` names another
            trainer whose YAML presets it takes.
        needs: set it to the parts of a `Batch` that the method reads, so that they are cached before training.
        prompts_per_image: set it if each image has its own prompt. A step then takes a few images at a time.
        exchanges: set it to the number of rounds of a method that defines `summarise`; 1 by default.
        first_round_needs_all: set it to have every client in the first round, whatever FED.FRACTION is.
        trains_as: for a method that adds only test-time steps, set it to the trainer whose training it uses.
        coop_equivalent: set it to the trainer in CoOp's repository that gives the same logits from these tensors, to
            allow `export --format coop`.
        holds_from_other_clients: set it to words for what a client's model holds of other clients', so that `export`
            can warn of it.
        uses_learned_class_features: True if `logits`, `loss`, `observe` and `features_of_classes` get learned text
            features only from `learned_class_features`, so that clients can share one call of the text tower. A
            subclass that overrides one of those four must set it again.
        stacks_clients: True if clients may also step as one, under `torch.vmap`. The prompt and the loss must then
            read only their arguments, `options`, `round`, parameters and buffers, and change none of those. They must
            not draw random numbers, branch on a tensor's value, use deep prompts, or read more of a batch than its
            `features`. A subclass that overrides `build`, the prompt, the logits or the loss must set it again. It has
            no effect beside `observe`, `before_step` or augmentation.
        round: the current round, from 1, or the epoch of centralised training. In fine-tuning and scoring it is the
            last. The engine sets it.
        rounds: their number. The engine sets it.
        notes: append lines to it, to be printed under the table of results.
    """

    mode: ClassVar[str] = "federated"
    personal: ClassVar[tuple[str, ...]] = ()
    preset: ClassVar[dict[str, Any]] = {}
    needs: tuple[str, ...] = ("features",)
    prompts_per_image = False
    exchanges: ClassVar[int] = 1
    first_round_needs_all = False
    trains_as: ClassVar[str] = ""
    coop_equivalent: ClassVar[str] = ""
    holds_from_other_clients = ""
    uses_learned_class_features = True
    stacks_clients = True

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
    # The engine sets these.
    rounds = 1
    round = 1
    precomputed_class_features: Tensor | None = None  # while it knows `learned_class_features`
    logged_values: dict[str, list[Tensor]] | None = None  # during a round

    def __init__(self, clip: Backbone, options: CfgNode, classnames: tuple[str, ...] = ()) -> None:
        super().__init__()
        self.clip = clip
        self.options = options
        self.classnames = classnames
        self.notes: list[str] = []
        self.build()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.trains_as = vars(cls).get("trains_as", "")  # not inherited, since a subclass may train in its own way

    # The model.

    def build(self) -> None:
        """Make the parameters and buffers. The engine seeds torch first, and moves them to the device afterwards."""

    def observe(self, batch: Batch) -> None:
        """Look at a whole training batch or test set, before it goes through `loss` or `logits` in chunks.

        `self.training` tells which of the two it is.
        """

    def prompt(self, classes: Classes) -> Prompt | None:
        """The prompt that gives one text feature per class, or None if the method has no such prompt.

        Its context is [M, D], or [C, M, D] if each class has its own. Adapters tune a copy of this prompt.
        """
        return None

    def features_of_classes(self, classes: Classes) -> Tensor:
        """One unit vector for each class in the space of image features, [C, E]. By default, those of `prompt`."""
        return self.learned_class_features(classes)

    def logits(self, classes: Classes, batch: Batch) -> Tensor:
        """Class scores, [N, C]. By default, the scaled cosines between the images and `features_of_classes`.

        Args:
            classes: the C classes to score.
            batch: N images, which may be one chunk of a larger batch.
        """
        return self.clip.logit_scale * batch.features @ self.features_of_classes(classes).mT

    def familiarity(self, classes: Classes, batch: Batch, logits: Tensor) -> Tensor:
        """How much each image looks like one of the classes, [N]. By default, its top logit less its entropy.

        The top logit falls for things that are far from every class, and the entropy rises for those between classes.
        """
        probabilities = logits.softmax(1)
        return logits.amax(1) + (probabilities * probabilities.clamp(min=1e-30).log()).sum(1)

    def rows_of(self, classes: Classes) -> Tensor:
        """Each class's place in `classnames`, or -1 if no client trains on it: [C]."""
        names, known = classes.names, self.classnames
        # A client's own list is found whole, since two classes may have one name, as in ImageNet.
        starts = (at for at, name in enumerate(known) if name == names[0] and known[at : at + len(names)] == names)
        if (start := next(starts, None)) is not None:
            return torch.arange(start, start + len(names), device=self.clip.device)
        places = {name: at for at, name in enumerate(known)}
        return torch.tensor([places.get(name, -1) for name in names], device=self.clip.device)

    def make_global(self) -> None:
        """Turn this instance into the global model, the same for every client. Gradients are off.

        It holds the server's shared parameters, and its personal tensors are as `build` made them. A method that has
        personal tensors and does not define this has no global model.
        """

    # Learning by gradient steps.

    def loss(self, classes: Classes, batch: Batch, labels: Tensor) -> Tensor:
        """The loss of each image, [N], which is cross-entropy by default. The engine takes the mean over all chunks.

        Args:
            classes: the client's C classes.
            batch: N images, which may be one chunk of a larger batch.
            labels: [N], as indices into `classes.names`.
        """
        logits = checked_logits(self.logits(classes, batch), self, classes, batch)
        return F.cross_entropy(logits, labels, reduction="none")

    def before_step(self, classes: Classes, batch: Batch, labels: Tensor) -> None:
        """Change the parameters' `grad`, which holds the gradient of this whole batch, before the optimiser's step."""

    def own_learning_rates(self) -> dict[str, float]:
        """Constant learning rates, by attribute name, for parameters or submodules that ignore the schedule."""
        return {}

    # Learning from sums, in place of gradient steps.

    def summarise(self, classes: Classes, batch: Batch, labels: Tensor) -> Tensors:
        """Sums over all of a client's training images, by name, which it uploads in place of its parameters.

        The shapes must be the same on every client. Across machines, `batch` lacks the classes of which a site has too
        few images. Read it in slices, as in `batch[:1024].features`, so that memory does not grow with the client.
        """
        raise NotImplementedError

    def solve(self, sums: Tensors) -> None:
        """Set the shared parameters in place, from all clients' sums added up in fp64. Gradients are off.

        Buffers stay with the clients, so whatever it learns must be an `nn.Parameter`.
        """
        raise NotImplementedError

    def fine_tune(self, classes: Classes, batch: Batch, labels: Tensor) -> None:
        """Fit the trained model to one client's images, in place and with no gradient. It replaces the usual steps."""
        raise NotImplementedError

    def left_out(self, classes: Classes, batch: Batch, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The logits, [N, C], and the familiarity, [N], of training images, each by the model fitted without it.

        They stand in for validation images when the temperature and the threshold are fitted. The familiarity is NaN
        for an image that cannot be left out.
        """
        raise NotImplementedError

    def images_in_means(self) -> Tensor | None:
        """For each of `classnames`, the number of images behind its mean feature, if the model holds such means.

        `export` refuses a model with a mean of too few images.
        """
        return None

    # Rounds.

    def start_round(self, classes: Classes, batch: Batch, labels: Tensor) -> None:
        """Act after a client has loaded what the server sent. `batch` is all its training images. Gradients are off."""

    def end_round(self, classes: Classes, batch: Batch, labels: Tensor) -> None:
        """Like `start_round`, after the client's last step and before its upload.

        To upload something extra, such as a control variate, make it a parameter and fill it here.
        """

    def log(self, name: str, value: Tensor | float) -> None:
        """Record a number, or one for each image. A round's mean goes into results.json and TensorBoard.

        A site only prints it.
        """
        if not (isinstance(name, str) and isinstance(value, Tensor | Real)):
            raise UserError(f"{title(self, 'log')} was given {described(value)}; give it a name and a number or tensor")
        if self.logged_values is not None:
            self.logged_values.setdefault(name, []).append(torch.as_tensor(value).detach().flatten().float())

    def server(self) -> Server:
        """A new server for federated training, which reads this trainer's options."""
        return Server()

    # Sharing calls of the text tower.

    def differentiated_prompt(self, classes: Classes) -> Prompt:
        """The prompt that training differentiates. A method with no `prompt` for adapters may still define this."""
        if (prompt := self.prompt(classes)) is None:
            raise UserError(f"{type(self).__name__} has no prompt; define prompt, features_of_classes or logits")
        return checked_prompt(prompt, self, classes)

    def learned_class_features(self, classes: Classes) -> Tensor:
        """The unit text features of `differentiated_prompt`: [C, E], or [B, C, E] for a batch of B contexts.

        The engine may have computed them already, in one call that many chunks or clients share.
        """
        known = self.precomputed_class_features
        return self.clip.text.encode(self.differentiated_prompt(classes)) if known is None else known

    # What the commands tell the user.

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

    def shape_advice(self, name: str, stored_shape: Sequence[int]) -> str:
        """What the user should change when a tensor in a checkpoint does not fit, for the end of an error message.

        Args:
            name: the tensor's name in this trainer's `state_dict`.
            stored_shape: its shape in the checkpoint.
        """
        return "use the backbone and settings that it was trained with"


def checked_logits(found: object, trainer: Trainer, classes: Classes, batch: Batch) -> Tensor:
    """What the trainer's `logits` returned, if it has the right shape."""
    shape = len(batch), len(classes.names)
    return checked_tensor(found, title(trainer, "logits"), shape, "a score for each image and class")


def checked_prompt(found: object, trainer: Trainer, classes: Classes) -> Prompt:
    """What the trainer's `prompt` returned, if it is a prompt for these classes and this backbone."""
    hook, width = title(trainer, "prompt"), trainer.clip.text.width
    if not isinstance(found, Prompt):
        raise UserError(f"{hook} returned {described(found)}; it must return a fed.Prompt, or None")
    if not (isinstance(found.context, Tensor) and found.context.ndim > 1 and found.context.shape[-1] == width):
        raise UserError(f"{hook} has {described(found.context)} as its context, which must be [tokens, {width}]")
    if not isinstance(found.texts, tuple | list):
        raise UserError(f"{hook} has {described(found.texts)} as its texts; give a tuple of strings")
    if len(found.texts) != len(classes.names):
        raise UserError(f"{hook} has {len(found.texts)} texts; give one for each of the {len(classes.names)} classes")
    return found
