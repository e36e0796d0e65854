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

    `results` has these entries:

    - `methods`: each row's columns, in per cent. Under base-to-new, `datasets` has the same for each dataset.
    - `clients`: for each row, client and stream, `correct`, `total`, `accuracy`, `calibration_error`, and an adapter's
      readings, such as COTE's `psi`, `route` and `high_share`. `held_out` has the same for test sets of no client.
    - `client_deviation`, `worst_client`, `calibration_error`: for each row and column, the standard deviation over the
      clients (dividing by n), the lowest accuracy, and the mean expected calibration error over 15 bins. That error is
      measured before `predict`'s temperature, and is biased upwards on short streams.
    - `rounds`, `bytes_uploaded`, `training_images`, `label_counts`: the course of training, with what a trainer has
      `logged`, and each client's images. `bytes_shared` counts the uploads at test time.
    - `epsilon`, `privacy`: ε for each method that trained with noise, and what a later run needs to add to it.
    - `absent`: at a server, the sites whose scores are missing.
    - `update`: after `fed.update`, the counts that compare the earlier model with the new one.
    - `rows`: the method, the config nodes and the code behind each row.
    - `protocol`, `split`, `official_split`, `test_images`, `scored_images` (a hash of them), `openai_model`, `seed`,
      `notes`: how to read the scores.
    - `timings`, `images_encoded`, `device`, `versions`: the last attempt's seconds by stage, and where it ran.
    - `training_seconds`, `test_seconds`: what each row's work took, here or in the run that it was copied from. A stage
      that was interrupted has none.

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
