"""The pictures of a table. Each function draws nothing if the runs lack its data."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from fed.evaluation.table import heading
from fed.report.collect import RunRow
from fed.report.sheets import Sheet
from fed.report.tables import Line, Table

Picture = tuple[str, Figure]  # with its caption

_WIDTH = 10
_MOST_NAMED = 110  # classes or clients along an axis
_LONGEST_NAME = 30
_LETTERS_ACROSS = 65  # that fit side by side under a chart
_SLANTED: dict[str, Any] = {"rotation": 35, "ha": "right", "rotation_mode": "anchor"}


def pictures(sheet: Sheet) -> Iterator[tuple[str, Picture]]:
    """Yield a name and a chart for each kind of data that the sheet's runs have. A summary has only the first.

    The kinds are accuracy, sweeps, the clients' label counts, the routes that an adapter chose, and training curves.
    """
    if sheet.table and sheet.table.is_part:
        return
    kinds = {"accuracy": _accuracy(sheet)}
    if table := sheet.table:
        kinds |= {"sweeps": _sweeps(table), "labels": _histograms(table)}
        kinds |= {"routes": _routes(table), "rounds": _rounds(table)}
    for kind, drawn in kinds.items():
        for number, picture in enumerate(drawn, 1):
            yield f"{kind}-{number}" if number > 1 else kind, picture


def grouped_bars(groups: list[str], labels: list[str], heights: ArrayLike, errors: ArrayLike = np.nan) -> Figure:
    """A bar for each label in each group. `heights` and `errors` are [labels, groups], with NaN where there is none."""
    figure, (axes,) = _figure(3.6)
    width, bars = 0.84 / len(labels), []
    for number, (of_label, whiskers) in enumerate(zip(*np.broadcast_arrays(heights, errors), strict=True)):
        (known,) = np.nonzero(~np.isnan(of_label))
        places, style = known + (number + 0.5) * width - 0.42, {"linewidth": 0.8}
        bars.append(
            axes.bar(places, of_label[known], width, yerr=whiskers[known], color=_colour(number), error_kw=style)
        )
    names = list(map(_short, groups))
    is_crowded = len(names) * max(map(len, names)) > _LETTERS_ACROSS
    axes.set_xticks(range(len(names)), names, **(_SLANTED if is_crowded else {}))
    _legend(figure, bars, labels)
    return figure


def _accuracy(sheet: Sheet) -> Iterator[Picture]:
    columns = [column for column in sheet.columns if column.is_accuracy]
    rows = [row for row in sheet.rows if not (sheet.table and row.lines[sheet.table.dataset].series.sweep)]
    if not (rows := [row for row in rows if row.figures.keys() & columns]):
        return
    found = [[row.figures.get(column) for column in columns] for row in rows]
    figure = grouped_bars(
        [column.heading for column in columns],
        [row.label for row in rows],
        [[one.mean if one else np.nan for one in of_row] for of_row in found],
        [[(one and one.deviation) or np.nan for one in of_row] for of_row in found],
    )
    figure.axes[0].set(ylabel="Accuracy (%)", ylim=(0, 100))
    whiskers = " Whiskers are one standard deviation over seeds." * any(max(row.seeds) > 1 for row in rows)
    yield f"Accuracy by {'stream' if sheet.table else 'dataset'} and method.{whiskers}", figure


def _sweeps(table: Table) -> Iterator[Picture]:
    curves: dict[tuple[str, str], list[tuple[str, Line]]] = defaultdict(list)
    for line in table.lines:
        if line.series.sweep:
            key, value = line.series.sweep
            curves[key, line.series.label.removesuffix(f" {value}")].append((str(value), line))
    if not curves:
        return
    figure, panels = _figure(3.2, len(curves))
    column = table.columns[-1]
    for axes, ((key, label), points) in zip(panels, curves.items(), strict=True):
        found = [line.figures[column] for _, line in points]
        errors = [one.deviation or np.nan for one in found]
        axes.errorbar(range(len(points)), [one.mean for one in found], errors, marker="o", capsize=3)
        axes.set_xticks(range(len(points)), ["auto" if value == "-1" else value for value, _ in points])
        axes.set(title=_short(label), xlabel=key, ylabel=f"{heading(column)} (%)")
    yield "Accuracy as one setting is swept.", figure


def _histograms(table: Table) -> Iterator[Picture]:
    run = max((line.series.runs[0] for line in table.lines), key=lambda one: one.results["num_clients"])
    lists, counts = run.record["class_lists"], run.results["label_counts"]
    if not any(counts.values()):  # a server has none, since the sites keep them
        return
    own_lists = {client: run.record["clients"][client]["class_list"] for client in counts}
    starts, names = {}, list[str]()
    for number in dict.fromkeys(own_lists.values()):
        starts[number] = len(names)
        names += lists[number]["names"]
    grid = np.full((len(counts), len(names)), np.nan)
    for row, (client, by_label) in zip(grid, counts.items(), strict=True):
        row[[starts[own_lists[client]] + int(label) for label in by_label]] = list(by_label.values())
    for_names = 0.07 * max(len(_short(name)) for name in names)  # inches, since they stand upright
    figure, (axes,) = _figure(min(7, 1.6 + 0.14 * len(counts)) + for_names)
    shown = axes.imshow(grid, aspect="auto", interpolation="none", cmap="viridis_r", vmin=0)
    figure.colorbar(shown, label="Training images", ticks=MaxNLocator(integer=True))
    _name_ticks(axes.xaxis, names, rotation=90, fontsize=6 if len(names) > 40 else 9)
    _name_ticks(axes.yaxis, list(counts), fontsize=7)
    axes.set(ylabel="Client")
    yield f"Each client's training images by class, for seed {run.results['seed']}. White is none.", figure


def _routes(table: Table) -> Iterator[Picture]:
    for line in table.lines:
        run = line.series.runs[0]
        clients = run.results["clients"][run.row]
        streams = [column for column in table.columns if any("psi" in one.get(column, ()) for one in clients.values())]
        if not streams or line.series.sweep:
            continue
        figure, panels = _figure(2.8, len(streams), sharey=True)
        for axes, stream in zip(panels, streams, strict=True):
            marks = []
            for number, (route, marker) in enumerate((("local", "o"), ("global", "^"))):
                scores = {at: one.get(stream, {}) for at, one in enumerate(clients.values())}
                taken = {at: score["psi"] for at, score in scores.items() if score.get("route") == route}
                marks.append(axes.scatter(list(taken), list(taken.values()), 18, [_colour(number)], marker=marker))
            axes.axhline(0, color="grey", linewidth=0.8)
            axes.set(title=_short(heading(stream)), xlabel="Client", xlim=(-0.7, len(clients) - 0.3))
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        panels[0].set(ylabel="ψ")
        _legend(figure, marks, ["local route", "global route"])
        yield f"{line.series.label}: ψ and the route of each client, for seed {run.results['seed']}.", figure


def _rounds(table: Table) -> Iterator[Picture]:
    histories: dict[str, list[dict[str, Any]]] = {}  # rows that start from one training show it once
    for line in table.lines:
        history = _mean_history(line.series.runs)
        has_curve = any(record.keys() - {"round"} for record in history)  # an exchange of sums has no loss
        if has_curve and history not in histories.values():
            method = line.series.runs[0].method
            histories[line.series.label if method in histories else method] = history
    titles = {"loss": "Training loss", "val_accuracy": "Validation accuracy (%)"}
    present = [key for key in titles if any(key in record for history in histories.values() for record in history)]
    if not present:
        return
    figure, panels = _figure(3.2, len(present))
    curves = {}
    for axes, key in zip(panels, present, strict=True):
        for number, (name, history) in enumerate(histories.items()):
            points = {record["round"]: record[key] for record in history if key in record}
            (curves[name],) = axes.plot(list(points), list(points.values()), marker=".", color=_colour(number))
        axes.set(xlabel="Round", ylabel=titles[key])
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    _legend(figure, list(curves.values()), list(curves))
    hint = "" if "val_accuracy" in present else " Runs trained with FED.VALIDATE_EVERY show validation accuracy too."
    yield f"The course of training, as a mean over seeds.{hint}", figure


def _mean_history(runs: list[RunRow]) -> list[dict[str, Any]]:
    figures = "round", "loss", "val_accuracy"
    return [
        {key: np.mean([one[key] for one in records]) for key in figures if all(key in one for one in records)}
        for records in zip(*(run.results["rounds"].get(run.method, ()) for run in runs), strict=True)
    ]


def _figure(height: float, panels: int = 1, **options: Any) -> tuple[Figure, list[Any]]:
    figure = Figure((_WIDTH, height), layout="constrained")
    return figure, list(figure.subplots(1, panels, squeeze=False, **options)[0])


def _legend(figure: Figure, handles: list[Any], labels: list[str]) -> None:
    figure.legend(handles, map(_short, labels), loc="outside right upper", frameon=False)


def _name_ticks(axis: Any, names: list[str], **style: Any) -> None:
    if len(names) <= _MOST_NAMED:
        axis.set_ticks(range(len(names)), list(map(_short, names)), **style)


def _short(name: str) -> str:
    name = "".join(character if character.isprintable() else " " for character in name)  # or the SVG is not XML
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 1]}…"


def _colour(number: int) -> Any:
    """Ten strong colours, then their pale partners."""
    return colormaps["tab20"]((2 * number + number // 10) % 20)
