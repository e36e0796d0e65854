"""Tally's rivals among the classifiers that are fitted from sums. Each takes one exchange."""

import torch
from torch import Tensor
from torch.nn import functional as F

from fed import TRAINER_REGISTRY, Option
from fed.trainers.class_sums import FromClassSums, double

__all__ = ["CLIPGDA", "Fed3R", "NearestMean"]


@TRAINER_REGISTRY.register()
class NearestMean(FromClassSums):
    """The cosine to the mean feature of each class.

    It uploads no Σ x xᵀ.
    """

    uses_scatter = False
    defaults = {}

    def scores(self, features: Tensor, clip_logits: Tensor, rows: Tensor) -> Tensor:
        return self.scaled_cosines(features, F.normalize(double(self.means)[rows], dim=1))


@TRAINER_REGISTRY.register()
class CLIPGDA(FromClassSums):
    """CLIP-GDA (Wang et al. 2024): linear discriminant analysis with a shrunk covariance, added to CLIP's logits.

    It follows its authors' code without the random crops, so with one image in a class it is zero-shot CLIP.
    """

    defaults = {"ALPHA": Option(1.0, at_least=0, help="the discriminant's weight; the authors choose it on validation")}

    def scores(self, features: Tensor, clip_logits: Tensor, rows: Tensor) -> Tensor:
        counts, means, scatter = double(self.counts), double(self.means)[rows], double(self.scatter)
        if counts.max() < 2:  # no scatter
            return clip_logits
        ridge = (scatter.trace() / (counts.sum() - 1)).clamp(min=1e-6)
        weights = len(scatter) * torch.linalg.solve(scatter + ridge * torch.eye(len(scatter)), means.mT)
        return clip_logits + self.options.ALPHA * (features @ weights - (means.mT * weights).sum(0) / 2)


@TRAINER_REGISTRY.register()
class Fed3R(FromClassSums):
    """Fed3R (Fanì et al. 2024): ridge regression on one-hot labels, with each class's weights scaled to unit length."""

    defaults = {"RIDGE": Option(0.01, above=0, help="λ of the regression")}

    def scores(self, features: Tensor, clip_logits: Tensor, rows: Tensor) -> Tensor:
        means = F.pad(double(self.means), (0, 1), value=1)  # the constant feature gives each class a bias
        totals = double(self.counts)[:, None] * means
        products = F.pad(double(self.scatter), (0, 1, 0, 1)) + totals.mT @ means
        solved = torch.linalg.solve(products + self.options.RIDGE * torch.eye(len(products)), totals[rows].mT)
        return self.scaled_cosines(
            F.pad(features, (0, 1), value=1), (solved / solved[:-1].norm(dim=0).clamp(min=1e-6)).mT
        )
