"""What a test-time method defines, and what it is given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor
from yacs.config import CfgNode

from fed.clip.backbone import Backbone
from fed.clip.cohorts import Routine, alone
from fed.clip.features import ImageFeatures
from fed.clip.text import Prompt
from fed.data.images import Picture
from fed.data.views import View
from fed.federation.optimisation import Optimisation
from fed.settings.options import HasOptions
from fed.utils.tensor_files import Tensors

Readings = dict[str, float | str]

_USUAL = Optimisation()


@dataclass(frozen=True)
class Deployed:
    """What a client holds after training."""

    clip: Backbone
    global_prompt: Prompt  # after the last round
    local_prompt: Prompt  # after fine-tuning; without any, the same as the global one
    clip_prompt: Prompt  # the dataset's template
    lr: float  # the training rate
    batch_size: int  # the training batch
    _chunk: int = 0
    optimisation: Optimisation = _USUAL
    calibration: Tensors = field(default_factory=dict, kw_only=True)  # what the adapter's `calibrate` returned

    def contexts_at_once(self, prompt: Prompt) -> int:
        """How many copies of this prompt one backward pass has room for."""
        return self.clip.budget.shrunk(self._chunk) if self._chunk else self.clip.text.contexts_at_once(prompt)


class Stream:
    """A client's unlabelled images, in the order of their arrival."""

    def __init__(
        self, pictures: Sequence[Picture], encode: ImageFeatures, seed: int, views: int, known: Tensors | None = None
    ) -> None:
        self.pictures, self.encode, self._seed, self._views = pictures, encode, seed, views
        self._known = known

    def __len__(self) -> int:
        return len(self.pictures)

    @cached_property
    def features(self) -> Tensor:
        """[N, E], of unit length."""
        return self.encode(self.pictures)

    def views(self, indices: Tensor) -> Tensor:
        """[len(indices), TTA.VIEWS, E]: each image as it is, then its random crops and flips."""
        numbers, plain = range(1, self._views), self.features[indices, None]
        wanted = [View(self.pictures[index], self._seed, number) for index in indices.tolist() for number in numbers]
        crops = self.encode(wanted, "views") if wanted else plain[:0]
        return torch.cat([plain, crops.view(len(indices), len(numbers), plain.shape[-1])], dim=1)

    def once_per_image(self, work: str, indices: Tensor, compute: Callable[[Tensor], Tensor]) -> Tensor:
        """`compute(indices)`, whose every row must depend on nothing but its image and what `work` names.

        Mix repeats the images of a client's other streams, so this spares half of such work.
        """
        known = {} if self._known is None else self._known
        keys = [f"{work} {self.pictures[index].key}" for index in indices.tolist()]
        if new := {key: index for key, index in zip(keys, indices.tolist(), strict=True) if key not in known}:
            known.update(zip(new, compute(indices.new_tensor(list(new.values()))), strict=True))
        return torch.stack([known[key] for key in keys])


class Adapter(HasOptions):
    """A new one is made for every stream, so nothing carries over from one to the next."""

    config_section = "TTA"

    def __init__(self, options: CfgNode) -> None:
        self.options = options

    def calibrate(self, model: Deployed, features: Tensor, labels: Tensor) -> Tensors:
        """Optional: what to keep from the client's training images. It is saved there, and never uploaded."""
        return {}

    def predict(self, model: Deployed, stream: Stream) -> tuple[Tensor, Readings]:
        """Class probabilities, [N, C], and any readings worth recording. Gradients are off unless enabled."""
        raise NotImplementedError


class SteppingAdapter(Adapter):
    """One written as a routine, so that many clients' steps can share calls of the text tower."""

    def predict(self, model: Deployed, stream: Stream) -> tuple[Tensor, Readings]:
        return alone(model.clip.text, self.predict_in_steps(model, stream))

    def predict_in_steps(self, model: Deployed, stream: Stream) -> Routine[tuple[Tensor, Readings]]:
        raise NotImplementedError
