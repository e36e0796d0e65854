"""The result of an evaluation, as a user holds it."""

import os
from typing import Any

from fed.judge.findings import Findings
from fed.judge.formats import as_csv, as_json, as_text, image_records
from fed.utils.output import EVALUATION_STYLES, Output


class Evaluation(Findings):
    """The scores of one or more models on the same images. It shows as its tables, in a notebook too.

    Attributes:
        models: for each, its `source`, `about` (which model of that), its `score`, and its scores at the `sites`.
        comparisons: each later model against the first.
        notes: which images were left out, and what could not be checked.
    """

    def __repr__(self) -> str:
        return as_text(self)

    def _repr_html_(self) -> str:
        from fed.judge.page import summary

        return summary(self)

    @property
    def images(self) -> list[dict[str, Any]]:
        """The rows of the CSV file, ready for `pandas.DataFrame`."""
        return image_records(self)

    def render(self, style: str) -> str:
        """`style` is text, csv, json or html."""
        if style == "html":
            from fed.judge.page import as_html  # matplotlib is slow to import

            return as_html(self)
        return {"text": as_text, "csv": as_csv, "json": as_json}[style](self)

    def write(self, file: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write a .txt, .csv, .json or .html file. Without `overwrite`, only our own unedited output is replaced."""
        output = Output.chosen(os.fspath(file), None, EVALUATION_STYLES, overwrite)
        output.write(self.render(output.style))
