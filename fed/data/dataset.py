"""The base classes of datasets and their items, with the attribute names that Dassl uses."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
from yacs.config import CfgNode

from fed.settings.options import HasOptions
from fed.utils.files import cache_root


@dataclass(frozen=True)
class Datum:
    """One labelled image, held in a file or in memory.

    Args:
        impath: the image's file, or just a name for it if `pixels` is given.
        label: its class number, from 0.
        domain: the number of the site or domain that it comes from.
        classname: the name of its class, as CLIP should read it.
        pixels: the image itself, uint8 [H, W, 3].
        checked: for the engine: the file's `Picture`, if it has been read and checked already.
    """

    impath: str = ""
    label: int = 0
    domain: int = 0
    classname: str = ""
    pixels: np.ndarray | None = field(default=None, compare=False, repr=False, kw_only=True)
    checked: Any = field(default=None, compare=False, repr=False, kw_only=True)


class DomainSides(NamedTuple):
    """One domain's images: those that train and validate if it is a source, and those that are tested if not."""

    train: list[Datum]
    val: list[Datum]
    target: list[Datum]


class DatasetBase(HasOptions):
    """A dataset. A subclass takes the config, and passes its lists of `Datum` to this constructor.

    Args:
        train_x: the training images.
        val: the validation images, if any.
        test: the test images.

    Attributes:
        template: set it to the hand-written prompt, with `{}` for the class name.
        is_own_data: set it to check the images before training, and to score no copy of a training image.
    """

    title = ""  # in tables and folder names; the registered name unless set
    template = "a photo of a {}."
    default_backbone = "ViT-B/16"  # used when the user names no backbone
    preset: ClassVar[dict[str, Any]] = {}  # config values that suit this dataset; the user's values override them
    note = ""  # printed under the table of results
    official_split = True  # False where the loader had to make its own split
    config_section = "DATASET"
    site_of_domain: Sequence[str] = ()  # the site's name for each value of `Datum.domain`
    replaces_dassl = False  # True to use this loader even where Dassl has a dataset of the same name
    is_own_data = False
    has_guessed_sites = False  # True if the loader took a level of folders for sites without being told
    as_read: dict[str, list[Datum]] | None = None  # the engine sets it, before it draws the shots
    is_test_only = False  # True if train_x only repeats the test images; NUM_SHOTS and SUBSAMPLE_CLASSES then skip it
    draws_val_shots = True  # whether the few-shot draw also reduces val

    # For the protocols that test on other domains than they train on.
    other_domain_names: ClassVar[Mapping[str, str]] = {}  # other names that a user may give, each with the domain's own
    only_sources: Sequence[str] = ()  # if any, these domains can only train, and all others can only be tested
    has_aligned_domains = False  # True if every target domain lists versions of the same pictures, in one order
    source_domains: Sequence[str] = ()  # the engine sets these two
    target_domains: Sequence[str] = ()
    # The titles of datasets whose images this one shows in an altered form, which no hash can recognise.
    alters_test_images_of: Sequence[str] = ()
    alters_training_images_of: Sequence[str] = ()

    def __init__(
        self,
        train_x: Sequence[Datum] | None = None,
        *,
        val: Sequence[Datum] | None = None,
        test: Sequence[Datum] | None = None,
    ) -> None:
        self.train_x, self.val, self.test = list(train_x or ()), list(val or ()), list(test or ())

    def shifted_sets(self) -> dict[str, list[Datum]]:
        """Naturally shifted test sets with this dataset's labels, by the name of the BRFL stream that each makes."""
        return {}

    def domain_sides(self, domain: int) -> DomainSides:
        """As a target, a domain is tested whole. As a source with no val images, it validates on its test images."""
        train, val, test = ([item for item in items if item.domain == domain] for items in sides_of(self).values())
        whole = {id(item): item for item in (*train, *val, *test)}  # one side may repeat another's items
        return DomainSides(train, val or test, list(whole.values()))

    def stored_shots(self, shots: int, seed: int) -> tuple[list[Datum], list[Datum]] | None:
        """The few-shot train and val lists that another program saved for these shots and seed, if there are any."""
        return None


class StoredDataset(DatasetBase):
    """A dataset with its own folder under the data root, which `fedprompt data` lists and downloads."""

    @classmethod
    def status(cls, root: Path) -> tuple[str, str]:
        """Its state under the data root ("ready", "incomplete" or "absent"), and a line of detail."""
        raise NotImplementedError

    @classmethod
    def download_to(cls, root: Path) -> str:
        """Download what the data root lacks. Returns instructions if the user must fetch it by hand, else ""."""
        raise NotImplementedError


def sides_of(dataset: Any) -> dict[str, list[Datum]]:
    """A dataset's images by side, before any shots or classes were drawn from them."""
    now = {"train": dataset.train_x, "val": dataset.val, "test": dataset.test}
    return getattr(dataset, "as_read", None) or {side: list(items or ()) for side, items in now.items()}


def data_root(cfg: CfgNode) -> Path:
    """The data folder: DATASET.ROOT, or else $DATA, or else `data` in the cache folder."""
    return Path(cfg.DATASET.ROOT or os.environ.get("DATA") or cache_root() / "data").expanduser()
