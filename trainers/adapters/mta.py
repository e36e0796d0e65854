"""MTA (Zanella and Ben Ayed 2024, "On the Test-Time Zero-Shot Generalization of Vision-Language Models").

In shapes, B counts images, V an image's views and C classes, and E is the width of a feature.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from fed import ADAPTER_REGISTRY, Adapter, Deployed, Option, Readings, Stream
from fed.trainers.adapters.tuning import START, ViewScorer, needs_of, views_kept

__all__ = ["MTA"]

_NEIGHBOURS = 0.3  # the share of the other views that set a view's bandwidth
_ITERATIONS = 5  # of the alternation, and of each of its two steps
_LEAST_SPREAD = 1e-6  # the views of a blank image are all the same, which would give a bandwidth of zero


@ADAPTER_REGISTRY.register()
class MTA(Adapter):
    """Classifies the mode of an image's views, found by a mean shift that discounts outliers, with no gradient.

    Unlike its authors' code, each inner loop takes all 5 steps, with no test of convergence. A bandwidth has at least
    one neighbour and is never zero, so few or equal views give no NaN.
    """

    switched_off = {}  # with no other view than the image itself
    defaults = {
        "LAMBDA_Q": Option(4.0, at_least=0, help="how much a view gains from agreeing with the inliers' predictions"),
        "LAMBDA_Y": Option(0.2, above=0, help="the weight of the entropy that keeps the inlierness scores even"),
        "START": START,
    }

    @property
    def needs(self) -> list[str]:
        return needs_of(self.options.START, "class_features")

    def predict(self, model: Deployed, stream: Stream) -> tuple[Tensor, Readings]:
        scorer, logits = ViewScorer(model, stream, self.options.START), []
        for images in scorer.groups:
            views = stream.views(images)
            mode = self._mode(views, scorer.logits(views, images).softmax(2))
            logits.append(scorer.logits(mode, images)[:, 0])
        return torch.cat(logits).softmax(1), {}

    def _mode(self, views: Tensor, probabilities: Tensor) -> Tensor:
        """Each image's mode, [B, 1, E], from its views' features, [B, V, E], and their probabilities, [B, V, C]."""
        options, mode, others = self.options, views[:, :1], views.shape[1] - 1
        if not others:
            return mode
        nearest = _squared_distances(views, views).sort().values[..., 1 : 1 + views_kept(_NEIGHBOURS, others)]
        spreads = nearest.mean(2).clamp(min=_LEAST_SPREAD)[:, None]  # twice each view's squared bandwidth
        affinities = probabilities @ probabilities.mT
        inlierness = torch.full_like(spreads, 1 / views.shape[1])  # the paper's y, [B, 1, V]
        for _ in range(_ITERATIONS):
            densities = (-_squared_distances(mode, views) / spreads).exp()
            for _ in range(_ITERATIONS):
                inlierness = ((densities + options.LAMBDA_Q * inlierness @ affinities) / options.LAMBDA_Y).softmax(2)
            for _ in range(_ITERATIONS):
                # Inlierness times density, taken in logarithms, since every density may be too small to hold.
                weights = (inlierness.log() - _squared_distances(mode, views) / spreads).softmax(2)
                mode = F.normalize(weights @ views, dim=2)
        return mode


def _squared_distances(points: Tensor, views: Tensor) -> Tensor:
    """Between unit vectors: [B, P, E] and [B, V, E] → [B, P, V]."""
    return (2 - 2 * points @ views.mT).clamp(min=0)
