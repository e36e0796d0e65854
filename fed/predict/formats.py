"""The files of `fedprompt predict`: its list of classes, and its predictions as text, CSV or JSON."""

import csv
import io
import json
import os
from pathlib import Path

from tabulate import tabulate

from fed.predict.predictor import Predictions
from fed.settings.values import names
from fed.utils.errors import UserError
from fed.utils.files import FORMAT
from fed.utils.output import Output
from fed.utils.text import no_formula, printable, read_text


def write_predictions(predictions: Predictions, output: Output) -> None:
    """Write the predictions as text, CSV or JSON. If they go to a file, the adapter's readings are also printed."""
    text = {"text": _as_text, "csv": _as_csv, "json": _as_json}[output.style](predictions)
    output.write(text, *_readings(predictions))


def read_classes(given: str) -> list[str]:
    """The names of --classes: a comma list, or a file with one on each line."""
    file = Path(given)
    if not os.path.isfile(file):  # noqa: PTH113  since Path's own fails on a list too long to be a file's name
        if given and len(names(given)) < 2:
            raise UserError(f"--classes {given} is no file and no list; give names with commas between them")
        return names(given)
    lines = [line for line in read_text(file, "the list of classes").splitlines() if line.strip()]
    if not lines or file.suffix.lower() in (".yaml", ".yml", ".json"):
        raise UserError(f"{file} is no list of classes; give a text file with one name on each line")
    return lines


def _rows(predictions: Predictions, digits: int) -> tuple[list[str], list[list[str]]]:
    ranks = ["", *(f"_{rank}" for rank in range(2, len(predictions[0].top) + 1))]
    headings = ["path", *(f"{column}{rank}" for rank in ranks for column in ("label", "probability"))]
    return headings, [
        [str(one.image), *(cell for name, value in one.top for cell in (name, f"{value:.{digits}f}"))]
        for one in predictions
    ]


def _readings(predictions: Predictions) -> list[str]:
    readings = {name: "missing" if value is None else value for name, value in predictions.readings.items()}
    return [f"{name}: {value if isinstance(value, str) else format(value, '.3g')}" for name, value in readings.items()]


def _as_text(predictions: Predictions) -> str:
    headings, rows = _rows(predictions, 3)
    table = tabulate([list(map(printable, row)) for row in rows], headings, disable_numparse=True)
    return "\n\n".join(filter(None, [table, "\n".join(_readings(predictions))]))


def _as_csv(predictions: Predictions) -> str:
    headings, rows = _rows(predictions, 6)
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([headings, *(map(no_formula, row) for row in rows)])
    return text.getvalue().removesuffix("\n")


def _as_json(predictions: Predictions) -> str:
    listed = [
        {
            "path": str(one.image),
            "label": one.label,
            "top": [{"label": name, "probability": value} for name, value in one.top],
        }
        for one in predictions
    ]
    skipped = list(map(str, predictions.skipped))
    found = {"format": FORMAT, "predictions": listed, "readings": predictions.readings, "skipped": skipped}
    return json.dumps(found, indent=1)
