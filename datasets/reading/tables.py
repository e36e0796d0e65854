"""Reads the tables that users write: lists of labelled images, and class names."""

import csv
import io
import logging
import os
import re
import unicodedata
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from fed import UserError
from fed.data.class_names import spelling_key
from fed.data.files import image_suffixes
from fed.datasets.reading.layouts import Entry, split_named
from fed.settings.yaml_files import load_yaml
from fed.utils.text import a_few, composed, read_text

log = logging.getLogger(__name__)

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", "")

_FEW = 5
_DELIMITERS = ",;\t|"
_HEADINGS = {  # the accepted headings for each column, in order of preference
    "path": ("path", "filepath", "imagepath", "file", "filename", "image"),
    "label": ("label", "class", "classname", "category"),
    "site": ("site", "client"),
    "split": ("split", "set", "subset"),
}

# Headings in a table of class names.
_OF_LABELS = ("label", "folder", "foldername", "directory", "id", "classid", "code")
_OF_WORDS = ("name", "classname", "words", "text", "description", "prompt", "caption")

Rows = dict[int, list[str]]  # cells by line number


class _Parsed(NamedTuple):
    """A table parsed with one candidate delimiter. `fault` is reported only if that delimiter is chosen."""

    rows: Rows
    fault: str = ""

    def whole(self) -> Rows:
        """The rows, or a UserError if parsing stopped early."""
        if self.fault:
            raise UserError(self.fault)
        return self.rows


def read_image_table(file: Path) -> list[Entry]:
    """The images that a table lists, sorted by path. Relative paths start at the table's folder."""
    rows, columns = _under_headings(file)
    found: dict[Path, tuple[int, Entry]] = {}
    for line, row in rows.items():
        cells = {name: row[at] if at < len(row) else "" for name, at in columns.items()}
        if empty := [name for name, cell in cells.items() if not cell]:
            raise UserError(f"line {line} of {file} has no {empty[0]}; fill it in, or remove the line")
        if not (split := split_named(cells.get("split", ""))) and "split" in cells:
            raise UserError(f"line {line} of {file} has the split {cells['split']!r}; write train, val or test")
        path, label, site = _located(file.parent, cells["path"]), cells["label"], cells.get("site", "")
        entry = Entry(path, composed(label), composed(site), split)
        first, earlier = found.setdefault(path, (line, entry))
        if earlier != entry:
            raise UserError(f"lines {first} and {line} of {file} disagree about {cells['path']}; remove one")
    if repeats := len(rows) - len(found):
        log.warning(f"{repeats} lines of {file} repeat an earlier one, and are left out.")
    return [found[path][1] for path in sorted(found, key=lambda path: list(map(composed, path.parts)))]


def refuse_misplaced(file: Path, entries: Sequence[Entry]) -> None:
    """Refuse a table most of whose files are missing, since then their folder is wrong and skipping them is no cure."""
    missing = [entry.path for entry in entries if not os.path.isfile(entry.path)]  # noqa: PTH113
    if len(missing) > max(_FEW, len(entries) / 2):
        raise UserError(
            f"{len(missing):,} of the {len(entries):,} files in {file} are missing, such as {a_few(missing, 2)}. "
            f"A relative path starts at the table's folder, {file.parent}; move the table, or correct its paths"
        )


def read_class_names(file: Path, labels: Collection[str]) -> dict[str, str]:
    """The class name for each label, from a YAML or JSON mapping or a table of two columns.

    In a table, the lines before the first one that starts with one of `labels` are skipped as headings.
    """
    known = set(map(spelling_key, labels))
    if file.suffix.lower() in (".yaml", ".yml", ".json"):
        tree = load_yaml(file, as_text=True)
        if not (isinstance(tree, dict) and all(isinstance(words, str) for words in tree.values())):
            raise UserError(f"{file} is no table of class names; write it as `folder: words` lines")
        pairs = [(label.strip(), words.strip()) for label, words in tree.items()]
    else:
        text = read_text(file, "the table of class names")
        tables = [_parse(file, text, delimiter) for delimiter in _DELIMITERS]
        tables = [_with_labels_first(table, known) for table in tables]
        rows = max(tables, key=lambda parsed: len(_naming(parsed.rows, known))).whole()
        first = min(_naming(rows, known), default=0)
        data = {line: row for line, row in rows.items() if line >= first}
        _require_width(file, data, max([2, *(len(row) for line, row in rows.items() if line < first)]))
        pairs = [(row[0], "".join(row[1:2])) for row in data.values()]
    table: dict[str, str] = {}
    for label, words in pairs:
        if words and table.setdefault(composed(label), composed(words)) != composed(words):
            raise UserError(f"{file} gives {label!r} two names; remove one")
    if not known.intersection(map(spelling_key, table)):
        raise UserError(
            f"{file} names none of the classes, such as {min(labels)!r}; put the label first, then its words"
        )
    return table


def _with_labels_first(table: _Parsed, known: set[str]) -> _Parsed:
    """Swap the first two columns if their headings say that the words come first, or only the second has labels."""
    swapped = {line: [row[1], row[0], *row[2:]] if row[1:] else row for line, row in table.rows.items()}
    first = min(_naming(swapped, known), default=0)
    headings = [_heading(cell) for line, row in table.rows.items() if line < first for cell in row[:2] if row[1:]][-2:]
    if not headings:
        return table
    says_so = headings[0] in _OF_WORDS and headings[1] in _OF_LABELS
    return table._replace(rows=swapped) if says_so or not _naming(table.rows, known) else table


def _naming(rows: Rows, known: set[str]) -> list[int]:
    """The numbers of the lines that give a name to a known label."""
    return [line for line, row in rows.items() if len(row) > 1 and spelling_key(row[0]) in known]


def _under_headings(file: Path) -> tuple[Rows, dict[str, int]]:
    """The data rows, and each column's index. A table of just paths and labels needs no headings."""
    text = read_text(file, "the table")
    tables = [_parse(file, text, delimiter) for delimiter in _DELIMITERS]
    for table in tables:
        for line, row in table.rows.items():
            if {"path", "label"} <= (columns := _columns(row)).keys():
                # Rows of data lie above the headings too when a table was sorted together with them.
                data = {
                    other: cells
                    for other, cells in table.whole().items()
                    if cells != row and (other > line or _is_data(file, cells, columns["path"]))
                }
                _require_width(file, data, len(row))
                columns |= {} if "split" in columns else _split_column(file, row, data, columns)
                if others := [cell for at, cell in enumerate(row) if cell and at not in columns.values()]:
                    log.warning(f"Not read: the columns {a_few(others)} of {file}. We read {', '.join(_HEADINGS)}.")
                return data, columns
    suffixes = image_suffixes()
    for table in tables:
        rows = table.rows.values()
        if rows and all(len(row) == 2 and Path(row[0]).suffix.lower() in suffixes for row in rows):
            return table.whole(), {"path": 0, "label": 1}
    raise UserError(f"{file} has no line of headings; give it the columns path and label, and site and split if wanted")


def _is_data(file: Path, cells: list[str], path_at: int) -> bool:
    """Whether a row names an image, unlike a title."""
    path = "".join(cells[path_at : path_at + 1])
    is_labelled_image = len(cells) > 1 and Path(path).suffix.lower() in image_suffixes()
    return is_labelled_image or os.path.isfile(_located(file.parent, path))  # noqa: PTH113


def _split_column(file: Path, headings: list[str], rows: Rows, taken: dict[str, int]) -> dict[str, int]:
    """The column that gives the split under another heading, if any. One that may do so in other terms is refused."""
    found = []
    for at, heading in enumerate(headings):
        cells = {row[at] for row in rows.values() if row[at:] and row[at]}
        if at in taken.values() or not cells:
            continue
        if 2 * sum(map(bool, map(split_named, cells))) > len(cells):
            found.append(at)
        elif re.fullmatch(r"(is|in|for)?(train|test|val|valid|holdout)(ing|ation)?(set)?|partition", _heading(heading)):
            raise UserError(
                f"the column {heading!r} of {file} seems to give a split; "
                "write train, val or test under the heading split, or remove that column"
            )
    if found[1:]:
        raise UserError(f"{file} has splits under {a_few(headings[at] for at in found)}; head the one to use as split")
    return {"split": found[0]} if found else {}


def _heading(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.casefold())


def _columns(row: list[str]) -> dict[str, int]:
    headings = list(map(_heading, row))
    columns = {}
    for name, accepted in _HEADINGS.items():
        if present := [heading for heading in accepted if heading in headings]:
            columns[name] = headings.index(present[0])
    return columns


def _require_width(file: Path, rows: Rows, width: int) -> None:
    for line, row in rows.items():
        if len(row) > width:
            raise UserError(f"line {line} of {file} has too many cells; put quotes around a cell with a comma")


def _parse(file: Path, text: str, delimiter: str) -> _Parsed:
    """The rows that are not blank, without trailing empty cells."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True)
    rows: Rows = {}
    line = 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                rows[line] = cells
            line = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            limit = f"the limit of {csv.field_size_limit():,} characters"
            return _Parsed(rows, f"line {line} of {file} starts a cell past {limit}; shorten it, or close its quote")
        return _Parsed(rows, f"line {line} of {file} has a stray quote ({error}); remove it, or quote the whole cell")
    return _Parsed(rows)


def _located(folder: Path, written: str) -> Path:
    """The file that a cell names, allowing for another system's slashes and Unicode form."""
    slashed = written.replace("\\", "/")
    spellings = written, slashed, composed(slashed), unicodedata.normalize("NFD", slashed)
    paths = [folder / spelling for spelling in spellings]
    return next(filter(os.path.isfile, paths), paths[0])  # unlike Path's own, it takes a name that is too long
