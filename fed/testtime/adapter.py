"""What a test-time method defines, and what it is given.

In shapes, N counts images and C classes, and E is the width of a feature.
"""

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

Readings = dict[str, float | str]  # what an adapter reports about a stream, for results.json

_DEFAULT_OPTIMISATION = Optimisation()


@dataclass(frozen=True)
class Deployed:
    """What a client holds after training.

    Args:
        clip: the frozen backbone.
        global_prompt: the prompt after the last round.
        local_prompt: the prompt after the client's fine-tuning. Without fine-tuning, it equals the global prompt.
        clip_prompt: the dataset's hand-written template, as a prompt that can be tuned.
        lr: the learning rate of training.
        batch_size: the batch size of training.
        calibration: what this adapter's `calibrate` returned on this client.
    """

    clip: Backbone
    global_prompt: Prompt
    local_prompt: Prompt
    clip_prompt: Prompt
    lr: float
    batch_size: int
    # The next two are the engine's, and not yet for users.
    chunk: int = 0  # DATALOADER.CHUNK
    optimisation: Optimisation = _DEFAULT_OPTIMISATION  # the optimiser settings of training
    calibration: Tensors = field(default_factory=dict, kw_only=True)

    def contexts_at_once(self, prompt: Prompt) -> int:
        """How many copies of this prompt one backward pass has room for."""
        return self.clip.budget.shrunk(self.chunk) if self.chunk else self.clip.text.contexts_at_once(prompt)


class Stream:
    """A client's unlabelled images, in the order of their arrival.

    The engine makes streams. An adapter reads `len(stream)`, `features` and `views`; `pictures`, `encode` and
    `once_per_image` are the engine's, and not yet for users.

    Args:
        pictures: the N images.
        encode: gives the features of images, through the cache.
        seed: the seed of the random views.
        views: how many views each image has, itself included.
        known: where `once_per_image` keeps its results, shared by the streams of one client.
    """

    def __init__(
        self, pictures: Sequence[Picture], encode: ImageFeatures, seed: int, views: int, known: Tensors | None = None
    ) -> None:
        self.pictures, self.encode, self._seed, self._views = pictures, encode, seed, views
        self._known = known

    def __len__(self) -> int:
        return len(self.pictures)

    @cached_property
    def features(self) -> Tensor:
        """The images' features, [N, E], of unit length."""
        return self.encode(self.pictures)

    def views(self, indices: Tensor) -> Tensor:
        """The unit features of the views of the images at these indices: [B] → [B, TTA.VIEWS, E].

        An image's first view is the image itself, and the others are random crops with random flips.
        """
        originals = self.features[indices, None]
        numbers = range(1, self._views)
        wanted = [View(self.pictures[index], self._seed, number) for index in indices.tolist() for number in numbers]
        crops = self.encode(wanted, "views") if wanted else originals[:0]
        return torch.cat([originals, crops.view(len(indices), len(numbers), originals.shape[-1])], dim=1)

    def once_per_image(self, work: str, indices: Tensor, compute: Callable[[Tensor], Tensor]) -> Tensor:
        """Return `compute(indices)`, but compute only the rows that no earlier stream of this client has.

        The Mix stream repeats the images of a client's other streams, so this saves half of such work.

        Args:
            work: a name for the computation. A row may depend only on its image and on this name.
            indices: [B], positions in this stream.
            compute: given some of the indices, returns one row for each.
        """
        known = {} if self._known is None else self._known
        keys = [f"{work} {self.pictures[index].key}" for index in indices.tolist()]
        missing = {key: index for key, index in zip(keys, indices.tolist(), strict=True) if key not in known}
        if missing:
            rows = compute(indices.new_tensor(list(missing.values())))
            known.update(zip(missing, rows, strict=True))
        return torch.stack([known[key] for key in keys])


class Adapter(HasOptions):
    """A test-time method, which classifies a stream of images without their labels.

    A subclass defines `predict`. A new adapter is made for every stream, so nothing carries over to the next.

    Args:
        options: the values of this adapter's config keys.
    """

    config_section = "TTA"

    def __init__(self, options: CfgNode) -> None:
        self.options = options

    def calibrate(self, model: Deployed, features: Tensor, labels: Tensor) -> Tensors:
        """Optionally, compute tensors from the client's training images, which `predict` gets as `model.calibration`.

        They are saved on the client, and never uploaded.

        Args:
            model: the client's prompts and backbone.
            features: the training images' unit features, [N, E].
            labels: their classes, [N].
        """
        return {}

    def predict(self, model: Deployed, stream: Stream) -> tuple[Tensor, Readings]:
        """Return class probabilities, [N, C], and any readings to record. Gradients are off unless it enables them.

        Args:
            model: the client's prompts and backbone, which must be left unchanged.
            stream: the N images to classify.
        """
        raise NotImplementedError


class SteppingAdapter(Adapter):
    """An adapter written as a generator, so that many clients' gradient steps can share calls of the text tower.

    It is the engine's, and not yet for users.
    """

    def predict(self, model: Deployed, stream: Stream) -> tuple[Tensor, Readings]:
        return alone(model.clip.text, self.predict_in_steps(model, stream))

    def predict_in_steps(self, model: Deployed, stream: Stream) -> Routine[tuple[Tensor, Readings]]:
        """Like `predict`, but as a routine that pauses where it needs the text tower; see fed/clip/cohorts.py."""
        raise NotImplementedError
