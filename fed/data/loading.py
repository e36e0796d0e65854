"""From a comma list of dataset names, config stems and folders to loaded datasets."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from yacs.config import CfgNode

from fed.data.dataset import DatasetBase
from fed.data.subsets import keep_classes, keep_shots
from fed.settings.registry import DATASET_REGISTRY
from fed.settings.values import changed, names, read_yaml, shipped
from fed.utils.errors import UserError, unknown

FOLDER_DATASET = "ImageFolder"  # which reads an entry that is a path

Loader = Callable[[CfgNode], Any]


def dataset_entries(listed: str, host_datasets: Collection[str] = ()) -> list[str]:
    """Each is a registered name or an absolute path. A stem may stand for several datasets."""
    stems, entries = shipped("datasets"), []
    for name in _split(listed):
        folder = Path(name).expanduser()
        if name in stems:
            entries += names(read_yaml(stems[name])["DATASET.NAME"])
        elif name in (*DATASET_REGISTRY.registered_names(), *host_datasets):
            entries.append(name)
        elif folder.exists() or folder.name != name:
            entries.append(str(folder.resolve()))
        else:
            known = [*DATASET_REGISTRY.registered_names(), *host_datasets, *stems]
            raise unknown("dataset", name, known, f"give the path of an image folder, or one of {', '.join(stems)}")
    if len(entries) > 1 and (ambiguous := [entry for entry in entries if "," in entry]):
        raise UserError(f"the path {ambiguous[0]} holds a comma, so it cannot be in a list; move or rename the folder")
    return list(dict.fromkeys(entries))


def registered_name(entry: str) -> str:
    return FOLDER_DATASET if Path(entry).is_absolute() else entry


def without_paths(listed: str) -> str:
    return ",".join(map(registered_name, _split(listed)))


def dataset_class(entry: str) -> type[DatasetBase]:
    name = registered_name(entry)
    return DATASET_REGISTRY.get(name) if name in DATASET_REGISTRY.registered_names() else DatasetBase


def load_dataset(cfg: CfgNode) -> DatasetBase:
    dataset = DATASET_REGISTRY.get(cfg.DATASET.NAME)(cfg)
    keep_shots(dataset, cfg.DATASET.NUM_SHOTS, cfg.SEED)
    keep_classes(dataset, cfg.DATASET.SUBSAMPLE_CLASSES)
    return dataset


def load_datasets(cfg: CfgNode, listed: str, loader: Loader) -> dict[str, Any]:
    """By title. Each dataset gets a config that names it alone."""
    datasets = {}
    for entry in _split(listed):
        name = registered_name(entry)
        root = cfg.DATASET.ROOT if name == entry else entry
        dataset = loader(changed(cfg, {"DATASET.NAME": name, "DATASET.ROOT": root}))
        title = getattr(dataset, "title", "") or name
        if title in datasets:
            raise UserError(f"two of the datasets are called {title}; rename the folder of one")
        datasets[title] = dataset
    return datasets


def count_datasets(listed: str) -> int:
    return len(_split(listed))


def _split(listed: str) -> list[str]:
    """The name of a single folder or table may hold a comma."""
    return [listed] if listed and Path(listed).expanduser().exists() else names(listed)
