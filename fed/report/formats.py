"""Tables as text, Markdown, CSV and LaTeX. Names are escaped, so that none is read as markup."""

import csv
import io
import re
from collections.abc import Callable, Sequence
from typing import Any

from pylatexenc.latexencode import RULE_DICT, UnicodeToLatexConversionRule, UnicodeToLatexEncoder
from tabulate import tabulate

from fed.evaluation.table import ALL, heading
from fed.report.tables import Figure, Table
from fed.utils.text import no_formula

# After the line break of the row above, LaTeX would read a leading [ or * as that break's option.
_BRACKETS = UnicodeToLatexConversionRule(RULE_DICT, {ord("["): "{[}", ord("*"): "{*}", ord("|"): r"\textbar"})
_LATEX = UnicodeToLatexEncoder(conversion_rules=[_BRACKETS, "defaults"], unknown_char_warning=False)


def as_text(tables: Sequence[Table]) -> str:
    """The tables for a terminal, each with its title above it and its notes below."""
    return "\n\n".join(_joined(one.title, laid_out(one, "simple"), "\n".join(one.notes)) for one in tables)


def as_markdown(tables: Sequence[Table]) -> str:
    """The tables as Markdown pipe tables, each with a level-3 heading above it and its notes below."""
    return "\n\n".join(
        _joined(f"### {_markdown(one.title)}", laid_out(one, "pipe", _markdown), " ".join(map(_markdown, one.notes)))
        for one in tables
    )


def as_latex(tables: Sequence[Table]) -> str:
    """A LaTeX `table` environment for each table, with its title and notes as the caption."""
    return "\n\n".join(
        "\\begin{table}\n\\centering\n"
        f"\\caption{{{_latex(' '.join([f'{one.title}.', *one.notes]))}}}\n"
        f"{laid_out(one, 'latex_raw', _latex)}\n\\end{{table}}"
        for one in tables
    )


def as_records(tables: Sequence[Table]) -> list[dict[str, Any]]:
    """A dict for each figure, which suits a data frame, a pivot table or a plotting library."""
    return [
        {
            "dataset": table.dataset,
            **{fact: line.series.runs[0].results[fact] for fact in ("backbone", "protocol", "split")},
            "method": line.series.label,
            "column": "all" if column == ALL else column,
            "seeds": len(line.series.runs),
            "mean": figure.mean,
            "sample_sd": figure.deviation,
            "paper": figure.paper,
        }
        for table in tables
        for line in table.lines
        for column, figure in line.figures.items()
    ]


def as_csv(tables: Sequence[Table]) -> str:
    """One figure on each line."""

    def cell(value: object) -> object:
        return no_formula(value) if isinstance(value, str) else f"{value:.4f}" if isinstance(value, float) else value

    records, text = as_records(tables), io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([list(records[0]), *(map(cell, one.values()) for one in records)])
    return text.getvalue().removesuffix("\n")


def laid_out(table: Table, style: str, escape: Callable[[str], str] = str) -> str:
    """One table's headings and rows, without its title and notes.

    Args:
        table: a cell shows "mean ± deviation (published figure)", with "!" if it fails a check.
        style: a table format of `tabulate`, such as "simple" or "pipe".
        escape: applied to every cell and heading.
    """
    headings = ["Method", *map(heading, table.columns), "Seeds"]
    rows = [
        [line.series.label, *(_cell(line.figures.get(column)) for column in table.columns), str(len(line.series.runs))]
        for line in table.lines
    ]
    first, *others = ([escape(cell) for cell in row] for row in (headings, *rows))
    return tabulate(others, first, style, disable_numparse=True, colalign=["left", *["right"] * (len(first) - 1)])


def _cell(figure: Figure | None) -> str:
    if figure is None:
        return ""
    deviation = "" if figure.deviation is None else f" ± {figure.deviation:.2f}"
    paper = "" if figure.paper is None else f" ({figure.paper:.2f})"
    return f"{figure.mean:.2f}{deviation}{paper}{' !' * figure.is_off}"


def _joined(*paragraphs: str) -> str:
    return "\n\n".join(filter(None, paragraphs))


def _markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&$~#]", r"\\\g<0>", " ".join(text.split()))


def _latex(text: str) -> str:
    return _LATEX.unicode_to_latex(" ".join(text.split()))
