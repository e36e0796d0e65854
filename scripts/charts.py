"""Draws the README's charts from the measurements in docs/measured: python scripts/charts.py"""

import csv
import json
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.container import BarContainer
from matplotlib.figure import Figure

from fed.report.page import drawing
from fed.report.pictures import grouped_bars

DOCS = Path(__file__).resolve().parent.parent / "docs"
METHODS = {
    "ZeroshotCLIP": "Zero-shot CLIP",
    "PromptFL": "PromptFL",
    "PromptFL+FT": "PromptFL, fine-tuned",
    "Routing": "COTE's routing",
    "Blend": "Blend",
    "LinearProbe": "Linear probe",
    "Tally": "Tally",
    "Tally with Blend": "Tally with Blend",
}
STREAMS = {"ori": "Own images", "corr": "Corrupted", "ooc": "Other clients'", "avg": "Average"}
STAGES = {
    "text": "Text pass",
    "round": "PromptFL",
    "step": "FedCSAP",
    "adapt": "TPT",
    "readapt": "TPT, cached",
}


def measured_accuracy() -> dict[tuple[str, str], float]:
    """By method and stream, from the CSV file that `fedprompt report` wrote."""
    with (DOCS / "measured/cote_cpu.csv").open(encoding="utf-8-sig", newline="") as file:
        return {(row["method"], row["column"]): float(row["mean"]) for row in csv.DictReader(file)}


def measured_speed() -> dict[str, dict[str, float]]:
    """By stage, as `fedprompt bench --json` wrote it."""
    return json.loads((DOCS / "measured/bench.json").read_text("utf-8"))


def as_ratio(number: float) -> str:
    return f"{number:.{1 if number < 10 else 0}f}×"


def accuracy_chart() -> Figure:
    scores = measured_accuracy()
    heights = [[scores[method, stream] for stream in STREAMS] for method in METHODS]
    figure = grouped_bars(list(STREAMS.values()), list(METHODS.values()), heights)
    axes = figure.axes[0]
    axes.set(ylabel="Accuracy (%)", ylim=(0, 100), title="CIFAR-100 sample, 20 clients, OpenAI's ViT-B/32")
    for bars in _bars_of(axes):
        axes.bar_label(bars, fmt="%.0f", fontsize=8)
    return figure


def speed_chart() -> Figure:
    measured = measured_speed()
    stages = [measured[stage] for stage in STAGES]
    heights = [[stage[way] for stage in stages] for way in ("seconds_plain", "seconds_ours")]
    figure = grouped_bars(list(STAGES.values()), ["The papers' way", "fedprompt"], heights)
    axes = figure.axes[0]
    axes.set(ylabel="Seconds", title="One round, step or image on two CPU cores, at ViT-B/16's size")
    axes.bar_label(_bars_of(axes)[-1], [f"{as_ratio(stage['speedup'])}\nfaster" for stage in stages], padding=2)
    return figure


def _bars_of(axes: Axes) -> list[BarContainer]:
    return [container for container in axes.containers if isinstance(container, BarContainer)]


if __name__ == "__main__":
    with drawing(), matplotlib.rc_context({"svg.hashsalt": "fedprompt", "font.size": 12}):
        for name, chart in (("accuracy", accuracy_chart), ("speed", speed_chart)):
            chart().savefig(DOCS / f"pictures/{name}.svg", metadata={"Date": None})
