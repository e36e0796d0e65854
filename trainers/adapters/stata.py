"""StatA (Zanella et al. 2025, "Realistic Test-Time Adaptation of Vision-Language Models").

As in the paper, x is the images' features, [N, E], and z their soft assignments to the classes, [N, C].
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from fed import ADAPTER_REGISTRY, Adapter, Deployed, Option, Readings, Stream
from fed.trainers.adapters.tuning import START, needs_of

__all__ = ["StatA"]

_NEIGHBOURS = 3
_FITS = 10  # updates of the Gaussians
_PROPAGATIONS = 5  # updates of z before each fit, and after the last
_LIKELIHOOD_TEMPERATURE = 50
_ROWS_AT_ONCE = 1024  # of the [N, N] similarities, which may not fit in memory whole
_TINY = 1e-12


@ADAPTER_REGISTRY.register()
class StatA(Adapter):
    """Fits a Gaussian for each class to a whole batch, anchored to the class's text, with no gradient.

    A batch of fewer than 4 images is unchanged.
    """

    switched_off = {"BATCH_SIZE": 1}
    defaults = {
        "ALPHA": Option(1.0, above=0, help="the weight of a class's text anchor, counted in images"),
        "LAMBDA": Option(1.0, at_least=0, help="the weight of an image's three nearest neighbours"),
        "SOFT": Option(False, help="count a class's images by their probabilities, not by their top class"),
        "BATCH_SIZE": Option(-1, at_least=1, help="images that are fitted together; -1 is the whole stream"),
        "START": START,
    }

    @property
    def needs(self) -> list[str]:
        return needs_of(self.options.START, "class_features")

    def why_idle(self, model: Deployed, images: int) -> str:
        fitted = images if self.options.BATCH_SIZE < 0 else min(images, self.options.BATCH_SIZE)
        return (
            "" if fitted > _NEIGHBOURS else f"it fits batches of {_NEIGHBOURS + 1} or more; give it that many at once"
        )

    def predict(self, model: Deployed, stream: Stream) -> tuple[Tensor, Readings]:
        texts, logits = model.class_features(self.options.START), model.logits(stream, self.options.START)
        size = len(stream) if self.options.BATCH_SIZE < 0 else self.options.BATCH_SIZE
        batches = zip(stream.features.split(size), logits.split(size), strict=True)
        return torch.cat([self._assign(x, texts, of_x) for x, of_x in batches]), {}

    def _assign(self, x: Tensor, texts: Tensor, logits: Tensor) -> Tensor:
        """One batch's probabilities, [N, C], from its features, the text features, [C, E], and the model's logits."""
        z = logits.softmax(1)
        if len(x) <= _NEIGHBOURS:
            return z
        options, links = self.options, _links(x)
        anchor = (_scatter(x, z, texts).sum(0) / len(x)).clamp(min=_TINY)  # the anchor's variance, [E] (σ⁰)
        means, variances = texts, anchor.expand_as(texts)
        for fit in range(_FITS + 1):
            evidence = logits + _log_likelihood(x, means, variances) / _LIKELIHOOD_TEMPERATURE
            for _ in range(_PROPAGATIONS):
                z = (evidence + options.LAMBDA / (2 * _NEIGHBOURS) * _spread(z, *links)).softmax(1)
            if fit < _FITS:
                counts = z.sum(0) if options.SOFT else F.one_hot(z.argmax(1), len(texts)).sum(0)
                beta = (counts / (counts + options.ALPHA))[:, None]  # the images' weight against the anchor
                means = F.normalize(beta * F.normalize(z.T @ x) + (1 - beta) * texts)
                observed = _scatter(x, z, means) / z.sum(0).clamp(min=_TINY)[:, None]
                anchored = anchor + (texts - means).square()
                variances = (beta * observed + (1 - beta) * anchored).clamp(min=_TINY)
        return z


def _links(x: Tensor) -> tuple[Tensor, Tensor]:
    """The sparse affinity matrix W: each image's similarities to its nearest neighbours, and their indices."""
    weights, neighbours = [], []
    for rows in torch.arange(len(x), device=x.device).split(_ROWS_AT_ONCE):
        to_others = (x[rows] @ x.T).scatter(1, rows[:, None], -torch.inf)  # no image is its own neighbour
        nearest = to_others.topk(_NEIGHBOURS)
        weights.append(nearest.values)
        neighbours.append(nearest.indices)
    return torch.cat(weights), torch.cat(neighbours)


def _spread(z: Tensor, weights: Tensor, neighbours: Tensor) -> Tensor:
    """Each image's weighted sum of its neighbours' assignments, over links in both directions: (W + Wᵀ) z, [N, C]."""
    gathered = (weights[..., None] * z[neighbours]).sum(1)
    return gathered.index_add(0, neighbours.flatten(), (weights[..., None] * z[:, None]).flatten(0, 1))


def _scatter(x: Tensor, z: Tensor, means: Tensor) -> Tensor:
    """Each class's weighted squared deviations, Σᵢ z_ik (xᵢ − μ_k)², as [C, E]. Expanded, to need no [N, C, E]."""
    return z.T @ x.square() - 2 * means * (z.T @ x) + z.sum(0)[:, None] * means.square()


def _log_likelihood(x: Tensor, means: Tensor, variances: Tensor) -> Tensor:
    """Each image's log-density under each class's diagonal Gaussian, [N, C], up to a constant."""
    constant = (means.square() / variances + variances.log()).sum(1)
    return -(x.square() @ variances.reciprocal().T - 2 * x @ (means / variances).T + constant) / 2
