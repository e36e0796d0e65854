"""Turn finished runs into tables, or into a page of pictures."""

import argparse
from pathlib import Path

from fed.cli.flags import add_output
from fed.utils.output import Output

_STYLES = {".txt": "text", ".md": "markdown", ".csv": "csv", ".tex": "latex", ".html": "html"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="+", type=Path, metavar="PATH", help="run folders, folders of them, or a benchmark's JSON"
    )
    add_output(parser, _STYLES)


def run(args: argparse.Namespace) -> None:
    from fed.report.render import render

    output = Output.chosen(args.output, args.format, _STYLES, args.overwrite)
    output.check()
    output.write(render([path.expanduser() for path in args.paths], output.style))
