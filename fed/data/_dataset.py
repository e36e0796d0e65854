"""Datasets, in Dassl's vocabulary."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from yacs.config import CfgNode

from fed._storage import cache_root


@dataclass(frozen=True)
class Datum:
    """One labelled image: a file, or `pixels` (height × width × 3, uint8) with `impath` as its name."""

    impath: str = ""
    label: int = 0
    domain: int = 0
    classname: str = ""
    pixels: np.ndarray | None = field(default=None, compare=False, repr=False, kw_only=True)


class DatasetBase:
    """A subclass takes the config, and passes its three lists of `Datum` to this constructor."""

    title = ""  # in tables and folder names; the registered name unless set
    template = "a photo of a {}."
    default_backbone = "ViT-B/16"  # for when the user names none
    preset: ClassVar[dict[str, Any]] = {}  # config values that suit this dataset; the user's own win
    note = ""  # printed under the table
    official_split = True  # False where the loader had to make one up
    _replaces_dassl = False  # whether Dassl's dataset of this name is no use to us

    def __init__(
        self,
        train_x: Sequence[Datum] | None = None,
        *,
        val: Sequence[Datum] | None = None,
        test: Sequence[Datum] | None = None,
    ) -> None:
        self.train_x, self.val, self.test = list(train_x or ()), list(val or ()), list(test or ())


def data_root(cfg: CfgNode) -> Path:
    return Path(cfg.DATASET.ROOT or os.environ.get("DATA") or cache_root() / "data").expanduser()
