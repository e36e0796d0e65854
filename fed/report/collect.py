"""Finds finished runs, and gathers each row's seeds."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fed.runs.folder import RECORD, RESULTS
from fed.runs.initial_weights import WEIGHTS
from fed.settings.keys import default_values
from fed.settings.stages import differences, of_row
from fed.settings.values import Values
from fed.utils.errors import UserError
from fed.utils.files import read_json

_BY_SEED = ("SEED", "images", "test images", WEIGHTS)


@dataclass(frozen=True)
class Run:
    """One row of one run."""

    folder: Path
    row: str
    record: dict[str, Any]
    results: dict[str, Any]

    @property
    def method(self) -> str:
        """The trained model that the row starts from."""
        return self.results["rows"][self.row]["method"]

    @property
    def settings(self) -> Values:
        """Those that this row depends on."""
        row = self.results["rows"][self.row]
        return of_row(self.record["settings"], row["trainer"], row["personalised"], row["adapter"])


@dataclass
class Series:
    """A row over its seeds."""

    label: str
    dataset: str
    sweep: Sequence[Any] | None = None  # a key and its value
    chosen: Values | None = None  # on the validation split
    trials: Sequence[dict[str, Any]] = ()  # of that choice
    within: float | None = None  # in a check: how near the published figure it must be
    runs: list[Run] = field(default_factory=list)

    def add(self, run: Run) -> None:
        """A seed that is there already counts once."""
        if twin := next((one for one in self.runs if one.results["seed"] == run.results["seed"]), None):
            self._require_alike(twin, run, ignored=())
            return
        if self.runs:
            self._require_alike(self.runs[0], run, ignored=_BY_SEED)
        self.runs.append(run)

    def _require_alike(self, other: Run, run: Run, ignored: tuple[str, ...]) -> None:
        def facts(one: Run) -> Values:
            kept = {key: value for key, value in one.settings.items() if key not in ignored}
            return kept | {"the number of test images": one.results["test_images"]}

        if changes := differences(facts(other), facts(run), default_values()):
            raise UserError(
                f"{self.label} on {self.dataset} cannot be averaged over {other.folder} (there) and {run.folder} "
                f"(here), since {changes}; report them apart, or give a benchmark's JSON file in place of its folder"
            )


@dataclass(frozen=True)
class Collection:
    title: str
    series: list[Series]
    notes: list[str]


def collect(paths: Sequence[Path]) -> Collection:
    """Each path is a benchmark's index, a run folder, or a folder with run folders anywhere below it."""
    found: dict[tuple[str, str], Series] = {}
    titles, notes = [], []

    def add(label: str, run: Run, **about: Any) -> None:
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
    return Collection("; ".join(titles) or "Results", list(found.values()), notes)


def _index(path: Path) -> dict[str, Any]:
    if path.suffix != ".json" or "cells" not in (index := read_json(path)):
        raise UserError(
            f"{path} is no benchmark's index; give the JSON file that `fedprompt benchmark` names at its end"
        )
    return index


def _runs(folder: Path) -> list[Run]:
    record, results = read_json(folder / RECORD), read_json(folder / RESULTS)
    return [Run(folder, row, record, results) for row in results["methods"]]
