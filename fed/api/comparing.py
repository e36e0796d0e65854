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
from fed.report.formats import as_records, as_text, html_table, notes_of
from fed.report.layout import Layout
from fed.report.render import render
from fed.report.scores import long_records
from fed.report.sheets import sheets_of
from fed.report.styles import STYLES
from fed.report.tables import Table, tables_of
from fed.settings.values import names
from fed.utils.errors import UserError
from fed.utils.output import Output


class Report(list[dict[str, Any]]):
    """A dict for each figure of a report, ready for `pandas.DataFrame`. It shows as the report's tables.

    The keys are dataset, backbone, protocol, split, method, column, seeds, mean, sample_sd and paper.

    Attributes:
        failures: a line for each run of a grid that failed.
    """

    def __init__(self, tables: Sequence[Table], failures: Sequence[str] = (), layout: Layout | None = None) -> None:
        self._tables, self._sheets, self.failures = tables, sheets_of(tables, layout), list(failures)
        super().__init__(as_records(self._sheets))

    @property
    def scores(self) -> list[dict[str, Any]]:
        """A dict for each method, seed, client and stream, as in `fedprompt report --long`."""
        return long_records(self._tables)

    def arranged(
        self,
        *,
        summary: bool = False,
        columns: str | Sequence[str] = (),
        add: str | Sequence[str] = (),
        against: str = "",
        pair_by: str = "seeds",
    ) -> "Report":
        """The same runs in other tables. The arguments are the flags of `fedprompt report`."""
        columns, add = (names(given) if isinstance(given, str) else list(map(str, given)) for given in (columns, add))
        return Report(self._tables, self.failures, Layout(summary, columns, add, against, pair_by))

    def save(self, file: Place, *, label: str = "", overwrite: bool = False) -> None:
        """Write the tables in the format that the suffix names: .txt, .md, .csv, .tex or .html."""
        output = Output.chosen(str(file), None, STYLES, overwrite)
        output.write(render("Results", self._sheets, output.style, label))

    def save_figures(self, folder: Place, formats: str | Sequence[str] = (), *, overwrite: bool = False) -> list[Path]:
        """Write the charts as pdf, svg and png files, or in the `formats` named. Returns the files."""
        from fed.report.figure_files import write_figures  # matplotlib is slow to import

        listed = names(formats) if isinstance(formats, str) else formats
        return list(write_figures(self._sheets, Path(folder).expanduser(), listed, overwrite))

    def __repr__(self) -> str:
        return "\n\n".join([as_text(self._sheets), *self._failed()])

    def _repr_html_(self) -> str:
        parts = [
            f"<h4>{escape(one.title)}</h4>{html_table(one)}<p>{'<br>'.join(map(escape, notes_of(one)))}</p>"
            for one in self._sheets
        ]
        return "".join([*parts, *(f"<p>{escape(line)}</p>" for line in self._failed())])

    def _failed(self) -> list[str]:
        return [f"Failed: {failure}" for failure in self.failures]


def compare(*runs: Run | Place | Iterable[Run | Place]) -> Report:
    """Means and deviations over seeds, from runs, folders with runs below them, or a benchmark's JSON file.

    Runs that differ in a setting or in code get rows of their own.
    """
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
