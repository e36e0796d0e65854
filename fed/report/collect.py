"""Finds finished runs, and gathers each row's seeds."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

from fed.report.folds import with_folds_joined
from fed.runs.layout import CONFIG, DEFAULTS, RECORD, RESULTS
from fed.settings.stages import HASHES, VARY_BY_SEED, differences, of_row, without_code
from fed.settings.values import Values, as_stored, method_node, spelt
from fed.settings.yaml_files import read_yaml
from fed.utils.errors import UserError
from fed.utils.files import read_json

_IN_A_TITLE = {"PROTOCOL", "TEST.SPLIT"}  # runs that differ in these go into different tables


@dataclass(frozen=True)
class RunRow:
    """One row of one run."""

    folder: Path
    row: str
    record: dict[str, Any]
    results: dict[str, Any]
    varied: Collection[str] = ()  # keys that each seed may have chosen for itself, which tell no rows apart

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
        return self._of_row(without_code(self.record["settings"]))

    @property
    def keys(self) -> Values:
        """The config keys of this row that were set, apart from the seed."""
        return {key: value for key, value in self.settings.items() if key not in (*HASHES, *VARY_BY_SEED)}

    def keys_unlike(self, other: "RunRow") -> list[str]:
        """Those that differ between the two rows. A run stores no key at its default, but its config has it."""
        return [key for key in self.keys | other.keys if self.value_of(key) != other.value_of(key)]

    def value_of(self, key: str) -> Any:
        return self.keys[key] if key in self.keys else as_stored({key: self.values.get(key)})[key]

    def revisions_since(self, other: "RunRow") -> str:
        """How the code or the defaults behind the other's row differ from this one's; empty if they do not."""
        there, here = other.defaults, self.defaults
        there, here = ({key: one[key] for key in there.keys() & here.keys()} for one in (there, here))
        codes = {one.results["rows"][one.row].get("code", "") for one in (self, other)}
        return differences(there, here, {}) or ("other code" if len(codes) > 1 else "")

    @cached_property
    def defaults(self) -> Values:
        """The keys of this row that were at their defaults. The first release kept those only in its config."""
        if DEFAULTS in self.record:
            return self._of_row(self.record[DEFAULTS])
        unset = self.values.keys() - self.record["settings"].keys()
        return self._of_row(as_stored({key: self.values[key] for key in unset if method_node(key)}))

    def _of_row(self, settings: Values) -> Values:
        row = self.results["rows"][self.row]
        settings = {key: value for key, value in settings.items() if key not in self.varied}
        return of_row(settings, row["trainer"], row["personalised"], row["adapter"])


@dataclass
class Series:
    """One row of a table, with a run for each seed."""

    label: str
    dataset: str
    sweep: Sequence[Any] | None = None  # a key and its value
    choices: list[dict[str, Any]] = field(default_factory=list)  # the index's cells that chose on validation
    within: float | None = None  # in a check: how near the published figure it must be
    runs: list[RunRow] = field(default_factory=list)

    def add(self, run: RunRow) -> None:
        """Refuses a run with other images or weights. A seed that is there already counts once."""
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


def collect(paths: Sequence[Path], nested: bool = True) -> Collected:
    """Each path is a benchmark's index, a run folder, or if `nested` a folder with run folders anywhere below it."""
    found: dict[tuple[str, str], list[Series]] = {}  # by dataset and label: one for each setting and version
    titles, notes = [], []

    def add(label: str, run: RunRow, **about: Any) -> Series:
        dataset = run.results["dataset"]
        versions = found.setdefault((dataset, label), [])
        alike = [one for one in versions if not (run.keys_unlike(one.runs[0]) or run.revisions_since(one.runs[0]))]
        if not alike:
            versions += (alike := [Series(label, dataset, **about)])
        alike[0].add(run)
        return alike[0]

    for path in paths:
        if path.is_file() and path.name != RESULTS:
            index = _index(path)
            titles.append(index["title"])
            for cell in index["cells"]:
                notes += (
                    []
                    if cell["runs"]
                    else [f"{cell['label']} on {cell['dataset']}{of_seed(cell)} has no finished run."]
                )
                for folder in cell["runs"]:
                    run = replace(_runs(path.parent / folder)[-1], varied=cell.get("varied", ()))
                    series = add(cell["label"], run, within=index["within"], sweep=cell["sweep"])
                    series.choices += [cell] if cell["chosen"] and cell not in series.choices else []
            continue
        if not path.exists():
            raise UserError(f"there is no {path}; give a run folder, a folder of them, or a benchmark's JSON file")
        records = (path.parent if path.is_file() else path).glob(f"**/{RECORD}" if nested else RECORD)
        for folder in sorted(file.parent for file in records):
            if not (folder / RESULTS).is_file():
                notes.append(f"The run in {folder} has not finished, and is left out.")
                continue
            for run in _runs(folder):
                add(run.row, run)
    if not found:
        raise UserError(f"there is no finished run in {', '.join(map(str, paths))}; finish one first")
    found = {key: with_folds_joined(versions) for key, versions in found.items()}
    notes += [note for versions in found.values() for note in _told_apart(versions)]
    return Collected("; ".join(titles) or "Results", list(chain(*found.values())), notes)


def of_seed(cell: dict[str, Any]) -> str:
    """For a note on a cell of an index: its fold, and its seed if it has only one."""
    return cell.get("fold", "") + (f" with seed {cell['seeds'][0]}" if len(cell.get("seeds", ())) == 1 else "")


def _told_apart(variants: list[Series]) -> list[str]:
    """Label the variants of one row by the keys in which they differ, and by version. Returns notes on the versions."""
    runs = [series.runs[0] for series in variants]
    keys = sorted({key for run in runs for key in run.keys_unlike(runs[0])} - _IN_A_TITLE)
    by_label = defaultdict(list)
    for series, run in zip(variants, runs, strict=True):
        series.label += f" ({spelt({key: run.value_of(key) for key in keys})})" if keys else ""
        by_label[series.label, run.results["protocol"], run.results["split"]].append(series)
    return [note for versions in by_label.values() if versions[1:] for note in _numbered(versions)]


def _numbered(versions: list[Series]) -> list[str]:
    """Number the versions of one method, oldest first, and return a note on each."""
    versions.sort(key=lambda series: min((run.folder / RESULTS).stat().st_mtime for run in series.runs))
    notes, first = [], versions[0].runs[0]
    for number, series in enumerate(versions, 1):
        series.label += f" (version {number})"
        changes = series.runs[0].revisions_since(first)
        notes.append(f"{series.label} is in {series.runs[0].folder}{changes and f'. Against version 1: {changes}'}.")
    return notes


def _index(path: Path) -> dict[str, Any]:
    if path.suffix != ".json" or "cells" not in (index := read_json(path)):
        raise UserError(
            f"{path} is no benchmark's index; give the JSON file that `fedprompt benchmark` names at its end"
        )
    return index


def _runs(folder: Path) -> list[RunRow]:
    record, results = read_json(folder / RECORD), read_json(folder / RESULTS)
    return [RunRow(folder, row, record, results) for row in results["methods"]]
