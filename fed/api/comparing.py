"""`fedprompt benchmark` and `fedprompt report` as Python calls."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

from fed.api.arguments import Place, plain, values_of
from fed.api.run import Run
from fed.grids.benchmark import run_benchmark
from fed.grids.grid import read_grid
from fed.grids.plan import Plan
from fed.grids.workers import ThisProcess
from fed.report.collect import collect
from fed.report.formats import as_records, as_text, laid_out
from fed.report.tables import Table, tables_of
from fed.utils.errors import UserError


class Report(list[dict[str, Any]]):
    """A dict for each figure of a report, ready for `pandas.DataFrame`. It shows as the report's tables.

    The keys are dataset, backbone, protocol, split, method, column, seeds, mean, sample_sd and paper.

    Attributes:
        failures: a line for each run of a grid that failed.
    """

    def __init__(self, tables: Sequence[Table], failures: Sequence[str] = ()) -> None:
        super().__init__(as_records(tables))
        self._tables, self.failures = tables, list(failures)

    def __repr__(self) -> str:
        return "\n\n".join([as_text(self._tables), *self._failed()])

    def _repr_html_(self) -> str:
        parts = [
            f"<h4>{escape(one.title)}</h4>{laid_out(one, 'html')}<p>{'<br>'.join(map(escape, one.notes))}</p>"
            for one in self._tables
        ]
        return "".join([*parts, *(f"<p>{escape(line)}</p>" for line in self._failed())])

    def _failed(self) -> list[str]:
        return [f"Failed: {failure}" for failure in self.failures]


def compare(*runs: Run | Place | Iterable[Run | Place]) -> Report:
    """Means and deviations over seeds, from runs, folders with runs below them, or a benchmark's JSON file."""
    listed: list[Any] = []
    for given in runs:
        listed += given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not listed:
        raise UserError("compare was given nothing; give it runs, or folders of them")
    return Report(
        tables_of(collect([one.folder if isinstance(one, Run) else Path(one).expanduser() for one in listed]))
    )


def benchmark(
    grid: Place | Mapping[str, Any],
    *,
    datasets: Place | Sequence[Place] = (),
    seeds: int | Sequence[int] | None = None,
    settings: Mapping[str, Any] | None = None,
    preset: Place = "",
    no_choice: bool = False,
    output_dir: Place = "output/benchmarks",
) -> Report:
    """Run what is left of a grid, one run at a time in this process. A run that fails does not stop the others.

    Args:
        grid: a benchmark's name, a YAML file, or a dict of such a file's fields, where classes may stand for names.
        datasets, seeds, preset: in place of the grid's.
        settings: config values for every run.
        no_choice: keep the preset's values where the grid would choose on validation.
        output_dir: grids with the same one share their runs.
    """
    listed = plain(datasets if isinstance(datasets, list | tuple) else [datasets] if datasets else [])
    amended = read_grid(plain(grid), values_of(settings)).amended(listed, plain(seeds), plain(preset), no_choice)
    outcome = run_benchmark(Plan(amended, Path(output_dir).expanduser().resolve()), ThisProcess())
    if not outcome.tables:
        raise UserError(f"no run of the grid finished. {outcome.failures[0]}")
    return Report(outcome.tables, outcome.failures)
