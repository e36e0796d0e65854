"""A run's results as text."""

import re
from collections.abc import Mapping
from typing import Any

from tabulate import tabulate

_HEADINGS = {"ooc": "OoC"}


def table(results: Mapping[str, Any]) -> str:
    methods = results["methods"]
    columns = list(next(iter(methods.values())))
    body = tabulate(
        [[method, *scores.values()] for method, scores in methods.items()],
        ["Method", *(_HEADINGS.get(column, column.capitalize()) for column in columns)],
        floatfmt=".2f",
    )
    clients = results["num_clients"]
    caption = (
        f"{results['dataset']}, backbone {results['backbone']}, {results['protocol']} protocol, "
        f"{results['split']} split, seed {results['seed']}\n"
        f"Top-1 accuracy in per cent{f', mean over {clients} clients' if clients > 1 else ''}"
    )
    return "\n".join(["", caption, "", body, "", *results["notes"]])


def closing_lines(results: Mapping[str, Any]) -> str:
    """The ending that CoOp's parse_test_res.py looks for. It keeps the last match, so the headline comes last."""
    lines = ["Finish training", "=> result"]
    for method, scores in results["methods"].items():
        for column, value in scores.items():
            lines.append(f"* {re.sub(r'[^a-z0-9]+', '_', f'{method} {column}'.lower())}: {value:.2f}%")
    *_, headline = results["methods"][results["headline"]].values()
    return "\n".join([*lines, f"* accuracy: {headline:.2f}%"])
