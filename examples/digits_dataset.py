"""A dataset of your own. For files, give each Datum its path in place of `pixels`; cfg.DATASET.ROOT is --root.

fedprompt train --import examples/digits_dataset.py --trainer PromptFL --dataset Digits DATASET.DIGITS.INVERT True
"""

import numpy as np
from sklearn.datasets import load_digits
from yacs.config import CfgNode

from fed import DATASET_REGISTRY, DatasetBase, Datum, Option

NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


@DATASET_REGISTRY.register()
class Digits(DatasetBase):
    """scikit-learn's 1,797 handwritten digits."""

    template = "a handwritten digit {}."
    defaults = {"INVERT": Option(False, help="draw dark digits on white")}  # the key DATASET.DIGITS.INVERT

    def __init__(self, cfg: CfgNode) -> None:
        digits = load_digits()
        ink = digits.images / 16
        pixels = np.stack([255 * (1 - ink if cfg.DATASET.DIGITS.INVERT else ink)] * 3, axis=-1).astype(np.uint8)
        items = [
            Datum(f"digit {number}", int(label), classname=NAMES[label], pixels=pixels[number])
            for number, label in enumerate(digits.target)
        ]
        super().__init__(items[:1000], val=items[1000:1300], test=items[1300:])
