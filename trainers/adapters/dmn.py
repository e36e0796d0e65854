"""DMN (Zhang et al. 2024, "Dual Memory Networks: A Versatile Adaptation Approach for Vision-Language Models").

This is its zero-shot form, which has the dynamic memory alone.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from fed import ADAPTER_REGISTRY, Adapter, Deployed, Option, Readings, Stream
from fed.trainers.adapters.memory import read_out, remember
from fed.trainers.adapters.tuning import SHARE, START, ViewScorer, entropy, needs_of, views_kept

__all__ = ["DMN"]


@ADAPTER_REGISTRY.register()
class DMN(Adapter):
    """Online, with no gradient: adds the prediction of a classifier that is read from each class's surest images.

    The memory includes the image itself, so few predictions change until each class has many images. It differs from
    its authors' code in these ways:

    - `ALPHA` is fixed, where they search 13 values on the test labels and report the best.
    - It starts from your model or template, and not from CuPL's generated descriptions.
    - Its views have no AugMix. Their 32 views are `TTA.VIEWS 32`.
    - Its probabilities are divided by 1 + `ALPHA`.

    TTA-VLM's `dmn_weak` is nearest to `USE_VIEWS False`, but its memory takes every new image, and ours only a surer
    one.
    """

    switched_off = {"ALPHA": 0.0}
    defaults = {
        "ALPHA": Option(1.0, at_least=0, help="the weight of the memory's probabilities, where the model's have 1"),
        "BETA": Option(5.5, at_least=0, help="how sharply an item's weight falls with its distance from the image"),
        "SIZE": Option(50, at_least=1, at_most=1000, help="the images that the memory holds for each class"),
        "USE_VIEWS": Option(
            True, help="take an image's class and entropy from its most confident views; False encodes no view"
        ),
        "SHARE": SHARE,
        "START": START,
    }

    @property
    def needs(self) -> list[str]:
        return needs_of(self.options.START, "class_features")

    def predict(self, model: Deployed, stream: Stream) -> tuple[Tensor, Readings]:
        options, features = self.options, stream.features
        logits = model.logits(stream, options.START)
        guesses = self._by_confident_views(model, stream) if options.USE_VIEWS else logits
        labels, entropies = guesses.argmax(1), entropy(guesses)
        cosines = []
        for label, text in enumerate(model.class_features(options.START)):
            images, held = remember(labels == label, entropies, options.SIZE)
            # The class's text feature is always in its memory.
            items, held = torch.cat([features[images], text[None]]), F.pad(held, (0, 1), value=True)
            cosines.append((features * F.normalize(read_out(features, items, held, options.BETA))).sum(1))
        by_memory = (model.clip.logit_scale * torch.stack(cosines, dim=1)).softmax(1)
        return (logits.softmax(1) + options.ALPHA * by_memory) / (1 + options.ALPHA), {}

    def _by_confident_views(self, model: Deployed, stream: Stream) -> Tensor:
        """Logits, [N, C], of the mean prediction of each image's views of lowest entropy."""
        scorer, means = ViewScorer(model, stream, self.options.START), []
        for images in scorer.groups:
            logits = scorer.logits(stream.views(images), images)
            kept = entropy(logits).topk(views_kept(self.options.SHARE, logits.shape[1]), largest=False).indices
            means.append(logits.take_along_dim(kept[..., None], dim=1).log_softmax(2).logsumexp(1))
        return torch.cat(means)
