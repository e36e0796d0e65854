"""Means and deviations over seeds."""

from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean, stdev

from fed.report._collect import Collection, Run, Series
from fed.report._published import published

FORMULA = "± is the sample standard deviation over seeds, which divides by n − 1."


@dataclass(frozen=True)
class Figure:
    mean: float
    deviation: float | None  # none from one seed
    paper: float | None = None
    is_off: bool = False  # further from the paper's than a sound set-up would be


@dataclass(frozen=True)
class Line:
    series: Series
    figures: dict[str, Figure]  # by column


@dataclass(frozen=True)
class Table:
    title: str
    dataset: str
    lines: list[Line]
    notes: list[str]
    is_part: bool  # one of several datasets that were trained together

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for line in self.lines for column in line.figures))

    @property
    def flagged(self) -> bool:
        return any(figure.is_off for line in self.lines for figure in line.figures.values())


def tables_of(collection: Collection) -> list[Table]:
    """One for each dataset. Rows of another backbone, protocol or split go into a table of their own."""
    groups = defaultdict(list)
    for series in collection.series:
        results = series.runs[0].results
        about = f"backbone {results['backbone']}, {results['protocol']} protocol, {results['split']} split"
        parts = [*(results["datasets"] if len(results["datasets"]) > 1 else ()), series.dataset]
        for part in parts:
            groups[series.dataset, part, about].append(series)
    tables = [_table(*key, series) for key, series in groups.items()]
    tables[-1].notes.extend(collection.notes)
    return tables


def _table(dataset: str, part: str, about: str, rows: list[Series]) -> Table:
    lines, notes = [], []
    for series in rows:
        scores, paper = [_scores(run, part) for run in series.runs], published(series.runs[0], part)
        figures = {}
        for column in scores[0]:
            values, theirs = [one[column] for one in scores], paper.figures.get(column) if paper else None
            is_off = bool(paper and paper.within and theirs and round(abs(fmean(values) - theirs), 2) > paper.within)
            figures[column] = Figure(fmean(values), stdev(values) if len(values) > 1 else None, theirs, is_off)
            if paper and is_off:
                notes.append(
                    f"! marks a figure more than {paper.within:g} from the published one: check data and weights."
                )
        notes += [f"In brackets: the published figure ({paper.source}), not measured here."] if paper else []
        lines.append(Line(series, figures))
    if part == dataset:
        notes += [note for series in rows for run in series.runs for note in run.results["notes"]]
        notes += [
            f"Chosen on validation for {series.label}: {', '.join(f'{key} {at}' for key, at in series.chosen.items())}."
            for series in rows
            if series.chosen
        ]
    if any(len(series.runs) > 1 for series in rows):
        notes.insert(0, FORMULA)
    name = part if part == dataset else f"{part}, trained with the others"
    return Table(f"{name}, {about}", part, lines, list(dict.fromkeys(notes)), is_part=part != dataset)


def _scores(run: Run, dataset: str) -> dict[str, float]:
    results = run.results
    return (results["methods"] if dataset == results["dataset"] else results["datasets"][dataset])[run.row]
