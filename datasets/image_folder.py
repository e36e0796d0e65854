"""Any folder of class folders."""

import logging
import re
import unicodedata
from collections import Counter, defaultdict
from pathlib import Path

from PIL import Image
from yacs.config import CfgNode

from fed import DATASET_REGISTRY, DatasetBase, Datum, UserError

from ._splits import Splits, seeded_split

__all__ = ["ImageFolder"]

log = logging.getLogger(__name__)

_SPLITS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
_SYSTEM_FOLDERS = (
    "__MACOSX",
    "__pycache__",
    "@eaDir",
    "$RECYCLE.BIN",
    "System Volume Information",
    "lost+found",
)
_IMAGE_FORMATS = ("AVIF", "BMP", "GIF", "JPEG", "JPEG2000", "PNG", "PPM", "TGA", "TIFF", "WEBP")
# Taken for images though Pillow may not read them, so that they are reported and not passed over.
_OTHER_SUFFIXES = (".heic", ".heif", ".avif", ".jxl")


@DATASET_REGISTRY.register()
class ImageFolder(DatasetBase):
    """Class folders under DATASET.ROOT, with or without train/, val/ and test/ above them."""

    def __init__(self, cfg: CfgNode) -> None:
        if not cfg.DATASET.ROOT:
            raise UserError("ImageFolder needs a folder; pass its path as --dataset")
        self._read(Path(cfg.DATASET.ROOT).expanduser(), by_domain=cfg.FED.PARTITION == "domain")

    def _read(self, root: Path, by_domain: bool = False) -> None:
        if not root.is_dir():
            raise UserError(f"there is no folder {root}; give the path of a folder of class folders")
        self.title = root.resolve().name
        homes = _domain_folders(root) if by_domain else [root]
        self._domains = [home.name for home in homes] if by_domain else ()
        found = [{split: _classes(folder) for split, folder in _split_folders(home).items()} for home in homes]
        listings = [listing for domain in found for listing in domain.values()]
        names = _common_spellings(listings)
        labels = {name: label for label, name in enumerate(sorted(set(names.values())))}
        if len(labels) < 2:
            raise UserError(f"{root} has {len(labels)} class folders; lay it out as CLASS/IMAGE, with two or more")
        if empty := set(labels) - {names[folder] for listing in listings for folder in listing if listing[folder]}:
            raise UserError(f"the class folder {min(empty)!r} in {root} holds no image; add some, or remove it")
        super().__init__()
        for number, domain in enumerate(found):
            splits: Splits = {"train": [], "val": [], "test": []}
            for split, listing in domain.items():
                for folder in sorted(listing, key=names.__getitem__):
                    name = names[folder]
                    splits[split] += [Datum(str(path), labels[name], number, name) for path in listing[folder]]
            self._add(splits)

    def _add(self, splits: Splits) -> None:
        if not splits["test"] and splits["val"]:  # as in ImageNet, val/ is then what is scored
            splits["test"], splits["val"] = splits["val"], []
        if not splits["test"]:
            self.official_split = False
            splits = seeded_split(splits["train"])
        self.train_x += splits["train"]
        self.val += splits["val"]
        self.test += splits["test"]


def _domain_folders(root: Path) -> list[Path]:
    folders = [path for path in _visible(root) if path.is_dir()]
    for folder in folders:
        if folder.name.lower() in _SPLITS or not any(map(Path.is_dir, _visible(folder))):
            raise UserError(
                f"{folder} is no domain of class folders; FED.PARTITION domain needs DOMAIN/CLASS/IMAGE "
                "or DOMAIN/SPLIT/CLASS/IMAGE"
            )
    return folders


def _common_spellings(listings: list[dict[str, list[Path]]]) -> dict[str, str]:
    """Each folder's class. Names that differ only in case, spaces or underscores are one, unless side by side."""
    uses = Counter(folder for listing in listings for folder in listing)
    alike = defaultdict(list)
    for folder in sorted(uses, key=lambda folder: (-uses[folder], folder)):
        alike[re.sub(r"[\s_]", "", folder.casefold())].append(folder)
    names = {folder: folder for folder in uses}
    for usual, *others in alike.values():
        if others and all(len(listing.keys() & {usual, *others}) < 2 for listing in listings):
            names |= dict.fromkeys(others, usual)
            log.warning(f"The class {usual!r} is also spelt {', '.join(map(repr, others))}; they are taken as one.")
    return names


def _visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.name[0] != "." and path.name not in _SYSTEM_FOLDERS)


def _split_folders(root: Path) -> dict[str, Path]:
    """A class may be called "train", so a folder is a split only if it holds folders."""
    folders = [path for path in _visible(root) if path.is_dir()]
    splits = [path for path in folders if path.name.lower() in _SPLITS and any(map(Path.is_dir, _visible(path)))]
    if not splits:
        return {"train": root}
    by_split = {_SPLITS[path.name.lower()]: path for path in splits}
    if stray := [path for path in folders if path not in by_split.values() and _images(path)]:
        raise UserError(
            f"{stray[0]} holds images, but is no split of class folders like {splits[0].name}/ beside it; "
            "sort them into train/, val/ or test/ by class, or move the folder away"
        )
    return by_split


def _classes(folder: Path) -> dict[str, list[Path]]:
    classes: dict[str, list[Path]] = {}
    for path in filter(Path.is_dir, _visible(folder)):
        images = _images(path)
        if nested := [image.parent for image in images if image.parent != path]:
            raise UserError(
                f"{nested[0]} is a folder of images inside what would be the class {path.name!r}; "
                "give the folder that directly holds the class folders, move these images up, "
                "or set FED.PARTITION domain if the layout is DOMAIN/CLASS/IMAGE"
            )
        # macOS and Linux spell an accent differently.
        classes.setdefault(unicodedata.normalize("NFC", path.name), []).extend(images)
    return classes


def _images(folder: Path) -> list[Path]:
    suffixes = {suffix for suffix, kind in Image.registered_extensions().items() if kind in _IMAGE_FORMATS}
    suffixes.update(_OTHER_SUFFIXES)
    images = []
    for path in _visible(folder):
        if path.is_dir():
            images += _images(path)
        elif path.suffix.lower() in suffixes:
            images.append(path)
    return images
