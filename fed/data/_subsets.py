"""CoOp's few-shot draw and its cut into base and new classes."""

import math
import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from fed.data._dataset import DatasetBase, Datum

_MOST_VALIDATION_SHOTS = 4


def by_label(items: Sequence[Datum]) -> dict[int, list[Datum]]:
    """Classes come in order of first appearance."""
    groups = defaultdict(list)
    for item in items:
        groups[item.label].append(item)
    return groups


def few_shot(items: Sequence[Datum], shots: int, rng: random.Random) -> list[Datum]:
    """A class with too few images is kept whole, and uses no randomness."""
    groups = by_label(items).values()
    return [item for group in groups for item in (rng.sample(group, shots) if len(group) >= shots else group)]


def keep_shots(dataset: DatasetBase, shots: int, seed: int) -> None:
    if shots >= 1:
        rng = random.Random(seed)
        dataset.train_x = few_shot(dataset.train_x, shots, rng)
        dataset.val = few_shot(dataset.val, min(shots, _MOST_VALIDATION_SHOTS), rng)


def keep_classes(dataset: DatasetBase, which: str) -> None:
    """`base` is the first half of the labels, rounded up, and `new` the rest. Either is renumbered from 0."""
    if which == "all":
        return
    labels = sorted({item.label for item in dataset.train_x})
    half = math.ceil(len(labels) / 2)
    numbers = {label: number for number, label in enumerate(labels[:half] if which == "base" else labels[half:])}
    dataset.train_x, dataset.val, dataset.test = (
        [replace(item, label=numbers[item.label]) for item in items if item.label in numbers]
        for items in (dataset.train_x, dataset.val, dataset.test)
    )
