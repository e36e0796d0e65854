"""CIFAR-10 and CIFAR-100 (Krizhevsky 2009), through torchvision."""

import io
import sys
from contextlib import redirect_stderr
from http.client import HTTPException
from typing import Any, ClassVar

import torchvision
from yacs.config import CfgNode

from fed import DATASET_REGISTRY, DatasetBase, Datum, UserError
from fed.data._dataset import data_root

__all__ = ["CIFAR10", "CIFAR100"]


class _CIFAR(DatasetBase):
    _source: ClassVar[Any]
    _replaces_dassl = True  # Dassl's are semi-supervised sets with no class names

    def __init__(self, cfg: CfgNode) -> None:
        root = data_root(cfg)
        try:
            # torchvision draws its download bar even into a log file.
            with redirect_stderr(sys.stderr if sys.stderr.isatty() else io.StringIO()):
                train, test = (self._source(root, train=train, download=True) for train in (True, False))
        except (OSError, RuntimeError, HTTPException) as error:
            raise UserError(
                f"{type(self).__name__} is not under {root} and could not be downloaded ({error}); "
                f"put {self._source.url} in that folder, or set DATA to a folder that has it"
            ) from error
        super().__init__(_items(train, "train"), test=_items(test, "test"))


def _items(source: Any, split: str) -> list[Datum]:
    return [
        Datum(f"{split}/{number}", label, classname=source.classes[label], pixels=pixels)
        for number, (pixels, label) in enumerate(zip(source.data, source.targets, strict=True))
    ]


@DATASET_REGISTRY.register()
class CIFAR10(_CIFAR):
    """60,000 images of 32 px in 10 classes. Downloaded on first use."""

    title = "cifar10"
    _source = torchvision.datasets.CIFAR10


@DATASET_REGISTRY.register()
class CIFAR100(_CIFAR):
    """60,000 images of 32 px in 100 classes. Downloaded on first use."""

    title = "cifar100"
    _source = torchvision.datasets.CIFAR100
