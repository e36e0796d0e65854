"""Runs the timings that `fedprompt bench` asks for, and lays out their figures."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from tabulate import tabulate

from fed.settings.registry import TRAINER_REGISTRY
from fed.speed import stages
from fed.speed.measure import Figures
from fed.speed.precisions import precision
from fed.speed.scaling import scaling
from fed.speed.workloads import Setting
from fed.utils.errors import refuse_first

_TABLE = "text", "round", "step", "adapt", "readapt"
_COLUMNS = {
    "seconds_ours": "Ours, s",
    "seconds_plain": "Plain, s",
    "speedup": "Ratio",
    "speedup_by_algorithm": "Algorithm",
    "speedup_by_kernels": "Kernels",
    "peak_gb_ours": "Ours, GB",
    "peak_gb_plain": "Plain, GB",
    "share_of_best": "Of best rate",
}


@dataclass(frozen=True)
class Speed:
    """The figures of one `stage`, or of the whole table if that is None."""

    stage: str | None
    by_stage: dict[str, Figures]
    machine: Figures

    def as_json(self) -> str:
        return json.dumps(self.by_stage[self.stage] if self.stage else self.by_stage, indent=1)

    def as_text(self) -> str:
        if self.stage:
            rows = [(name, _short(figure)) for name, figure in self.by_stage[self.stage].items()]
            return tabulate(rows, disable_numparse=True)
        return f"{_table(self.by_stage)}\n\n{', '.join(f'{name} {value}' for name, value in self.machine.items())}"


def measure_speed(stage: str | None, trainer: str, backbone: str, precision_name: str | None, images: str) -> Speed:
    """The arguments are the flags of `fedprompt bench`."""
    is_precision = stage == "precision"
    refuse_first(
        {
            f"`bench {stage}` takes no --trainer; drop it": trainer and stage not in (None, "step"),
            "only `bench precision` takes --images; drop it": images and not is_precision,
            "`bench precision` compares bf16 or fp16 with fp32; give one of those two as --precision": (
                is_precision and precision_name == "fp32"
            ),
        }
    )
    TRAINER_REGISTRY.require(trainer := trainer or "FedCSAP")
    setting = Setting(backbone, precision_name or ("bf16" if is_precision else "fp32"))
    clip = setting.load()
    with TemporaryDirectory() as folder:
        scratch = Path(folder)
        measures: dict[str, Callable[[], Figures]] = {
            "text": partial(stages.text, clip),
            "round": partial(stages.promptfl_round, clip, scratch),
            "step": partial(stages.step, clip, trainer),
            "adapt": partial(stages.adapt, clip, scratch, cached=False),
            "readapt": partial(stages.adapt, clip, scratch, cached=True),
            "precision": partial(precision, clip, scratch, images),
            "scaling": partial(scaling, setting),
        }
        by_stage = {name: measures[name]() | setting.about(clip) for name in ([stage] if stage else _TABLE)}
    return Speed(stage, by_stage, setting.about(clip))


def _table(found: dict[str, Figures]) -> str:
    rows = []
    for stage, figures in found.items():
        difference = next(name for name in figures if name.startswith("max_"))
        cells = [_short(figures.get(name, "")) for name in _COLUMNS]
        rows.append([stage, *cells, f"{figures[difference]:.1e} in a {difference.split('_')[1]}"])
    return tabulate(rows, ["Stage", *_COLUMNS.values(), "Largest difference"], disable_numparse=True)


def _short(figure: object) -> str:
    return f"{figure:.3g}" if isinstance(figure, float) else str(figure)
