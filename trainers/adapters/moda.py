"""MoDA: how evenly a stream's predictions spread over the classes. Equation numbers are the COTE paper's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Statistics:
    gini: float
    entropy: float
    regularity: float
    phi: float

    @property
    def moda(self) -> float:
        """Eq. 9."""
        return (self.gini * self.entropy) ** (1 - self.phi) * self.regularity**self.phi


def statistics(counts: Sequence[int], classes: int, d_max: str = "1-1/k", phi: float | None = None) -> Statistics:
    """From the number of predictions of each class, among `classes` in all."""
    total = sum(counts)
    shares = [count / total for count in counts if count]  # Eq. 5
    k = len(shares)
    phi = k / (k + classes) if phi is None else phi  # Eq. 10
    if k == 1:
        return Statistics(gini=0.0, entropy=0.0, regularity=1.0, phi=phi)
    gini = (1 - sum(p**2 for p in shares)) / (1 - 1 / classes)  # Eq. 6
    entropy = -sum(p * math.log(p) for p in shares) / math.log(classes)
    deviation = sum((p - 1 / k) ** 2 for p in shares)  # Eq. 7
    # Eq. 8 prints 1/k, but the deviation reaches 1 − 1/k, and a negative regularity has no power φ.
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
    """ψ of Eq. 14: positive when the stream is nearly as even as it could be over the classes predicted."""
    ideal = [1 for count in counts if count]  # Eq. 11
    if len(ideal) == 1:  # one class is as even as it could be, which says nothing
        return 0.0
    found, best = (getattr(statistics(one, classes, d_max, phi), statistic) for one in (counts, ideal))
    return found - stability * best
