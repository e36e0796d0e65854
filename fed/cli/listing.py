"""Show the trainers, adapters, datasets, partitions and benchmarks, and where the presets lie."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(args: argparse.Namespace) -> None:
    from fed.runs.catalogue import catalogue

    print(*catalogue(), sep="\n\n", end="\n\n")
