"""ImageNet and its four test-only variants, in CoOp's layout."""

from pathlib import Path
from typing import ClassVar

from fed import DATASET_REGISTRY, Datum, UserError
from fed.datasets.reading.download import Source, drive
from fed.datasets.reading.label_files import class_images, subfolders, wordnet_names
from fed.datasets.reading.record import Record
from fed.datasets.reading.splits import Splits

_CLASS_NAMES = Source(drive("1-61f_ol79pViBFDG_IDlUQSwoLcn2XXF"), ("classnames.txt",))


class _Family(Record):
    """ImageNet or a variant: one folder for each class, with names from classnames.txt."""

    downloadable = False
    class_count: ClassVar[int] = 1000

    def _names(self) -> dict[str, str]:
        return wordnet_names(self.home / "classnames.txt")

    def class_folders(self, images: Path) -> dict[str, str]:
        """The class name for each folder's name, in label order."""
        names, folders = self._names(), subfolders(images)
        if strangers := [folder for folder in folders if folder not in names]:
            raise UserError(
                f"{images / strangers[0]} is no class in {self.home / 'classnames.txt'}; "
                "move the folder away, or restore that file"
            )
        return {folder: names[folder] for folder in folders}

    def _items(self, images: Path, classes: dict[str, str]) -> list[Datum]:
        self.official_split = len(classes) == self.class_count
        labelled = enumerate(classes.items())
        return [item for label, (folder, name) in labelled for item in class_images(images / folder, label, name)]


@DATASET_REGISTRY.register()
class ImageNet(_Family):
    """1,000 kinds of object, scored on the 2012 validation set (Deng et al. 2009)."""

    title = "imagenet"
    folder, image_dir = "imagenet", "images"
    sources = (_CLASS_NAMES, Source("https://image-net.org (2012)", ("images/train/WNID/", "images/val/WNID/")))
    draws_val_shots = False

    def read(self) -> Splits:
        train, val = self.images / "train", self.images / "val"
        classes = self.class_folders(train)
        if unmatched := sorted(set(classes) ^ set(self.class_folders(val))):
            raise UserError(
                f"only one of {train} and {val} has the class folder {unmatched[0]}; "
                "sort the images of both into one folder for each class"
            )
        test = self._items(val, classes)
        return {"train": self._items(train, classes), "val": test, "test": test}


class _Variant(_Family):
    """A test set only. Its images also stand in for the training split."""

    is_test_only = True

    def read(self) -> Splits:
        test = self._items(self.images, self.class_folders(self.images))
        return {"train": test, "val": [], "test": test}


@DATASET_REGISTRY.register()
class ImageNetV2(_Variant):
    """New test images of ImageNet's classes (Recht et al. 2019)."""

    title = "imagenetv2"
    folder, image_dir = "imagenetv2", "imagenetv2-matched-frequency-format-val"
    sources = (_CLASS_NAMES, Source("https://github.com/modestyachts/ImageNetV2", (f"{image_dir}/0..999/",)))

    def class_folders(self, images: Path) -> dict[str, str]:
        return {str(label): name for label, name in enumerate(self._names().values())}


@DATASET_REGISTRY.register()
class ImageNetSketch(_Variant):
    """Sketches of ImageNet's classes, for testing (Wang et al. 2019)."""

    title = "imagenet_sketch"
    folder, image_dir = "imagenet-sketch", "images"
    sources = (_CLASS_NAMES, Source("https://github.com/HaohanWang/ImageNet-Sketch", (f"{image_dir}/WNID/",)))


@DATASET_REGISTRY.register()
class ImageNetA(_Variant):
    """Hard natural images of 200 ImageNet classes, for testing (Hendrycks et al. 2021)."""

    title = "imagenet_a"
    folder, image_dir, class_count = "imagenet-adversarial", "imagenet-a", 200
    sources = (_CLASS_NAMES, Source("https://github.com/hendrycks/natural-adv-examples", (f"{image_dir}/WNID/",)))


@DATASET_REGISTRY.register()
class ImageNetR(_Variant):
    """Renditions of 200 ImageNet classes, for testing (Hendrycks et al. 2021)."""

    title = "imagenet_r"
    folder, image_dir, class_count = "imagenet-rendition", "imagenet-r", 200
    sources = (_CLASS_NAMES, Source("https://github.com/hendrycks/imagenet-r", (f"{image_dir}/WNID/",)))
