"""Asks CLIP whether a folder that was read as SITE/CLASS is really CLASS/SITE."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from torch import Tensor

from fed.clip.backbone import Backbone
from fed.clip.features import ImageFeatures
from fed.evaluation.federation import classes_of, read_examples
from fed.utils.errors import UserError
from fed.utils.text import a_few

_FEWEST_IMAGES, _MOST_IMAGES, _MOST_SITES = 16, 96, 1000
_CLEARLY_BETTER = 0.5  # on a scale where guessing is 0 and naming every image is 1


def check_levels(title: str, dataset: Any, clip: Backbone, features: ImageFeatures) -> None:
    """Refuse the dataset if its sites' names describe a sample of its training images far better than its classes'."""
    sites, everything = list(dataset.site_of_domain), read_examples(dataset.train_x)
    if not 1 < len(sites) <= _MOST_SITES or len(everything) < _FEWEST_IMAGES:
        return
    sample = everything[:_MOST_IMAGES]  # they are sorted by a hash, so this is a random draw
    classes, encoded = classes_of(dataset, title), features([example.picture for example in sample])

    def skill(names: Sequence[str], truth: list[int]) -> float:
        texts = clip.text.frozen(classes.template, [name.replace("_", " ")[:100] for name in names])
        return _above_chance((encoded @ texts.T).argmax(1), truth)

    as_read = skill(classes.names, [example.label for example in sample])
    if skill(sites, [example.domain for example in sample]) - as_read > _CLEARLY_BETTER:
        raise UserError(
            f"{title} was read as SITE/CLASS/IMAGE, but CLIP finds that {a_few(sites, 3)} name its pictures, and "
            f"{a_few(classes.names, 3)} do not. If the first are classes, set DATASET.LAYOUT classes, or move the "
            "sites to the top level; if they are sites, set DATASET.LAYOUT sites"
        )


def _above_chance(predicted: Tensor, truth: list[int]) -> float:
    """Balanced accuracy, scaled so that guessing gives 0, as does always giving one answer."""
    hits = defaultdict(list)
    for guess, right in zip(predicted.tolist(), truth, strict=True):
        hits[right].append(guess == right)
    chance = 1 / len(hits)
    return (fmean(map(fmean, hits.values())) - chance) / (1 - chance) if chance < 1 else 0.0
