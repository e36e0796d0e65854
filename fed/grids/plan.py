"""Works out which runs a grid needs.

An entry with candidates first tries each on the validation split. Its test runs, and the runs of entries that inherit
from it, are known only once the best candidate has been chosen.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from fed.grids.grid import Entry, Grid
from fed.grids.jobs import Job, make_job
from fed.grids.staleness import Staleness
from fed.settings.keys import all_options
from fed.settings.values import Values, spelt
from fed.utils.errors import UserError

_VALIDATION = {"TEST.SPLIT": "val"}


@dataclass(frozen=True)
class Cell:
    """One entry on one dataset, with the jobs that are known for it so far."""

    entry: Entry
    dataset: str
    trials: tuple[Job, ...] = ()  # one for each candidate, on the validation split of the first seed
    chosen: Values | None = None  # the best candidate; None while this entry or one it inherits from is undecided
    runs: tuple[Job, ...] = ()  # one for each seed


class Plan:
    """The jobs of a grid, with their folders under `root`.

    The constructor checks the settings of every entry and candidate on every dataset, so that a mistake is reported
    before any training starts.
    """

    def __init__(self, grid: Grid, root: Path) -> None:
        if not grid.datasets:
            raise UserError(f"{grid.name} has no datasets; list some under `datasets:`, or pass --datasets")
        self.grid, self.root, self.staleness = grid, root, Staleness()
        for entry in grid.entries:
            _check_overrides(entry, grid.overrides)
        by_name: dict[str, str] = {}
        for dataset in grid.datasets:
            beneath = {"": grid.values}
            for entry in grid.entries:
                for candidate in reversed(entry.candidates or ({},)):
                    beneath[entry.label] = beneath[entry.after] | entry.values | candidate
                    job = self._checked(entry, dataset, beneath[entry.label], own=entry.values | candidate)
            if (other := by_name.setdefault(job.dataset, dataset)) != dataset:
                raise UserError(f"the datasets {other} and {dataset} have the same name; rename the folder of one")

    def cells(self, diverged: Collection[Path] = ()) -> Iterator[Cell]:
        """Every cell, with the jobs known so far. A choice waits for all trials except those in `diverged`."""
        for dataset in self.grid.datasets:
            settled = {"": self.grid.values}
            for entry in self.grid.entries:
                if entry.after not in settled:
                    yield Cell(entry, dataset)
                    continue
                values = settled[entry.after] | entry.values
                trials = tuple(self._trial(entry, dataset, values, candidate) for candidate in entry.candidates)
                if (chosen := _winner(entry, trials, diverged)) is None:
                    yield Cell(entry, dataset, trials)
                    continue
                settled[entry.label] = values | chosen
                runs = tuple(self._job(entry, dataset, seed, values | chosen) for seed in self.grid.seeds)
                yield Cell(entry, dataset, trials, chosen, runs)

    def waiting(self, failed: Collection[Path], diverged: Collection[Path]) -> list[Job]:
        """The jobs that are known so far, and have neither finished nor failed. A stale finished one is refused."""
        jobs = {job.folder: job for cell in self.cells(diverged) for job in (*cell.trials, *cell.runs)}
        self.staleness.refuse_stale(jobs.values())
        return [job for folder, job in jobs.items() if not job.is_done and folder not in failed]

    def _checked(self, entry: Entry, dataset: str, values: Values, own: Values) -> Job:
        try:
            job = self._job(entry, dataset, self.grid.seeds[0], values)
        except UserError as error:
            raise UserError(f"{entry.label} on {dataset}: {error}") from error
        if unread := sorted(own.keys() & job.unread):
            raise UserError(f"{entry.label} does not read {unread[0]}; give that key to a method that does, or drop it")
        return job

    def _trial(self, entry: Entry, dataset: str, values: Values, candidate: Values) -> Job:
        job = self._job(entry, dataset, self.grid.seeds[0], values | candidate, _VALIDATION)
        return replace(job, title=f"{job.title}, on validation with {spelt(candidate)}")

    def _job(self, entry: Entry, dataset: str, seed: int, values: Values, last: Values | None = None) -> Job:
        values = values | self.grid.overrides | (last or {})
        return make_job(entry, dataset, seed, values, self.grid.preset, self.root)


def _check_overrides(entry: Entry, overrides: Values) -> None:
    """Refuse a key on the command line that would give all of a method's candidates the same value."""
    varied = {key: "drop it, or pass --no-choice" for candidate in entry.candidates for key in candidate}
    varied |= {entry.sweep[0]: "drop it"} if entry.sweep else {}
    options = all_options()
    for key, cure in varied.items():
        if fixed := overrides.keys() & {key, options[key].yielding_key(key) if key in options else key}:
            raise UserError(f"the command line fixes {fixed.pop()}, but {entry.label} varies {key}; {cure}")


def _winner(entry: Entry, trials: tuple[Job, ...], diverged: Collection[Path]) -> Values | None:
    """The best candidate, or the first of several that tie. None while a trial is unfinished, or if all diverged."""
    if not trials:
        return {}
    scored = [at for at, job in enumerate(trials) if job.is_done]
    if not scored or not all(job.is_done or job.folder in diverged for job in trials):
        return None
    return entry.candidates[max(scored, key=lambda at: trials[at].score())]
