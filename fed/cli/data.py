"""Show which datasets are ready, or download some."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=["download"], help="without it, list the datasets and their state")
    parser.add_argument("names", nargs="*", metavar="NAME", help="datasets to download, as this command lists them")
    parser.add_argument("--root", default="", help="the data folder (default $DATA, or else one in the cache)")


def run(args: argparse.Namespace) -> None:
    from fed.data.data_folder import data_folder, describe_datasets, download_datasets
    from fed.utils.log import Log

    root = data_folder(args.root)
    if not args.action:
        print(describe_datasets(root))
        return
    with Log().listening():
        for text in download_datasets(args.names, root):
            print(text)
