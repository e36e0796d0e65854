"""What is in the data folder, and fetching what is not."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from tabulate import tabulate

from fed.data.dataset import StoredDataset, data_root
from fed.settings.registry import DATASET_REGISTRY
from fed.settings.values import nest
from fed.utils.errors import UserError, unknown

_Datasets = dict[str, type[StoredDataset]]  # by title


def data_folder(root: str) -> Path:
    """`root`, or else the default of DATASET.ROOT."""
    return data_root(nest({"DATASET.ROOT": root}))


def describe_datasets(root: Path) -> str:
    """A text table that says whether each stored dataset is ready, incomplete or absent under `root`."""
    rows = [(title, *dataset.status(root)) for title, dataset in sorted(_stored_datasets().items())]
    return f"Data folder: {root}\n\n{tabulate(rows, ['Dataset', 'State', ''], disable_numparse=True)}"


def download_datasets(names: Sequence[str], root: Path) -> Iterator[str]:
    """Yields what to tell the user. Failures are raised together at the end, so one dead link holds up no other."""
    failures = []
    for title, dataset in _named(names).items():
        try:
            instructions = dataset.download_to(root)
        except UserError as error:
            failures.append(f"{title}: {error}")
            continue
        state, detail = dataset.status(root)
        if instructions:
            yield instructions
        if state == "ready":
            yield f"{title} is ready in {root}" + (f" ({detail})" if detail else "")
        else:
            failures.append(f"{title} is {state}: {detail}")
    if failures:
        raise UserError(". ".join(failures))


def _stored_datasets() -> _Datasets:
    registered = map(DATASET_REGISTRY.get, DATASET_REGISTRY.registered_names())
    return {dataset.title: dataset for dataset in registered if issubclass(dataset, StoredDataset)}


def _named(names: Sequence[str]) -> _Datasets:
    by_title = _stored_datasets()
    if not names:
        raise UserError(f"name the datasets to download, from {', '.join(sorted(by_title))}")
    known = {dataset.__name__: dataset for dataset in by_title.values()} | by_title
    for name in names:
        if name not in known:
            raise unknown("dataset to download", name, by_title)
    return {known[name].title: known[name] for name in names}
