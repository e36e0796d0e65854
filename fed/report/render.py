"""From the paths of runs to a report in one format."""

from collections.abc import Sequence
from pathlib import Path

from fed.report.collect import collect
from fed.report.formats import as_csv, as_latex, as_markdown, as_text
from fed.report.tables import tables_of


def render(paths: Sequence[Path], style: str) -> str:
    """`style` is text, markdown, csv, latex or html."""
    collection = collect(paths)
    tables = tables_of(collection)
    if style == "html":
        from fed.report.page import as_html  # matplotlib is slow to import

        return as_html(collection.title, tables)
    return {"text": as_text, "markdown": as_markdown, "csv": as_csv, "latex": as_latex}[style](tables)
