"""Tells whether a batch of images differs from those of training, in appearance or in its mix of classes.

If only the mix has moved, the batch's mean feature is still a weighted mean of the classes' mean features. So the
best such weights give the mix, and what they leave unexplained is appearance. No model and no label is needed.

C counts the classes, K those that have a mean, and S the sites. E is the width of a feature.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from fed.utils.limits import FEWEST_IN_A_LONE_MEAN, FEWEST_IN_A_MEAN
from fed.utils.tensor_files import Tensors

FEWEST_IN_A_BATCH = 20
LEAST_COVERED = 0.9  # of the training images. A reference that lacks more would find drift in ordinary batches

_BY_CHANCE = 0.005  # how often noise alone may pass each limit
# However large the batch, smaller shifts are not reported.
_LEAST_APPEARANCE = 0.05  # a squared distance, as a share of the variance within classes
_LEAST_MIX = 0.05  # about the χ² divergence between the two mixes: two even classes must move to 61% and 39%
_SITE_ALLOWANCE = 2.0  # how many times the usual interaction one class at one site may show
_RIDGE = 0.02  # as a share of the variance within classes, about what it has in any one direction between them
_FIRMLY = 100.0  # the weight of the equations that make the shares add up to 1


@dataclass(frozen=True)
class Drift:
    """How a batch differs from the training images. Each figure is a shift over its limit, so above 1 it is drift.

    Attributes:
        appearance: how unlike the training images they look, whatever their classes.
        mix: how far the mix of classes has moved. A change of appearance can raise it too.
        risen: the class whose share rose most, with its estimated share of the batch and its share in training.
    """

    appearance: float
    mix: float
    risen: tuple[str, float, float]

    @property
    def looks_different(self) -> bool:
        """Whether the images look unlike those of training. The look of any site that trained is no drift."""
        return self.appearance > 1

    @property
    def mix_has_moved(self) -> bool:
        """Whether the shares of the classes have moved."""
        return self.mix > 1

    @property
    def found(self) -> bool:
        """Whether there is drift of either kind."""
        return self.looks_different or self.mix_has_moved

    def __str__(self) -> str:
        figures = f"(appearance {self.appearance:.2f}, mix {self.mix:.2f}; above 1 is drift)"
        name, now, then = self.risen
        if self.looks_different:
            return f"Drift: the images look unlike those of training, as with a new camera or other classes {figures}."
        if self.mix_has_moved:
            change = f"most towards {name}, from {then:.0%} to about {now:.0%}"
            return f"Drift: the mix of classes has moved, {change} {figures}."
        return f"No drift {figures}."


@dataclass(frozen=True)
class Reference:
    """The training images, as drift is measured against them.

    Args:
        rows: the labels of the classes that have a mean, [K].
        means: their mean features, [K, E].
        counts: the number of images behind each mean, [K].
        mix: the number of training images of each, [K]. It differs from `counts` where a client borrows a mean.
        offsets: how each site's images differ from the means of their classes, [S, E].
        interaction: the squared distance by which one class at one site differs beyond that, [].
    """

    rows: Tensor
    means: Tensor
    counts: Tensor
    mix: Tensor
    offsets: Tensor
    interaction: Tensor

    @classmethod
    def of_sums(cls, sites: Sequence[Tensors], images: int) -> "Reference | None":
        """From each site's `class_sums`. None if they say too little of the `images` that were trained on."""
        counts = torch.stack([site["counts"] for site in sites]).sum(0).double() if sites else torch.zeros(0)
        rows = counts.nonzero()[:, 0]
        if not len(rows):
            return None
        means = sum(site["features"][rows].double() for site in sites) / counts[rows, None]
        width, counts = means.shape[1], counts[rows].float()
        pooled = cls(rows, means.float(), counts, counts, torch.zeros(0, width), torch.zeros(()))
        return pooled._with_sites(sites) if pooled.describes(images) else None

    def completed_by(self, pooled: "Reference") -> "Reference":
        """A client's reference, with the federation's means for the classes of which it has few images or none."""
        totals = dict(zip(pooled.rows.tolist(), pooled.counts.tolist(), strict=True))
        everywhere = torch.tensor([totals.get(row, 0.0) for row in self.rows.tolist()])
        # Beside the federation's mean, its own would show the mean of the other clients' images, however few.
        shows_few = (everywhere > self.counts) & (everywhere < self.counts + FEWEST_IN_A_MEAN)
        kept = ((self.counts >= FEWEST_IN_A_MEAN) & ~shows_few) | (everywhere == 0)
        borrowed = ~torch.isin(pooled.rows, self.rows[kept])
        own_mix = dict(zip(self.rows.tolist(), self.mix.tolist(), strict=True))
        rows = torch.cat([self.rows[kept], pooled.rows[borrowed]])
        return replace(
            self,
            rows=rows,
            means=torch.cat([self.means[kept], pooled.means[borrowed]]),
            counts=torch.cat([self.counts[kept], pooled.counts[borrowed]]),
            mix=torch.tensor([own_mix.get(row, 0.0) for row in rows.tolist()]),
            offsets=pooled.offsets if borrowed.any() else self.offsets,
        )

    def without_means_of_under(self, fewest: int) -> "Reference | None":
        """None if that leaves too little."""
        kept = self.counts >= fewest
        rest = replace(self, **{name: getattr(self, name)[kept] for name in ("rows", "means", "counts", "mix")})
        return rest if rest.describes(int(self.mix.sum())) else None

    @property
    def variance_within(self) -> float:
        """The mean squared distance of an image from its class's mean. Features have unit length, which gives it."""
        counts = self.counts.double()
        return max(1e-9, (counts @ (1 - self.means.double().square().sum(1)) / (counts - 1).sum()).item())

    def describes(self, images: int) -> bool:
        """Whether it covers most of so many training images, and has enough to tell their variance."""
        return bool(self.mix.sum() >= LEAST_COVERED * images and (self.counts - 1).sum() >= FEWEST_IN_A_MEAN - 1)

    def _with_sites(self, sites: Sequence[Tensors]) -> "Reference":
        """With what tells the sites apart, so that a batch from any one of them is no drift."""
        offsets, excess, images = [], 0.0, 0.0
        for site in sites:
            counts = site["counts"][self.rows].float()
            shared = (counts > 0) & (counts < self.counts)  # a class of one site alone has that site's mean
            here, everywhere = counts[shared], self.counts[shared]
            if min(here.sum().item(), (everywhere - here).sum().item()) < FEWEST_IN_A_LONE_MEAN:
                continue  # its offset could give those few images away
            residuals = site["features"][self.rows[shared]].float() / here[:, None] - self.means[shared]
            offsets.append(offset := here @ residuals / here.sum())
            by_chance = self.variance_within * (1 / here - 1 / everywhere)
            excess += (here @ ((residuals - offset).square().sum(1) - by_chance)).item()
            images += here.sum().item()
        if not offsets:
            return self
        return replace(self, offsets=torch.stack(offsets), interaction=torch.tensor(max(0.0, excess / images)))


def class_sums(features: Tensor, labels: Tensor, classes: int) -> Tensors:
    """Each class's number of images, [C], and the sum of their features, [C, E]. Both add up over clients."""
    totals = torch.zeros(classes, features.shape[1]).index_add_(0, labels.cpu(), features.cpu())
    return {"counts": labels.cpu().bincount(minlength=classes), "features": totals}


class DriftMeter:
    """Takes a batch a part at a time, in memory that does not grow with it. `names` are the C classes."""

    def __init__(self, reference: Reference, names: Sequence[str]) -> None:
        self._reference, self._names, self._means = reference, names, reference.means.double()
        width = self._means.shape[1]
        self._images, (self._total, self._residual_total) = 0, torch.zeros(2, width, dtype=torch.float64)
        self._products = torch.zeros(width, width, dtype=torch.float64)

    def add(self, features: Tensor) -> None:
        features = features.cpu().double()
        residuals = features - self._means[torch.cdist(features, self._means).argmin(1)]
        self._images += len(features)
        self._total += features.sum(0)
        self._residual_total += residuals.sum(0)
        self._products.addmm_(residuals.mT, residuals)

    def result(self) -> Drift:
        reference, images = self._reference, self._images
        shares, unexplained = self._best_mix(self._total / images)
        usual = reference.mix.double() / reference.mix.sum()
        within = (self._products - self._residual_total.outer(self._residual_total) / images) / (images - 1)
        at = int((shares - usual).argmax())
        risen = self._names[int(reference.rows[at])], shares[at].item(), usual[at].item()
        return Drift(unexplained / self._appearance_limit(shares, within), self._mix(shares, usual, within), risen)

    def _appearance_limit(self, shares: Tensor, within: Tensor) -> float:
        reference = self._reference
        noise = 1 / self._images + (shares.square() / reference.counts).sum().item()  # in the batch, and in the means
        of_sites = _SITE_ALLOWANCE * reference.interaction.item() * shares.square().sum().item()
        return noise * _rare_size(within) + of_sites + _LEAST_APPEARANCE * reference.variance_within

    def _mix(self, shares: Tensor, usual: Tensor, within: Tensor) -> float:
        """The shift over its limit. Directions are scaled by their variance, so that classes count about alike."""
        apart = self._means - usual @ self._means
        _, sizes, axes = torch.linalg.svd(apart, full_matrices=False)
        if not len(axes := axes[sizes > 1e-6]):  # the directions in which a change of mix can move the mean
            return 0.0
        apart = apart @ axes.mT
        between = usual * apart.mT @ apart
        variances, turned = torch.linalg.eigh(between)
        scaled = turned * (variances + _RIDGE * self._reference.variance_within).rsqrt()
        covariance = scaled.mT @ (between + axes @ within @ axes.mT) @ scaled
        noise = 1 / self._images + 1 / self._reference.mix.sum().item()
        return ((shares - usual) @ apart @ scaled).square().sum().item() / (noise * _rare_size(covariance) + _LEAST_MIX)

    def _best_mix(self, mean: Tensor) -> tuple[Tensor, float]:
        """The shares of the classes, [K], that with some mix of the sites come nearest to `mean`; and its distance²."""
        from scipy.optimize import nnls  # which is slow to import

        classes, offsets = len(self._means), F.pad(self._reference.offsets.double(), (0, 0, 0, 1))  # the last is none
        points = torch.cat([self._means - mean, offsets])
        is_class = (torch.arange(len(points)) < classes).double()
        equations = torch.cat([points.mT, _FIRMLY * torch.stack([is_class, 1 - is_class])])
        wanted = F.pad(torch.zeros_like(mean), (0, 2), value=_FIRMLY)
        weights = torch.from_numpy(nnls(equations.numpy(), wanted.numpy(), maxiter=30 * len(points))[0])
        return weights[:classes] / weights[:classes].sum(), (weights @ points).square().sum().item()


def _rare_size(covariance: Tensor) -> float:
    """A squared length that a normal vector with this covariance rarely passes, by a χ² with its first 3 moments."""
    from scipy.special import chdtri

    variances = torch.linalg.eigvalsh(covariance).clamp(min=1e-12)
    first, second, third = (variances.pow(power).sum().item() for power in (1, 2, 3))
    degrees = second**3 / third**2
    return first + (float(chdtri(degrees, _BY_CHANCE)) - degrees) * third / second
