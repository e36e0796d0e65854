"""`fedprompt data`: what is in the data folder, and fetching what is not."""

import argparse
from pathlib import Path

from tabulate import tabulate
from yacs.config import CfgNode

from fed.data.dataset import StoredDataset, data_root
from fed.settings.registry import DATASET_REGISTRY
from fed.utils.errors import UserError, unknown

_Datasets = dict[str, type[StoredDataset]]


def data(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    """Show which datasets are ready, or download some."""
    parser.add_argument("action", nargs="?", choices=["download"])
    parser.add_argument("names", nargs="*", metavar="NAME", help="datasets to download, as this command lists them")
    parser.add_argument("--root", default="", help="the data folder (default $DATA, or else one in the cache)")
    args = parser.parse_intermixed_args(arguments)
    root = data_root(CfgNode({"DATASET": {"ROOT": args.root}}))
    if not args.action:
        rows = [(title, *dataset.status(root)) for title, dataset in sorted(_stored_datasets().items())]
        print(f"Data folder: {root}\n\n{tabulate(rows, ['Dataset', 'State', ''], disable_numparse=True)}")
    elif args.names:
        _download(_named(args.names), root)
    else:
        raise UserError(f"name the datasets to download, from {', '.join(sorted(_stored_datasets()))}")


def _stored_datasets() -> _Datasets:
    """Those with a place in the data folder, by title."""
    registered = map(DATASET_REGISTRY.get, DATASET_REGISTRY.registered_names())
    return {dataset.title: dataset for dataset in registered if issubclass(dataset, StoredDataset)}


def _named(names: list[str]) -> _Datasets:
    by_title = _stored_datasets()
    known = {dataset.__name__: dataset for dataset in by_title.values()} | by_title
    for name in names:
        if name not in known:
            raise unknown("dataset to download", name, by_title)
    return {known[name].title: known[name] for name in names}


def _download(datasets: _Datasets, root: Path) -> None:
    """One dead link does not hold up the other datasets."""
    failures = []
    for title, dataset in datasets.items():
        try:
            instructions = dataset.download_to(root)
        except UserError as error:
            failures.append(f"{title}: {error}")
            continue
        state, detail = dataset.status(root)
        if instructions:
            print(instructions)
        if state == "ready":
            print(f"{title} is ready in {root}" + (f" ({detail})" if detail else ""))
        else:
            failures.append(f"{title} is {state}: {detail}")
    if failures:
        raise UserError(". ".join(failures))
