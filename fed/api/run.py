"""A finished run, opened from Python."""

from collections.abc import Mapping
from html import escape
from pathlib import Path
from typing import Any

from fed.api.arguments import Place, plain
from fed.clip.text import Prompt
from fed.evaluation import table
from fed.predict.model import LoadedModel
from fed.predict.predictor import Predictor
from fed.runs.stored import StoredRun
from fed.utils.errors import UserError


class Scores(dict[str, dict[str, float]]):
    """Accuracies in per cent, by row and then by column. It shows as a table."""

    def __repr__(self) -> str:
        return table.rows("Method", self)

    def _repr_html_(self) -> str:
        return table.rows("Method", self, "html")


class Run:
    """A finished run. It shows as its table, in a notebook too.

    Args:
        folder: the run folder.

    Attributes:
        folder: its absolute path.
        results: all that results.json holds.
        table: the accuracies in per cent, as in `run.table["PromptFL"]["avg"]`.
        settings: the value of every config key.
    """

    def __init__(self, folder: Place) -> None:
        stored = StoredRun(Path(folder).expanduser().absolute())
        self.folder, self.results = stored.folder, stored.results
        self.table = Scores(self.results["methods"])
        self.settings: Mapping[str, Any] = stored.values

    def __repr__(self) -> str:
        return f"{table.table(self.results).strip()}\nRun folder: {self.folder}"

    def _repr_html_(self) -> str:
        parts = [
            table.rows(corner, methods, "html", table.counts(self.results))
            for corner, methods in table.parts(self.results)
        ]
        above, below = table.title(self.results), [*self.results["notes"], f"Run folder: {self.folder}"]
        return "".join([_paragraph(above.splitlines()), *parts, _paragraph(below)])

    def prompt(self, client: str | int = "", *, method: str = "", backbone: Place = "") -> Prompt:
        """The learned prompt of the global model, or a client's own after any fine-tuning.

        The arguments are those of `Predictor`.
        """
        model = LoadedModel.load(self.folder, method=method, client=str(client), backbone=plain(backbone))
        portable = model.portable
        if (prompt := model.pool.prompt(portable.own, portable.classes_for([], ""))) is None:
            raise UserError(f"{portable.method} has no single prompt; use its predictor, or `fedprompt inspect`")
        return prompt

    def predictor(self, client: str | int = "", **options: Any) -> Predictor:
        """A `Predictor` with the global model, or with a client's own. `options` are its other arguments."""
        return Predictor(self.folder, client=client, **plain(options))


def _paragraph(lines: list[str]) -> str:
    return f"<p>{'<br>'.join(map(escape, lines))}</p>"
