"""The statistics of predictions against labels. Shares are in per cent, and intervals are at 95%."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import stats
from sklearn.metrics import precision_recall_fscore_support

from fed.evaluation.metrics import CONFIDENCE_BINS

LEVEL = 0.95


class OfClass(NamedTuple):
    """`precision` is None for a class that was never predicted, and `recall` for one with no image."""

    images: int
    predicted: int
    precision: float | None
    recall: float | None


class Bin(NamedTuple):
    """The predictions whose probabilities fall in one interval, with their mean probability and their accuracy."""

    images: int
    confidence: float
    accuracy: float


@dataclass(frozen=True)
class Score:
    """How one model did on some images. Shares are in per cent.

    Attributes:
        images: their number, of which `correct` were right.
        accuracy: over all of them, so that a large site weighs more.
        interval: Wilson's 95% interval of the accuracy.
        calibration_error: the expected gap between probability and accuracy, over 15 equal bins.
        precision: the mean over the classes that have images. One that was never predicted counts as 0.
        recall: the mean over the same classes, which is the balanced accuracy.
        classes: by name, those that have an image or were predicted. Each has `images`, `predicted`, `precision`
            and `recall`.
        confusion: the number of images for each label and prediction.
        reliability: the bins of probability that hold a prediction.
    """

    images: int
    correct: int
    accuracy: float
    interval: tuple[float, float]
    precision: float
    recall: float
    calibration_error: float
    classes: dict[str, OfClass]
    confusion: Counter[tuple[str, str]]
    reliability: list[Bin]

    @classmethod
    def of(cls, names: list[str], labels: np.ndarray, predicted: np.ndarray, probabilities: np.ndarray) -> "Score":
        """`labels` and `predicted` index `names`, and `probabilities` are those of the predictions."""
        is_right, present = labels == predicted, np.union1d(labels, predicted)
        precision, recall, _, images = precision_recall_fscore_support(
            labels, predicted, labels=present, zero_division=np.nan
        )
        times_predicted, bins = Counter(predicted.tolist()), _reliability(probabilities, is_right)
        return cls(
            images=len(labels),
            correct=int(is_right.sum()),
            accuracy=100 * is_right.mean().item(),
            interval=wilson_interval(int(is_right.sum()), len(labels)),
            precision=100 * np.nan_to_num(precision[images > 0]).mean().item(),
            recall=100 * recall[images > 0].mean().item(),
            calibration_error=sum(one.images * abs(one.confidence - one.accuracy) for one in bins) / len(labels),
            classes={
                names[label]: OfClass(int(count), times_predicted[label], *map(_per_cent, shares))
                for label, count, *shares in zip(present.tolist(), images, precision, recall, strict=True)
            },
            confusion=Counter((names[one], names[other]) for one, other in zip(labels, predicted, strict=True)),
            reliability=bins,
        )


@dataclass(frozen=True)
class Comparison:
    """A later model against the first, on the same images.

    Attributes:
        model: the later model's number, counting from 1.
        on: "all images", or "shared classes" for the images of the classes that both models know.
        images: their number.
        gained: the images that only the later model gets right.
        lost: those that only the first gets right.
        difference: in points of accuracy; positive if the later model is better.
        interval: Agresti and Min's, of that difference.
        p_value: of McNemar's exact test, two-sided.
    """

    model: int
    on: str
    images: int
    gained: int
    lost: int
    difference: float
    interval: tuple[float, float]
    p_value: float

    @classmethod
    def of(cls, model: int, on: str, first_is_right: np.ndarray, later_is_right: np.ndarray) -> "Comparison":
        gained, lost = int((later_is_right & ~first_is_right).sum()), int((first_is_right & ~later_is_right).sum())
        images = len(first_is_right)
        total = images + 2  # Wald's interval, with half an image added to each of the four outcomes
        centre = (gained - lost) / total
        reach = stats.norm.interval(LEVEL)[1].item() * math.sqrt(((gained + lost + 1) / total - centre**2) / total)
        interval = 100 * max(centre - reach, -1), 100 * min(centre + reach, 1)
        p_value = float(stats.binomtest(gained, gained + lost).pvalue) if gained + lost else 1.0
        return cls(model, on, images, gained, lost, 100 * (gained - lost) / images, interval, p_value)


def wilson_interval(correct: int, images: int) -> tuple[float, float]:
    low, high = stats.binomtest(correct, images).proportion_ci(LEVEL, method="wilson")
    return 100 * float(low), 100 * float(high)


def _per_cent(share: float) -> float | None:
    return None if math.isnan(share) else 100 * float(share)


def _reliability(probabilities: np.ndarray, is_right: np.ndarray) -> list[Bin]:
    summed = [np.ones(len(is_right)), probabilities, is_right.astype(float)]
    sums = stats.binned_statistic(probabilities, summed, "sum", CONFIDENCE_BINS, (0, 1)).statistic.T.tolist()
    return [Bin(round(count), 100 * sure / count, 100 * right / count) for count, sure, right in sums if count]
