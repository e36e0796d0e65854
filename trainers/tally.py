"""Tally, this project's own trainer. docs/tally.md derives it, and credits the work that it builds on.

N counts images, and K the classes that have some.
"""

import torch
from torch import Tensor, nn

from fed import TRAINER_REGISTRY, Batch, Classes, Option, Prompt, UserError
from fed.trainers.class_sums import FromClassSums, double, in_parts, joined
from fed.trainers.common import ContextTrainer, class_texts

__all__ = ["Tally"]

RIDGES = torch.tensor([10, 3, 1, 0.3, 0.1, 0.03], dtype=torch.float64)  # λ
GAUSSIAN_WEIGHTS = torch.tensor([0, *(2**power for power in range(-7, 3))], dtype=torch.float64)  # α
CLIP_WEIGHTS = torch.tensor([1, 0.75, 0.5, 0.25, 0.125, 0], dtype=torch.float64)  # β

_CAUTIOUS = 10.0, 0.25, 1.0  # λ, α and β where too few images can be left out; chosen on validation at one shot
_FEWEST_DEGREES = 4  # of freedom, for a scatter within classes to say anything
_TIE = 1e-6  # losses this close count as equal, so that rounding decides nothing


@TRAINER_REGISTRY.register()
class Tally(FromClassSums, ContextTrainer):
    """A Gaussian classifier joined to CLIP's own. One exchange of sums fits it, and a second weighs the two.

    Its rules for special cases were chosen on validation images, with ViT-B/32:

    - With fewer than 4 degrees of freedom, as with one image in a class, too little can be left out. S is then the
      scatter of all the images, and λ, α and β are 10, 1/4 and 1. A larger α gains on EuroSAT, and falls below
      zero-shot on Caltech101.
    - CLIP divides the probability between the classes with images and those without, and Tally divides it among the
      former. With 4 shots of half of the classes, that half gained 2 to 21 points over zero-shot, and the other lost 1
      to 3. A list of only new classes is scored as zero-shot.
    - `FED.FINETUNE_EPOCHS 1` adds the row Tally+FT. A site then moves each mean towards its own, if it has 5 images of
      that class and so do the others together. This is off by default, since it gained nothing on Office-Caltech10, nor
      on CIFAR with a different corruption at each site. A `GLOBAL_WEIGHT` below 64 lost up to 3 points there.
    - With `N_CTX 16` and a PromptFL run as `MODEL.INIT_WEIGHTS`, that run's context replaces the template.
    """

    exchanges = 2
    # Its logits are calibrated, and no local model has learned a part of the client's label distribution.
    preset = {"TTA.BLEND.TEMPERATURE": False, "TTA.BLEND.PRIOR_POWER": 1.0}
    defaults = {
        "LEFT_OUT": Option(4000, at_least=1, help="about how many images, over all clients, choose λ, α and β"),
        "N_CTX": Option(
            0,
            at_least=0,
            at_most=1000,
            help="above 0, a context of this many tokens stands in for the template. `MODEL.INIT_WEIGHTS` gives it",
        ),
    }

    def build(self) -> None:
        super().build()
        self.choice = nn.Parameter(torch.tensor(_CAUTIOUS))
        if self.options.N_CTX:
            self.ctx = nn.Parameter(torch.zeros(self.options.N_CTX, self.clip.text.width))
        # The last of each result, after what it was computed from, since every client asks for the same.
        self._decomposed: tuple[Tensor, Tensor, Tensor] | None = None
        self._encoded: tuple[Classes, Tensor, Tensor] | None = None

    def scores(self, features: Tensor, clip_logits: Tensor, rows: Tensor) -> Tensor:
        ridge, alpha, beta = self.choice.tolist()
        distances = _squared_distances(self._whitened(features, ridge), self._whitened(double(self.means)[rows], ridge))
        return beta * clip_logits - alpha * distances / _spread(double(self.counts)[rows])

    def familiarity(self, classes: Classes, batch: Batch, logits: Tensor) -> Tensor:
        """The top score, plus the same distance to the centre of the means. What no class explains then cancels."""
        top, (_, rows) = super().familiarity(classes, batch, logits), self.with_images(classes)
        if not len(rows):
            return top
        ridge, alpha, _ = self.choice.tolist()
        apart = self._whitened(double(batch.features) - double(self.means)[rows].mean(0), ridge)
        return top + alpha * apart.square().sum(1) / 2

    def left_out(self, classes: Classes, batch: Batch, labels: Tensor) -> tuple[Tensor, Tensor]:
        (ridge, alpha, beta), (columns, rows) = self.choice.tolist(), self.with_images(classes)
        features, labels = double(batch.features), torch.searchsorted(columns, labels.cpu())
        of_clip, counts = self.clip_logits(classes, features), double(self.counts)[rows][labels, None]
        if self._degrees() < _FEWEST_DEGREES:
            return of_clip, torch.full((len(batch),), torch.nan)
        (distances,) = self.left_out_distances(features, labels, rows, torch.tensor([ridge]))
        scores = beta * of_clip[:, columns] - alpha * distances

        x, means = self._whitened(features, ridge), self._whitened(double(self.means)[rows], ridge)
        u, a = x - means[labels], counts / (counts - 1)
        v = x - means.mean(0) + u / ((counts - 1) * len(rows))  # the centre moves with the image's own mean
        vv, vu, uu = ((p * q).sum(1, keepdim=True) for p, q in ((v, v), (v, u), (u, u)))
        familiarity = scores.amax(1, keepdim=True) + alpha * self._without_own_scatter(vv, vu, uu, a) / 2
        return joined(of_clip, columns, scores), familiarity.where(counts > 1, torch.nan)[:, 0]

    def clip_logits(self, classes: Classes, features: Tensor) -> Tensor:
        if not self.options.N_CTX:
            return super().clip_logits(classes, features)
        if not (self._encoded and self._encoded[0] == classes and self._encoded[1].equal(self.ctx)):
            self._encoded = (
                classes,
                self.ctx.detach().clone(),
                self.clip.text.encode(Prompt(self.ctx, class_texts(classes))),
            )
        return self.scaled_cosines(features, self._encoded[2])

    def summarise(self, classes: Classes, batch: Batch, labels: Tensor) -> dict[str, Tensor]:
        if self.options.N_CTX and not self.ctx.any():
            raise UserError(f"{self.config_node()}.N_CTX needs a learned context; name its run as MODEL.INIT_WEIGHTS")
        if self.round == 1:
            return super().summarise(classes, batch, labels)
        # Among all the classes that are trained on, so that it does not matter which of them this client has.
        everyones = Classes(self.classnames, classes.template)
        return {"losses": self._left_out_losses(everyones, batch, self.rows_of(classes)[labels])}

    def solve(self, sums: dict[str, Tensor]) -> None:
        if self.round == 1:
            super().solve(sums)
        elif (losses := double(sums["losses"])).any():
            first_best = (losses <= losses.min() + _TIE).nonzero()[0]  # each list begins at its most cautious end
            grid = RIDGES, GAUSSIAN_WEIGHTS, CLIP_WEIGHTS
            self.choice.copy_(torch.stack([values[at] for values, at in zip(grid, first_best, strict=True)]).float())

    def left_out_distances(self, features: Tensor, labels: Tensor, rows: Tensor, ridges: Tensor = RIDGES) -> Tensor:
        """d / (2 (1 + 1/n)) under the model fitted without each image: [λ, N, K]. `labels` index `rows`."""
        axes, variances = self._principal_axes()
        counts, all_features, all_means = double(self.counts)[rows], features @ axes, double(self.means)[rows] @ axes
        is_own = labels[:, None] == torch.arange(len(rows))
        a = (counts / (counts - 1))[labels, None]
        distances = []
        for scale in (variances + ridges[:, None] * variances.mean()).rsqrt():
            x, means = all_features * scale, all_means * scale
            u = x - means[labels]
            uu = u.square().sum(1, keepdim=True)
            vv = torch.where(is_own, a**2 * uu, _squared_distances(x, means))
            vu = torch.where(is_own, a * uu, (x * u).sum(1, keepdim=True) - u @ means.mT)
            distances.append(self._without_own_scatter(vv, vu, uu, a))
        return torch.stack(distances) / _spread(counts - is_own.double())

    def _left_out_losses(self, classes: Classes, batch: Batch, labels: Tensor) -> Tensor:
        """The cross-entropy of left-out images, summed so that every class weighs alike: [λ, α, β]."""
        losses = torch.zeros(len(RIDGES), len(GAUSSIAN_WEIGHTS), len(CLIP_WEIGHTS), dtype=torch.float64)
        if self._degrees() < _FEWEST_DEGREES:
            return losses
        (columns, rows), all_counts = self.with_images(classes), double(self.counts)
        counts = all_counts[rows]
        drawn = counts.clamp(max=self.options.LEFT_OUT / all_counts.count_nonzero().item())  # of each class
        chance = torch.zeros(len(classes.names), dtype=torch.float64).index_put(
            (columns,), (counts > 1) * drawn / counts
        )
        is_used, labels = double(batch.lots) < chance[labels.cpu()], torch.searchsorted(columns, labels.cpu())
        for features, own in in_parts(batch[is_used.nonzero()[:, 0].to(self.clip.device)], labels[is_used]):
            of_clip = _log_odds(self.clip_logits(classes, features)[:, columns], CLIP_WEIGHTS)
            for at, distances in enumerate(self.left_out_distances(features, own, rows)):
                losses[at] += _cross_entropy(_log_odds(-distances, GAUSSIAN_WEIGHTS), of_clip, own, 1 / drawn[own])
        return losses

    def _without_own_scatter(self, vv: Tensor, vu: Tensor, uu: Tensor, a: Tensor) -> Tensor:
        """The squared length of v once the scatter has lost a u uᵀ, from inner products under the whole scatter."""
        return vv + a * vu**2 / (self._degrees() - a * uu).clamp(min=1e-9)

    def _whitened(self, points: Tensor, ridge: float) -> Tensor:
        """In coordinates where d is the plain squared distance."""
        axes, variances = self._principal_axes()
        return points @ axes * (variances + ridge * variances.mean()).rsqrt()

    def _degrees(self) -> float:
        """ν: the number of images, less the number of their classes."""
        return (double(self.counts) - 1).clamp(min=0).sum().item()

    def _principal_axes(self) -> tuple[Tensor, Tensor]:
        """The eigenvectors of S / ν, and its eigenvalues. With about one image a class, S is that of all the images."""
        scatter, degrees = double(self.scatter), self._degrees()
        if degrees < _FEWEST_DEGREES:
            counts, means = double(self.counts), double(self.means)
            apart = means - counts @ means / counts.sum()
            scatter, degrees = scatter + counts * apart.mT @ apart, max(1, counts.sum().item() - 1)
        covariance = scatter / degrees
        if not (self._decomposed and self._decomposed[0].equal(covariance)):
            variances, axes = torch.linalg.eigh(covariance)
            self._decomposed = covariance, axes, variances.clamp(min=1e-9)
        return self._decomposed[1:]


def _spread(counts: Tensor) -> Tensor:
    """What divides a distance. A mean of few images may be far from the true one."""
    return 2 * (1 + 1 / counts)


def _squared_distances(points: Tensor, means: Tensor) -> Tensor:
    return points.square().sum(1, keepdim=True) - 2 * points @ means.mT + means.square().sum(1)


def _log_odds(logits: Tensor, weights: Tensor) -> Tensor:
    """Each weight times each logit less the image's top one: [N, weights, K]."""
    return weights[:, None] * (logits - logits.amax(1, keepdim=True))[:, None]


def _cross_entropy(first: Tensor, second: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """The weighted loss of the logits `first[:, i] + second[:, j]`, for all i and j by one matrix product."""
    images = torch.arange(len(labels))
    of_label = first[images, :, labels][:, :, None] + second[images, :, labels][:, None]
    return torch.einsum("n,nij->ij", weights, (first.exp() @ second.exp().mT).log() - of_label)
