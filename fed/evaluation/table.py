"""A run's results as text."""

import re
from collections.abc import Mapping
from typing import Any

from tabulate import tabulate

Accuracies = Mapping[str, Mapping[str, float]]  # by row and column

_HEADINGS = {"ori": "Ori", "corr": "Corr", "ooc": "OoC", "mix": "Mix", "avg": "Avg", "hm": "HM"} | {
    column: column.capitalize() for column in ("accuracy", "local", "base", "new", "a", "v2", "r")
}


def heading(column: str) -> str:
    """A column's name as a table shows it."""
    return _HEADINGS.get(column, column)


def table(results: Mapping[str, Any]) -> str:
    """The table that a run prints, from its results.json."""
    laid_out = [rows(corner, methods) for corner, methods in parts(results)]
    return "\n\n".join([f"\n{title(results)}", *laid_out, "\n".join(results["notes"])])


def title(results: Mapping[str, Any]) -> str:
    """The two lines above the table."""
    clients = results["num_clients"]
    return (
        f"{results['dataset']}, backbone {results['backbone']}, {results['protocol']} protocol, "
        f"{results['split']} split, seed {results['seed']}\n"
        f"Top-1 accuracy in per cent{f', {clients} clients' if clients > 1 else ''}"
    )


def parts(results: Mapping[str, Any]) -> list[tuple[str, Accuracies]]:
    """Each part of the table under its first heading. With several datasets, each has one, and their mean is last."""
    if len(datasets := results["datasets"]) > 1:
        return [*datasets.items(), (f"Mean of {len(datasets)}", results["methods"])]
    return [("Method", results["methods"])]


def rows(corner: str, methods: Accuracies, style: str = "simple") -> str:
    """One part, in a format of `tabulate`."""
    columns = next(iter(methods.values()))
    cells = [[method, *scores.values()] for method, scores in methods.items()]
    return str(tabulate(cells, [corner, *map(heading, columns)], style, floatfmt=".2f"))


def closing_lines(results: Mapping[str, Any]) -> str:
    """The ending that CoOp's parse_test_res.py looks for. It keeps the last match, so the headline comes last."""
    lines = ["Finish training", "=> result"]
    for method, scores in results["methods"].items():
        for column, value in scores.items():
            lines.append(f"* {re.sub(r'[^a-z0-9]+', '_', f'{method} {column}'.lower())}: {value:.2f}%")
    *_, headline = results["methods"][results["headline"]].values()
    return "\n".join([*lines, f"* accuracy: {headline:.2f}%"])
