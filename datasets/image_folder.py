"""Any folder of class folders."""

import unicodedata
from pathlib import Path

from PIL import Image
from yacs.config import CfgNode

from fed import DATASET_REGISTRY, DatasetBase, Datum, UserError

from ._splits import seeded_split

__all__ = ["ImageFolder"]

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
        self._read(Path(cfg.DATASET.ROOT).expanduser())

    def _read(self, root: Path) -> None:
        if not root.is_dir():
            raise UserError(f"there is no folder {root}; give the path of a folder of class folders")
        self.title = root.resolve().name
        found = {split: _classes(folder) for split, folder in _split_folders(root).items()}
        classes = sorted({name for of_split in found.values() for name in of_split})
        if len(classes) < 2:
            raise UserError(f"{root} has {len(classes)} class folders; lay it out as CLASS/IMAGE, with two or more")
        splits: dict[str, list[Datum]] = {"train": [], "val": [], "test": []}
        for label, name in enumerate(classes):
            if not any(of_split.get(name) for of_split in found.values()):
                raise UserError(f"the class folder {name!r} in {root} holds no image; add some, or remove it")
            for split, of_split in found.items():
                splits[split] += [Datum(str(path), label, classname=name) for path in of_split.get(name, ())]
        if not splits["test"] and splits["val"]:  # as in ImageNet, val/ is then what is scored
            splits["test"], splits["val"] = splits["val"], []
        if not splits["test"]:
            self.official_split = False
            splits = seeded_split(splits["train"])
        super().__init__(splits["train"], val=splits["val"], test=splits["test"])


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
                "give the folder that directly holds the class folders, or move these images up"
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
