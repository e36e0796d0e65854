"""MoDA: how evenly a stream's predictions spread over the classes. Equation numbers are the COTE paper's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Statistics:
    """Three measures of how even a histogram is, each from 0 to 1, and the weight φ that MoDA gives the regularity."""

    gini: float
    entropy: float
    regularity: float
    phi: float

    @property
    def moda(self) -> float:
        """The MoDA score, which combines the three measures (Eq. 9)."""
        return (self.gini * self.entropy) ** (1 - self.phi) * self.regularity**self.phi


def statistics(counts: Sequence[int], classes: int, d_max: str = "1-1/k", phi: float | None = None) -> Statistics:
    """How even a histogram of predictions is.

    Args:
        counts: how often each class was predicted. Classes that never were may be left out.
        classes: the number of classes in all.
        d_max: "1-1/k" or "1/k", the deviation at which the regularity is 0, where k classes were predicted.
        phi: the weight of the regularity; None makes it grow with k (Eq. 10).
    """
    total = sum(counts)
    shares = [count / total for count in counts if count]  # Eq. 5
    k = len(shares)
    phi = k / (k + classes) if phi is None else phi  # Eq. 10
    if k == 1:
        return Statistics(gini=0.0, entropy=0.0, regularity=1.0, phi=phi)
    gini = (1 - sum(p**2 for p in shares)) / (1 - 1 / classes)  # Eq. 6
    entropy = -sum(p * math.log(p) for p in shares) / math.log(classes)
    deviation = sum((p - 1 / k) ** 2 for p in shares)  # Eq. 7
    # Eq. 8 prints 1/k, but the deviation reaches 1 − 1/k, and a negative regularity cannot be raised to the power φ.
    largest = 1 / k if d_max == "1/k" else 1 - 1 / k
    return Statistics(gini, entropy, max(1 - deviation / largest, 0.0), phi)


def alignment(
    counts: Sequence[int],
    classes: int,
    stability: float,
    d_max: str = "1-1/k",
    statistic: str = "moda",
    phi: float | None = None,
) -> float:
    """ψ of Eq. 14, which is positive when the predictions are nearly even over the classes that were predicted.

    Args:
        counts, classes, d_max, phi: as for `statistics`.
        stability: λ, the share of the even histogram's score that the stream must exceed.
        statistic: the attribute of `Statistics` to compare.
    """
    ideal = [1 for count in counts if count]  # Eq. 11
    if len(ideal) == 1:  # a histogram of one class is always even, which is no evidence either way
        return 0.0
    found = getattr(statistics(counts, classes, d_max, phi), statistic)
    best = getattr(statistics(ideal, classes, d_max, phi), statistic)
    return found - stability * best
