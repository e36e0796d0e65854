"""What DATASET.NAME and DATASET.TARGETS may hold: registered names, config stems and paths."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from fed.settings.registry import DATASET_REGISTRY
from fed.settings.values import names
from fed.settings.yaml_files import read_yaml, shipped
from fed.utils.errors import UserError, unknown
from fed.utils.files import path_from

FOLDER_DATASET = "ImageFolder"  # the registered dataset that reads a path


def shipped_stems() -> dict[str, str]:
    """The stem of each file in configs/datasets, by the DATASET.NAME that it sets."""
    return {read_yaml(path)["DATASET.NAME"]: stem for stem, path in shipped("datasets").items()}


def dataset_entries(listed: str, host_datasets: Collection[str] = ()) -> list[str]:
    """The datasets of a comma list, each as a registered name or an absolute path.

    The stem of a file in configs/datasets may stand for several. `host_datasets` are the names that Dassl knows.
    """
    stems, entries = shipped("datasets"), []
    for name in split_entries(listed):
        folder = path_from(name, "the dataset")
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
    """The registered dataset that reads this item of `dataset_entries`: ImageFolder for a path, else the item."""
    return FOLDER_DATASET if Path(entry).is_absolute() else entry


def without_paths(listed: str) -> str:
    """The comma list with ImageFolder in place of each absolute path, so that it is the same on any machine."""
    return ",".join(map(registered_name, split_entries(listed)))


def count_datasets(listed: str) -> int:
    """The number of different datasets in a comma list. An existing path counts as one even if it holds a comma."""
    return len(split_entries(listed))


def split_entries(listed: str) -> list[str]:
    """The items of a comma list, unless the whole text is a path that holds a comma."""
    with suppress(UserError):  # a list may be too long for a path
        if listed and path_from(listed, "the dataset").exists():
            return [listed]
    return names(listed)
