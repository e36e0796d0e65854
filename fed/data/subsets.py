"""CoOp's few-shot sampling, and its division into base and new classes."""

import logging
import math
import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from fed.data.dataset import DatasetBase, Datum

_MOST_VALIDATION_SHOTS = 4
_MOST_CLASSES_NAMED = 3


def by_label(items: Sequence[Datum]) -> dict[int, list[Datum]]:
    """The items grouped by label, with labels in order of first appearance."""
    groups = defaultdict(list)
    for item in items:
        groups[item.label].append(item)
    return groups


def few_shot(items: Sequence[Datum], shots: int, rng: random.Random) -> list[Datum]:
    """Sample `shots` items of each class. A smaller class is kept whole, and draws nothing from `rng`."""
    groups = by_label(items).values()
    return [item for group in groups for item in (rng.sample(group, shots) if len(group) >= shots else group)]


def keep_shots(dataset: DatasetBase, shots: int, seed: int) -> None:
    """Reduce the dataset in place to `shots` training images of each class. Below 1, all are kept."""
    if shots < 1 or dataset.is_test_only:
        return
    if stored := dataset.stored_shots(shots, seed):
        dataset.train_x, dataset.val = stored
    else:
        rng = random.Random(seed)
        dataset.train_x = few_shot(dataset.train_x, shots, rng)
        if dataset.draws_val_shots:
            dataset.val = few_shot(dataset.val, min(shots, _MOST_VALIDATION_SHOTS), rng)
    _mention_small_classes(dataset, shots)


def _mention_small_classes(dataset: DatasetBase, shots: int) -> None:
    groups = by_label(dataset.train_x).values()
    if small := [f"{group[0].classname} ({len(group)})" for group in groups if len(group) < shots]:
        others = len(small) - _MOST_CLASSES_NAMED
        logging.getLogger(__name__).warning(
            "%s: classes with fewer than %d training images are kept whole: %s",
            dataset.title or type(dataset).__name__,
            shots,
            ", ".join(small[:_MOST_CLASSES_NAMED]) + (f" and {others} more" if others > 0 else ""),
        )


def keep_classes(dataset: DatasetBase, which: str) -> None:
    """Reduce the dataset in place to "all", "base" or "new" classes, renumbered from 0.

    The base classes are the first half of the labels, rounded up, and the new classes are the rest.
    """
    if which == "all" or dataset.is_test_only:
        return
    labels = sorted({item.label for item in dataset.train_x})
    half = math.ceil(len(labels) / 2)
    numbers = {label: number for number, label in enumerate(labels[:half] if which == "base" else labels[half:])}
    dataset.train_x, dataset.val, dataset.test = (
        [replace(item, label=numbers[item.label]) for item in items if item.label in numbers]
        for items in (dataset.train_x, dataset.val, dataset.test)
    )
