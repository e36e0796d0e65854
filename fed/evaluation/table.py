"""A run's results as text."""

import re
from collections.abc import Mapping
from typing import Any

from tabulate import tabulate

_HEADINGS = {"ori": "Ori", "corr": "Corr", "ooc": "OoC", "mix": "Mix", "avg": "Avg", "hm": "HM"} | {
    column: column.capitalize() for column in ("accuracy", "local", "base", "new", "a", "v2", "r")
}


def heading(column: str) -> str:
    """A column's name as a table shows it."""
    return _HEADINGS.get(column, column)


def table(results: Mapping[str, Any]) -> str:
    """The table that a run prints, from its results.json."""
    clients, datasets = results["num_clients"], results["datasets"]
    parts = [
        f"\n{results['dataset']}, backbone {results['backbone']}, {results['protocol']} protocol, "
        f"{results['split']} split, seed {results['seed']}\n"
        f"Top-1 accuracy in per cent{f', {clients} clients' if clients > 1 else ''}"
    ]
    if len(datasets) > 1:
        parts += [_rows(title, methods) for title, methods in datasets.items()]
    parts.append(_rows(f"Mean of {len(datasets)}" if len(datasets) > 1 else "Method", results["methods"]))
    return "\n\n".join([*parts, "\n".join(results["notes"])])


def _rows(corner: str, methods: Mapping[str, Mapping[str, float]]) -> str:
    columns = next(iter(methods.values()))
    return tabulate(
        [[method, *scores.values()] for method, scores in methods.items()],
        [corner, *map(heading, columns)],
        floatfmt=".2f",
    )


def closing_lines(results: Mapping[str, Any]) -> str:
    """The ending that CoOp's parse_test_res.py looks for. It keeps the last match, so the headline comes last."""
    lines = ["Finish training", "=> result"]
    for method, scores in results["methods"].items():
        for column, value in scores.items():
            lines.append(f"* {re.sub(r'[^a-z0-9]+', '_', f'{method} {column}'.lower())}: {value:.2f}%")
    *_, headline = results["methods"][results["headline"]].values()
    return "\n".join([*lines, f"* accuracy: {headline:.2f}%"])
