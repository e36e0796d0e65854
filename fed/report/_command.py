"""`fedprompt report`."""

import argparse
from pathlib import Path

from fed._errors import UserError
from fed._storage import write_bytes
from fed.report._collect import collect
from fed.report._formats import as_csv, as_latex, as_markdown, as_text
from fed.report._tables import tables_of

_SUFFIXES = {".txt": "text", ".md": "markdown", ".csv": "csv", ".tex": "latex", ".html": "html"}


def report(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    """Turn finished runs into tables, or into a page of pictures."""
    parser.add_argument("paths", nargs="+", metavar="PATH", help="run folders, folders of them, or a benchmark's JSON")
    parser.add_argument("--format", choices=list(_SUFFIXES.values()), help="by default the output's suffix, or text")
    parser.add_argument("--output", "-o", metavar="FILE", help="in place of the terminal")
    args = parser.parse_intermixed_args(arguments)
    output = Path(args.output).expanduser() if args.output else None
    if not (style := args.format or (_SUFFIXES.get(output.suffix.lower()) if output else "text")):
        raise UserError(f"the name {output} gives no format; end it in {', '.join(_SUFFIXES)}, or pass --format")

    collection = collect([Path(path).expanduser() for path in args.paths])
    tables = tables_of(collection)
    if style == "html":
        from fed.report._page import as_html  # matplotlib is slow to import

        text = as_html(collection.title, tables)
    else:
        text = {"text": as_text, "markdown": as_markdown, "csv": as_csv, "latex": as_latex}[style](tables)
    if output is None:
        print(text)
        return
    # Excel takes a CSV for UTF-8 only by its mark.
    write_bytes(output, f"{text}\n".encode("utf-8-sig" if style == "csv" else "utf-8", "backslashreplace"))
    print(f"Wrote {output}")
