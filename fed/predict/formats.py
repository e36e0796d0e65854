"""`fedprompt predict`."""

import argparse
import csv
import io
import json
import os
import re
import sys
from pathlib import Path

from tabulate import tabulate

from fed.cli.output import Output
from fed.predict.predictor import Predictions, Predictor
from fed.settings.values import names
from fed.utils.errors import UserError
from fed.utils.files import FORMAT, write_bytes
from fed.utils.text import no_formula, printable, read_text

_SUFFIXES = {".txt": "text", ".csv": "csv", ".json": "json"}
_EARLIER_OUTPUT = re.compile(rb'(\xef\xbb\xbf)?path[ ,]+label[ ,]+probability|\{\s+"format": \d+,\s+"predictions"|\Z')


def predict(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    """Label images with a finished run, or with an export."""
    parser.add_argument("run", help="a run folder, or a file that `fedprompt export` wrote")
    parser.add_argument("images", nargs="+", metavar="IMAGES", help="files, and folders with images at any depth")
    parser.add_argument("--client", default="", help="a site or a client's number, in place of the global model")
    parser.add_argument("--method", default="", help="which, if the run trained several")
    parser.add_argument("--adapter", default="", help="adapt to these images first, as one stream")
    parser.add_argument("--classes", default="", help="other names: a comma list, or a file with one on each line")
    parser.add_argument("--top-k", type=int, default=1, metavar="K", help="how many classes to give for each image")
    parser.add_argument("--backbone", default="", help="where the same weights are now")
    parser.add_argument("--set", nargs=2, action="append", default=[], metavar=("KEY", "VALUE"), help="a config key")
    parser.add_argument("--skip-unreadable", action="store_true", help="list such images, and go on")
    Output.add_flags(parser, _SUFFIXES)
    args = parser.parse_intermixed_args(arguments)
    output = Output.chosen(args, _SUFFIXES)
    if output.file:
        _require_writable(output.file)

    choices = {name: getattr(args, name) for name in ("client", "method", "adapter", "backbone")}
    predictor = Predictor(args.run, classes=_classes(args.classes), settings=dict(args.set), **choices)
    predictions = predictor.predict(args.images, top_k=args.top_k, skip_unreadable=args.skip_unreadable)
    adapted = f"adapted by {args.adapter}" if args.adapter else "with no adapter"
    print(f"Labelled by {predictor.portable.whose()}, {adapted}.", file=sys.stderr)
    text = {"text": _as_text, "csv": _as_csv, "json": _as_json}[output.style](predictions)
    output.write(text, *_readings(predictions))


def _require_writable(output: Path) -> None:
    """Found out now, and not after all the work."""
    if output.exists() and not (output.is_file() and _EARLIER_OUTPUT.match(output.read_bytes())):
        raise UserError(f"{output} exists, and holds no earlier predictions; name another file")
    trial = output.with_name(f".{output.name}.trial")
    write_bytes(trial, b"")
    trial.unlink()


def _classes(given: str) -> list[str]:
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
    shown = {name: value if isinstance(value, str) else f"{value:.3g}" for name, value in predictions.readings.items()}
    return [f"{name}: {value}" for name, value in shown.items()]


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
