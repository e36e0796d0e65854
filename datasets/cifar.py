"""CIFAR-10 and CIFAR-100 (Krizhevsky 2009), through torchvision."""

from pathlib import Path
from typing import Any, ClassVar

import torchvision
from torchvision.datasets.utils import check_integrity
from yacs.config import CfgNode

from fed import DATASET_REGISTRY, Datum, UserError
from fed.data.dataset import StoredDataset, data_root
from fed.datasets.reading.download import Source, download


class _CIFAR(StoredDataset):
    source: ClassVar[Any]
    replaces_dassl = True  # Dassl's are semi-supervised sets with no class names

    def __init__(self, cfg: CfgNode) -> None:
        root = data_root(cfg)
        self.download_to(root)
        try:
            train, test = (self.source(root, train=train) for train in (True, False))
        except RuntimeError as error:
            raise UserError(self.status(root)[1]) from error
        super().__init__(_items(train, "train"), test=_items(test, "test"))

    @classmethod
    def status(cls, root: Path) -> tuple[str, str]:
        source = cls.source
        home = root / source.base_folder
        if not home.exists():
            return "absent", "downloaded on first use"
        for name, md5 in (*source.train_list, *source.test_list, (source.meta["filename"], source.meta["md5"])):
            if not check_integrity(home / name, md5):
                return "incomplete", f"{home / name} is missing or damaged; move {home} away to download it afresh"
        return "ready", ""

    @classmethod
    def download_to(cls, root: Path) -> str:
        source = cls.source
        download([Source(source.url, (source.base_folder,), source.filename, source.tgz_md5)], root)
        return ""


def _items(source: Any, split: str) -> list[Datum]:
    return [
        Datum(f"{split}/{number}", label, classname=source.classes[label], pixels=pixels)
        for number, (pixels, label) in enumerate(zip(source.data, source.targets, strict=True))
    ]


@DATASET_REGISTRY.register()
class CIFAR10(_CIFAR):
    """60,000 images of 32 px in 10 classes. Downloaded on first use."""

    title = "cifar10"
    source = torchvision.datasets.CIFAR10


@DATASET_REGISTRY.register()
class CIFAR100(_CIFAR):
    """60,000 images of 32 px in 100 classes. Downloaded on first use."""

    title = "cifar100"
    source = torchvision.datasets.CIFAR100
