"""`fedprompt report`."""

import argparse
from pathlib import Path

from fed.cli.output import Output
from fed.report.collect import collect
from fed.report.formats import as_csv, as_latex, as_markdown, as_text
from fed.report.tables import tables_of

_SUFFIXES = {".txt": "text", ".md": "markdown", ".csv": "csv", ".tex": "latex", ".html": "html"}


def report(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    """Turn finished runs into tables, or into a page of pictures."""
    parser.add_argument("paths", nargs="+", metavar="PATH", help="run folders, folders of them, or a benchmark's JSON")
    Output.add_flags(parser, _SUFFIXES)
    args = parser.parse_intermixed_args(arguments)
    output = Output.chosen(args, _SUFFIXES)

    collection = collect([Path(path).expanduser() for path in args.paths])
    tables = tables_of(collection)
    if output.style == "html":
        from fed.report.page import as_html  # matplotlib is slow to import

        text = as_html(collection.title, tables)
    else:
        text = {"text": as_text, "markdown": as_markdown, "csv": as_csv, "latex": as_latex}[output.style](tables)
    output.write(text)
