"""`fedprompt bench`."""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from tabulate import tabulate

from fed.clip.precision import PRECISIONS
from fed.settings.registry import TRAINER_REGISTRY
from fed.speed import stages
from fed.speed.measure import Figures
from fed.speed.precisions import precision
from fed.speed.scaling import scaling
from fed.speed.workloads import Setting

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
_STAGE_HELP = (
    "text: the text tower's pass; round: PromptFL's; step: a trainer's; adapt: TPT on one image; readapt: the same "
    "with its views cached; precision: half against fp32; scaling: ten times the work. With none, the first five"
)


def bench(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.add_argument("stage", nargs="?", choices=[*_TABLE, "precision", "scaling"], help=_STAGE_HELP)
    parser.add_argument("--trainer", default="", help="whose step to time (default: FedCSAP)")
    parser.add_argument("--backbone", default="", help="in place of ViT-B/16 with random weights")
    parser.add_argument(
        "--precision", choices=list(PRECISIONS), help="of both sides (default: fp32), or the half to try"
    )
    parser.add_argument("--images", default="", metavar="FOLDER", help="class folders, on which `precision` predicts")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args(arguments)
    if args.trainer and args.stage not in (None, "step"):
        parser.error(f"`bench {args.stage}` takes no --trainer")
    if args.images and args.stage != "precision":
        parser.error("only `bench precision` takes --images")
    if (args.stage, args.precision) == ("precision", "fp32"):
        parser.error("`bench precision` compares bf16 or fp16 with fp32; give one of those two as --precision")
    TRAINER_REGISTRY.require(trainer := args.trainer or "FedCSAP")
    setting = Setting(args.backbone, args.precision or ("bf16" if args.stage == "precision" else "fp32"))
    clip = setting.load()
    with TemporaryDirectory() as folder:
        scratch = Path(folder)
        by_name: dict[str, Callable[[], Figures]] = {
            "text": partial(stages.text, clip),
            "round": partial(stages.promptfl_round, clip, scratch),
            "step": partial(stages.step, clip, trainer),
            "adapt": partial(stages.adapt, clip, scratch, cached=False),
            "readapt": partial(stages.adapt, clip, scratch, cached=True),
            "precision": partial(precision, clip, scratch, args.images),
            "scaling": partial(scaling, setting),
        }
        found = {name: by_name[name]() | setting.about(clip) for name in ([args.stage] if args.stage else _TABLE)}
    if args.json:
        print(json.dumps(found[args.stage] if args.stage else found, indent=1))
    elif args.stage:
        print(tabulate([(name, _short(one)) for name, one in found[args.stage].items()], disable_numparse=True))
    else:
        print(_table(found), ", ".join(f"{name} {one}" for name, one in setting.about(clip).items()), sep="\n\n")


def _table(found: dict[str, Figures]) -> str:
    rows = []
    for stage, figures in found.items():
        difference = next(name for name in figures if name.startswith("max_"))
        cells = [_short(figures.get(name, "")) for name in _COLUMNS]
        rows.append([stage, *cells, f"{figures[difference]:.1e} in a {difference.split('_')[1]}"])
    return tabulate(rows, ["Stage", *_COLUMNS.values(), "Largest difference"], disable_numparse=True)


def _short(figure: object) -> str:
    return f"{figure:.3g}" if isinstance(figure, float) else str(figure)
