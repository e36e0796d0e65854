"""Time each stage beside the plain way of doing it, at ViT-B/16's size with random weights."""

import argparse

from fed.settings.keys import ENGINE_OPTIONS

_STAGES = {
    "text": "the text tower's pass",
    "round": "a round of PromptFL",
    "step": "a trainer's step",
    "adapt": "TPT on one image",
    "readapt": "the same with its views cached",
    "precision": "half precision against fp32",
    "scaling": "ten times the work",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    stages = "; ".join(f"{name}: {meaning}" for name, meaning in _STAGES.items())
    parser.add_argument("stage", nargs="?", choices=list(_STAGES), help=f"{stages}. With none, the first five")
    parser.add_argument("--trainer", default="", help="whose step to time (default: FedCSAP)")
    parser.add_argument("--backbone", default="", help="in place of ViT-B/16 with random weights")
    parser.add_argument(
        "--precision",
        choices=ENGINE_OPTIONS["MODEL.PRECISION"].choices,
        help="of both sides (default: fp32), or the half precision to try",
    )
    parser.add_argument("--images", default="", metavar="FOLDER", help="class folders, on which `precision` predicts")
    parser.add_argument("--json", action="store_true")


def run(args: argparse.Namespace) -> None:
    from fed.speed.suite import measure_speed

    speed = measure_speed(args.stage, args.trainer, args.backbone, args.precision, args.images)
    print(speed.as_json() if args.json else speed.as_text())
