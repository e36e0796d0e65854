"""What a test-time method defines, and what it is given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from yacs.config import CfgNode

from fed._options import HasOptions
from fed.clip._backbone import Backbone
from fed.clip._features import Encodable
from fed.clip._text import Prompt
from fed.data._images import Picture
from fed.data._views import View

Readings = dict[str, float | str]


@dataclass(frozen=True)
class Deployed:
    """What a client holds after training."""

    clip: Backbone
    global_prompt: Prompt  # after the last round
    local_prompt: Prompt  # after fine-tuning; without any, the same as the global one
    clip_prompt: Prompt  # the dataset's template
    lr: float  # the training rate
    batch_size: int  # the training batch


class Stream:
    """A client's unlabelled images, in the order of their arrival."""

    def __init__(
        self,
        pictures: Sequence[Picture],
        encode: Callable[[Sequence[Encodable]], Tensor],
        seed: int,
        views: int,
    ) -> None:
        self._pictures, self._encode, self._seed, self._views = pictures, encode, seed, views

    def __len__(self) -> int:
        return len(self._pictures)

    @cached_property
    def features(self) -> Tensor:
        """[N, E], of unit length."""
        return self._encode(self._pictures)

    def views(self, indices: Tensor) -> Tensor:
        """[len(indices), TTA.VIEWS, E]: each image as it is, then its random crops and flips."""
        wanted: list[Encodable] = []
        for index in indices.tolist():
            picture = self._pictures[index]
            wanted += [picture, *(View(picture, self._seed, number) for number in range(1, self._views))]
        features = self._encode(wanted) if wanted else self.features[:0]
        return torch.reshape(features, (len(indices), self._views, features.shape[-1]))


class Adapter(HasOptions):
    """A new one is made for every stream, so nothing carries over from one to the next."""

    _section = "TTA"

    def __init__(self, options: CfgNode) -> None:
        self.options = options

    def predict(self, model: Deployed, stream: Stream) -> tuple[Tensor, Readings]:
        """Class probabilities, [N, C], and any readings worth recording. Gradients are off unless enabled."""
        raise NotImplementedError
