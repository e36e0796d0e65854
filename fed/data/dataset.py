"""Datasets, in Dassl's vocabulary."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from yacs.config import CfgNode

from fed.settings.options import HasOptions
from fed.utils.files import cache_root


@dataclass(frozen=True)
class Datum:
    """One labelled image: a file, or `pixels` (height × width × 3, uint8) with `impath` as its name."""

    impath: str = ""
    label: int = 0
    domain: int = 0
    classname: str = ""
    pixels: np.ndarray | None = field(default=None, compare=False, repr=False, kw_only=True)
    identity: str = field(default="", compare=False, repr=False, kw_only=True)  # if the file has been read already


class DatasetBase(HasOptions):
    """A subclass takes the config, and passes its three lists of `Datum` to this constructor."""

    title = ""  # in tables and folder names; the registered name unless set
    template = "a photo of a {}."
    default_backbone = "ViT-B/16"  # for when the user names none
    preset: ClassVar[dict[str, Any]] = {}  # config values that suit this dataset; the user's own win
    note = ""  # printed under the table
    official_split = True  # False where the loader had to make one up
    config_section = "DATASET"
    site_names: Sequence[str] = ()  # the names of its images' domain numbers
    replaces_dassl = False  # whether Dassl's dataset of this name is no use to us
    is_test_only = False  # its test images stand in for train_x, and neither shots nor classes are cut
    draws_val_shots = True  # whether the few-shot draw thins val too

    def __init__(
        self,
        train_x: Sequence[Datum] | None = None,
        *,
        val: Sequence[Datum] | None = None,
        test: Sequence[Datum] | None = None,
    ) -> None:
        self.train_x, self.val, self.test = list(train_x or ()), list(val or ()), list(test or ())

    def shifted_sets(self) -> dict[str, list[Datum]]:
        """Other collections of its classes, with its labels, by the name of the BRFL stream that each makes."""
        return {}

    def stored_shots(self, shots: int, seed: int) -> tuple[list[Datum], list[Datum]] | None:
        """Train and val as an earlier program drew them, if it left a record."""
        return None


class StoredDataset(DatasetBase):
    """A dataset with a place of its own in the data folder, which `fedprompt data` lists and fills."""

    @classmethod
    def status(cls, root: Path) -> tuple[str, str]:
        """Ready, incomplete or absent, and the detail."""
        raise NotImplementedError

    @classmethod
    def download_to(cls, root: Path) -> str:
        """Fetch what is missing. Returns instructions instead where only the user can."""
        raise NotImplementedError


def data_root(cfg: CfgNode) -> Path:
    return Path(cfg.DATASET.ROOT or os.environ.get("DATA") or cache_root() / "data").expanduser()
