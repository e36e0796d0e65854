"""What an adapter is given of a client's training.

In shapes, N counts images and C classes, and E is the width of a feature.
"""

from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fed.clip.backbone import Backbone
from fed.clip.batch import Batch
from fed.clip.text import Prompt
from fed.federation.checks import described
from fed.federation.optimisation import Optimisation
from fed.federation.trainer import Classes
from fed.testtime.models import Model, PromptModel
from fed.testtime.stream import Stream
from fed.utils.errors import UserError, unknown
from fed.utils.tensor_files import Tensors

# What an adapter can need beyond the local model's logits, and how a message says it.
NEEDS = {"global": "a global model", "class_features": "class features", "prompt": "a single prompt"}

_MODELS = "global", "local", "clip"
_ROUNDING = 2e-3  # how far half precision may move a cosine
_NO_IMAGES = Batch.of(features=torch.empty(0))


class LacksError(UserError):
    """An adapter asked for something that its trainer does not have. `need` is a key of `NEEDS`."""

    def __init__(self, need: str) -> None:
        super().__init__(f"this method lacks {NEEDS[need]}")
        self.need = need


@dataclass(frozen=True)
class Deployed:
    """A client's three models after training, of which `which` picks one in each method below.

    "global" is the same on every client. "local" is this client's own, after its fine-tuning if there was any.
    "clip" is zero-shot CLIP with the dataset's template. `global_prompt`, `local_prompt` and `clip_prompt` are short
    for their prompts.

    Attributes:
        clip: the frozen backbone.
        classes: the C classes to tell apart.
        lr: the learning rate of training.
        calibration: what this adapter's `calibrate` returned on this client.
        received: what this adapter's `combine` returned for this client and stream.
        training_images: the client's training images. Only `calibrate` gets them.
    """

    clip: Backbone
    classes: Classes
    models: Mapping[str, Model]  # without "global" if the method has no global model
    lr: float
    _: KW_ONLY
    trainer: str = "the trainer"  # its name, for messages
    optimisation: Optimisation = field(default_factory=Optimisation)
    chunk: int = 0  # DATALOADER.CHUNK
    calibration: Tensors = field(default_factory=dict)
    received: Tensors = field(default_factory=dict)
    training_images: Batch = _NO_IMAGES
    _prompts_read: set[str] = field(default_factory=set, init=False)
    _scored: WeakKeyDictionary[Batch, Tensors] = field(default_factory=WeakKeyDictionary, init=False)

    def logits(self, images: Stream | Batch, which: str = "local") -> Tensor:
        """The scores, [N, C], by the trainer's own `logits`. Asking again for the same images costs nothing."""
        batch = _batch_of(images)
        scored = self._scored.setdefault(batch, {})
        if which not in scored:
            scored[which] = self._model(which).logits(batch)
        return scored[which].clone()

    def class_features(self, which: str = "local") -> Tensor:
        """One unit vector for each class, [C, E]. A trainer's logits may hold more than the cosines to these."""
        if (features := self._model(which).class_features) is None:
            raise LacksError("class_features")
        return features.clone()

    def prompt(self, which: str = "local") -> Prompt:
        """The model's prompt, which must be left unchanged. Add `offset` to the logits that it gives."""
        if (prompt := self._model(which).prompt) is None:
            raise LacksError("prompt")
        self._prompts_read.add(which)
        return prompt

    def offset(self, images: Stream | Batch, which: str = "local") -> Tensor:
        """What the trainer's own logits add to those of its prompt, [N, C]. For most trainers it is zero.

        An adapter that leaves out an offset which is not zero is refused.
        """
        batch = _batch_of(images)
        if isinstance(self._model(which), PromptModel):
            return torch.zeros(len(batch), len(self.classes.names), device=self.clip.device)
        return self.logits(batch, which) - self.clip.logits(batch.features, self.prompt(which))

    @property
    def global_prompt(self) -> Prompt:
        return self.prompt("global")

    @property
    def local_prompt(self) -> Prompt:
        return self.prompt("local")

    @property
    def clip_prompt(self) -> Prompt:
        return self.prompt("clip")

    @property
    def batch_size(self) -> int:
        """The batch size of training."""
        return self.optimisation.batch_size

    def optimiser(self, parameters: Iterable[Tensor], lr: float) -> torch.optim.Optimizer:
        """A new optimiser of the kind that trained the model, with its momentum and weight decay."""
        return self.optimisation.optimiser({str(at): tensor for at, tensor in enumerate(parameters)}, lr, {})

    def contexts_at_once(self, prompt: Prompt) -> int:
        """How many copies of this prompt one backward pass has room for."""
        return self.clip.budget.shrunk(self.chunk) if self.chunk else self.clip.text.contexts_at_once(prompt)

    def lacking(self) -> list[str]:
        """For the engine: the keys of `NEEDS` that this client's method does not meet."""
        own = self.models["local"]
        has = {"global": self.models.get("global"), "class_features": own.class_features, "prompt": own.prompt}
        return [need for need, found in has.items() if found is None]

    def missed_own_logits(self, stream: Stream) -> bool:
        """For the engine: whether an adapter used a prompt alone, though the trainer's logits differ from it."""
        unscored = self._prompts_read - self._scored.get(stream.batch, {}).keys()
        return any(self.offset(stream, which).abs().max() > _ROUNDING * self.clip.logit_scale for which in unscored)

    def _model(self, which: str) -> Model:
        if which not in _MODELS:
            raise unknown("model of a client", str(which), _MODELS)
        if which not in self.models:
            raise LacksError("global")
        return self.models[which]


def _batch_of(images: Stream | Batch) -> Batch:
    if not isinstance(images, Stream | Batch):
        raise UserError(f"a model scores a stream or model.training_images, and was given {described(images)}")
    if images is _NO_IMAGES:
        raise UserError("only calibrate gets model.training_images; return what predict needs of them from there")
    return images.batch if isinstance(images, Stream) else images
