"""Label images with a finished run, or with an export."""

import argparse
import sys

from fed.cli.flags import add_method, add_moved_backbone, add_output, add_set
from fed.cli.numbers import number
from fed.utils.limits import MOST_WHOLE_NUMBER
from fed.utils.output import Output

_STYLES = {".txt": "text", ".csv": "csv", ".json": "json"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", help="a run folder, or a file that `fedprompt export` wrote")
    parser.add_argument("images", nargs="+", metavar="IMAGES", help="files, and folders with images at any depth")
    parser.add_argument(
        "--client", default="", help="a site's name or a client's number: use its own model in place of the global one"
    )
    add_method(parser)
    parser.add_argument(
        "--adapter",
        default="",
        help="adapt to the images, as one stream in the order given; Blend needs --client, and a run that used Blend",
    )
    parser.add_argument(
        "--classes", default="", help="other class names to choose among: a comma list, or a file with one on each line"
    )
    parser.add_argument(
        "--top-k",
        type=number(int, 1, MOST_WHOLE_NUMBER),
        default=1,
        metavar="K",
        help="how many classes to give for each image",
    )
    parser.add_argument("--unknown", action="store_true", help="label as unknown what looks like none of the classes")
    parser.add_argument(
        "--keep",
        type=float,
        metavar="SHARE",
        help="the share of the known classes' images that the threshold keeps (default 0.95)",
    )
    add_moved_backbone(parser)
    add_set(parser, "an adapter's key, or one such as DEVICE; TTA keys start as the run's")
    parser.add_argument(
        "--skip-unreadable", action="store_true", help="list unreadable images on standard error, and go on"
    )
    add_output(parser, _STYLES)


def run(args: argparse.Namespace) -> None:
    output = Output.chosen(args.output, args.format, _STYLES, args.overwrite)
    output.check()
    from fed.predict.formats import read_classes, write_predictions
    from fed.predict.predictor import Predictor

    predictor = Predictor(
        args.run,
        client=args.client,
        method=args.method,
        adapter=args.adapter,
        classes=read_classes(args.classes),
        backbone=args.backbone,
        settings=dict(args.set),
        unknown=args.unknown,
        keep=args.keep,
    )
    predictions = predictor.predict(args.images, top_k=args.top_k, skip_unreadable=args.skip_unreadable)
    print(f"Labelled by {predictor}.", file=sys.stderr)
    write_predictions(predictions, predictor.threshold, output)
