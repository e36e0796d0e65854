"""Finds finished runs, and gathers each row's seeds."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from fed.runs.layout import CONFIG, RECORD, RESULTS
from fed.settings.stages import VARY_BY_SEED, differences, of_row
from fed.settings.values import Values
from fed.settings.yaml_files import read_yaml
from fed.utils.errors import UserError
from fed.utils.files import read_json


@dataclass(frozen=True)
class RunRow:
    """One row of one run."""

    folder: Path
    row: str
    record: dict[str, Any]
    results: dict[str, Any]

    @cached_property
    def values(self) -> Values:
        """Every config value of the run."""
        return read_yaml(self.folder / CONFIG)

    @property
    def method(self) -> str:
        """The trained model that the row starts from."""
        return self.results["rows"][self.row]["method"]

    @property
    def settings(self) -> Values:
        """The run's settings that this row depends on."""
        row = self.results["rows"][self.row]
        return of_row(self.record["settings"], row["trainer"], row["personalised"], row["adapter"])


@dataclass
class Series:
    """One row of a table, with a run for each seed."""

    label: str
    dataset: str
    sweep: Sequence[Any] | None = None  # a key and its value
    chosen: Values | None = None  # on the validation split
    trials: Sequence[dict[str, Any]] = ()  # the candidates of that choice, with their scores
    within: float | None = None  # in a check: how near the published figure it must be
    runs: list[RunRow] = field(default_factory=list)

    def add(self, run: RunRow) -> None:
        """Refuses a run with other settings. A seed that is there already counts once."""
        if twin := next((one for one in self.runs if one.results["seed"] == run.results["seed"]), None):
            self._require_alike(twin, run, ignored=())
            return
        if self.runs:
            self._require_alike(self.runs[0], run, ignored=VARY_BY_SEED)
        self.runs.append(run)

    def _require_alike(self, other: RunRow, run: RunRow, ignored: tuple[str, ...]) -> None:
        def facts(one: RunRow) -> Values:
            kept = {key: value for key, value in one.settings.items() if key not in ignored}
            return kept | {"the number of test images": one.results["test_images"]}

        there, here = facts(other), facts(run)
        if there == here:
            return
        # A run stores no key that was at its default, but its config has that value.
        unset = {key: (run if key in there else other).values.get(key) for key in there.keys() ^ here.keys()}
        if changes := differences(there, here, unset):
            raise UserError(
                f"{self.label} on {self.dataset} cannot be averaged over {other.folder} (there) and {run.folder} "
                f"(here), since {changes}; report them apart, or give a benchmark's JSON file in place of its folder"
            )


@dataclass(frozen=True)
class Collected:
    """All that one report is made of."""

    title: str
    series: list[Series]
    notes: list[str]


def collect(paths: Sequence[Path]) -> Collected:
    """Each path is a benchmark's index, a run folder, or a folder with run folders anywhere below it."""
    found: dict[tuple[str, str], Series] = {}
    titles, notes = [], []

    def add(label: str, run: RunRow, **about: Any) -> None:
        dataset = run.results["dataset"]
        found.setdefault((dataset, label), Series(label, dataset, **about)).add(run)

    for path in paths:
        if path.is_file() and path.name != RESULTS:
            index = _index(path)
            titles.append(index["title"])
            for cell in index["cells"]:
                notes += [] if cell["runs"] else [f"{cell['label']} on {cell['dataset']} has no finished run."]
                about = {field: cell[field] for field in ("sweep", "chosen", "trials")}
                for folder in cell["runs"]:
                    add(cell["label"], _runs(path.parent / folder)[-1], within=index["within"], **about)
            continue
        if not path.exists():
            raise UserError(f"there is no {path}; give a run folder, a folder of them, or a benchmark's JSON file")
        for folder in sorted(file.parent for file in (path.parent if path.is_file() else path).rglob(RECORD)):
            if not (folder / RESULTS).is_file():
                notes.append(f"The run in {folder} has not finished, and is left out.")
                continue
            for run in _runs(folder):
                add(run.row, run)
    if not found:
        raise UserError(f"there is no finished run in {', '.join(map(str, paths))}; finish one first")
    return Collected("; ".join(titles) or "Results", list(found.values()), notes)


def _index(path: Path) -> dict[str, Any]:
    if path.suffix != ".json" or "cells" not in (index := read_json(path)):
        raise UserError(
            f"{path} is no benchmark's index; give the JSON file that `fedprompt benchmark` names at its end"
        )
    return index


def _runs(folder: Path) -> list[RunRow]:
    record, results = read_json(folder / RECORD), read_json(folder / RESULTS)
    return [RunRow(folder, row, record, results) for row in results["methods"]]
