"""TDA (Karmanov et al. 2024, "Efficient Test-Time Adaptation of Vision-Language Models")."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from fed import ADAPTER_REGISTRY, Adapter, Deployed, Option, Readings, Stream
from fed.trainers.adapters.tuning import ENSEMBLE, START, entropy, needs_of, starting_logits

__all__ = ["TDA"]

_POSITIVES, _NEGATIVES = 3, 2  # images that each cache keeps for each class
# An image is unsure if its entropy in nats, divided by log₂ C, lies in this range. The reference code mixes the two
# bases in this way, and its bounds were chosen for that.
_UNSURE = 0.2, 0.5
_LEAST_SUSPECTED = 0.03  # an unsure image votes against every class whose probability is above this


@ADAPTER_REGISTRY.register()
class TDA(Adapter):
    """Online, with no gradient: similar earlier images vote for their class if sure, and against it if unsure.

    It keeps each predicted class's 3 surest images and 2 of its unsure ones. It uses no views, where its authors' code
    does on ImageNet's variants. Their setting for ImageNet is `START clip` with `ENSEMBLE True`.
    """

    switched_off = {"ALPHA": 0.0, "NEGATIVE_ALPHA": 0.0}
    defaults = {
        "ALPHA": Option(
            2.0,
            at_least=0,
            help="the weight of the sure images. The default is the reference code's for ImageNet; it tunes this for "
            "each dataset",
        ),
        "BETA": Option(
            5.0,
            at_least=0,
            help="how sharply a sure image's vote falls with its distance. The default is also the one for ImageNet, "
            "and tuned likewise",
        ),
        "NEGATIVE_ALPHA": Option(0.117, at_least=0, help="the weight of the unsure images"),
        "START": START,
        "ENSEMBLE": ENSEMBLE,
    }

    @property
    def needs(self) -> list[str]:
        return needs_of(self.options.START)

    def predict(self, model: Deployed, stream: Stream) -> tuple[Tensor, Readings]:
        options, features = self.options, stream.features
        logits = starting_logits(model, stream, options)
        classes, probabilities = logits.shape[1], logits.softmax(1)
        votes = F.one_hot(logits.argmax(1), classes).to(logits)
        suspects = ((probabilities > _LEAST_SUSPECTED) & (probabilities < 1)).to(logits)
        positive, negative = _Cache(features, votes, _POSITIVES), _Cache(features, suspects, _NEGATIVES)
        adapted = []
        labels, entropies = logits.argmax(1).tolist(), entropy(logits).tolist()
        for image, (label, doubt) in enumerate(zip(labels, entropies, strict=True)):
            positive.offer(image, label, doubt)
            if _UNSURE[0] < doubt / math.log2(classes) < _UNSURE[1]:
                negative.offer(image, label, doubt)
            support, against = positive.lookup(image, options.BETA), negative.lookup(image, 1.0)
            adapted.append(logits[image] + options.ALPHA * support - options.NEGATIVE_ALPHA * against)
        return torch.stack(adapted).softmax(1), {}


class _Cache:
    """For each predicted class, the images of lowest entropy so far. An image is known by its index in the stream.

    Args:
        keys: the features of all the stream's images, [N, E].
        values: the classes that each image votes on if it is kept, [N, C].
        room: how many images to keep for each class.
    """

    def __init__(self, keys: Tensor, values: Tensor, room: int) -> None:
        self._keys, self._values, self._room = keys, values, room
        self._kept: dict[int, list[tuple[float, int]]] = {}

    def offer(self, image: int, label: int, doubt: float) -> None:
        """Keep the image if its entropy, `doubt`, is among the lowest of its predicted class."""
        candidates = [*self._kept.get(label, ()), (doubt, image)]
        self._kept[label] = sorted(candidates)[: self._room]

    def lookup(self, image: int, sharpness: float) -> Tensor:
        """The kept images' votes, [C], each weighted by its similarity to this image."""
        kept = [index for of_class in self._kept.values() for _, index in of_class]
        distances = 1 - self._keys[kept] @ self._keys[image]
        return (-sharpness * distances).exp() @ self._values[kept]
