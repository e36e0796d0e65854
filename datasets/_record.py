"""What all datasets in a CoOp data folder share."""

import logging
from pathlib import Path
from typing import ClassVar, Self

from yacs.config import CfgNode

from fed import Datum, UserError
from fed.data._dataset import StoredDataset, data_root

from ._download import Source, download
from ._shot_cache import read_shots
from ._splits import Splits, check_images, check_labels, read_split_file


class Record(StoredDataset):
    """A subclass says where its files lie and come from, and how they list the images."""

    folder: ClassVar[str]  # under the root
    image_dir: ClassVar[str]  # under the folder
    sources: ClassVar[tuple[Source, ...]]
    downloadable: ClassVar[bool] = True  # False where a source is dead, or behind a form

    def __init__(self, cfg: CfgNode) -> None:
        self._load(data_root(cfg))

    def _read(self) -> Splits:
        raise NotImplementedError

    @classmethod
    def _at(cls, root: Path) -> Self:
        dataset = cls.__new__(cls)
        dataset._load(root)
        return dataset

    def _load(self, root: Path) -> None:
        self._home = root.absolute() / self.folder
        self._images = self._home / self.image_dir
        self._origin = self._home  # what to blame for a bad list
        cure = f"`fedprompt data download {self.title}` " + ("fetches it" if self.downloadable else "says where it is")
        if not self._home.is_dir():
            raise UserError(f"there is no {self._home}; set DATA to the folder that holds {self.folder}/, or {cure}")
        if not self._images.is_dir():
            raise UserError(f"{self._images} is missing; {cure}")
        try:
            splits = self._read()
        except FileNotFoundError as error:
            raise UserError(f"{self._lacking(error.filename)}; {cure}") from error
        check_labels(splits, self._origin)
        super().__init__(splits["train"], val=splits["val"], test=splits["test"])

    def _lacking(self, file: str) -> str:
        return f"{file} is missing"

    def _stored_shots(self, shots: int, seed: int) -> tuple[list[Datum], list[Datum]] | None:
        cache = self._home / "split_fewshot" / f"shot_{shots}-seed_{seed}.pkl"
        if not cache.is_file():
            return None
        pools = {"train": self.train_x, "val": self.val} if self._few_shot_val else {"train": self.train_x}
        drawn = read_shots(cache, pools, self._images)
        logging.getLogger(__name__).info("%s: using CoOp's few-shot draw in %s", self.title, cache)
        return drawn["train"], drawn.get("val", self.val)

    @classmethod
    def _status(cls, root: Path) -> tuple[str, str]:
        home = root / cls.folder
        if not home.is_dir() or all(path.name.startswith(".") for path in home.iterdir()):
            return "absent", "can be downloaded" if cls.downloadable else "must be fetched by hand"
        try:
            dataset = cls._at(root)
        except UserError as error:
            return "incomplete", str(error)
        summary = f"{len({item.label for item in dataset.train_x})} classes, {len(dataset.test):,} test images"
        return "ready", summary if dataset.official_split else f"{summary}; not the official split"

    @classmethod
    def _download(cls, root: Path) -> str:
        if cls.downloadable:
            download(cls.sources, root / cls.folder)
            return ""
        places = [f"  {name}  from {source.url}" for source in cls.sources for name in source.gives]
        return "\n".join([f"{cls.title} must be fetched by hand. Put these in {root / cls.folder}:", *places])


class SplitFileRecord(Record):
    """CoOp's split file alone decides labels, names and order. Without it, the raw data gets a seeded split."""

    split_file: ClassVar[str]

    def _read_raw(self) -> Splits:
        raise NotImplementedError

    def _read(self) -> Splits:
        file = self._home / self.split_file
        if file.exists():
            self._origin = file
            splits = read_split_file(file, self._images)
        else:
            self.official_split = False
            splits = self._read_raw()
        check_images(splits, self._origin)
        return splits

    def _lacking(self, file: str) -> str:
        return f"{self._home / self.split_file} is missing, and so is {file}, from which a split could be made"

    def _stored_shots(self, shots: int, seed: int) -> tuple[list[Datum], list[Datum]] | None:
        # A cache was drawn from a split file, so it has nothing to do with a split of ours.
        return super()._stored_shots(shots, seed) if self.official_split else None
