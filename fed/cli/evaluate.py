"""Score models on labelled images, show their mistakes, and compare them."""

import argparse
from pathlib import Path

from fed.cli.flags import add_overwrite, add_set
from fed.utils.errors import UserError
from fed.utils.output import EVALUATION_STYLES, Output

_FOR_EACH = "; give it once for all, or once for each model"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "places",
        nargs="+",
        type=Path,
        metavar="MODEL... [IMAGES]",
        help="run folders or exports, then a labelled folder or CSV; without that, the first run's own test images",
    )
    for flag, meaning in {
        "--client": "a site's name or a client's number, or '' for the global model",
        "--method": "which method, if the run trained several",
        "--backbone": "where the run's weights are now",
    }.items():
        parser.add_argument(flag, action="append", default=[], help=meaning + _FOR_EACH)
    parser.add_argument(
        "--own-test-images",
        action="store_true",
        help="score only the first run's test images, with the labels and sites that they now have in IMAGES",
    )
    parser.add_argument(
        "--skip-unknown-labels",
        action="store_true",
        help="leave out images whose label no model knows, in place of refusing them",
    )
    add_set(parser, "DATASET.LAYOUT, CLASS_NAMES, SKIP_UNREADABLE, UNSEEN or ROOT, or a key such as DEVICE")
    parser.add_argument("--format", choices=list(EVALUATION_STYLES.values()), help="by default FILE's suffix, or text")
    parser.add_argument(
        "--output",
        "-o",
        action="append",
        default=[],
        metavar="FILE",
        help="a .txt, .csv, .json or .html file; may be given several times",
    )
    add_overwrite(parser, "replace FILE even if it is not our unedited output")


def run(args: argparse.Namespace) -> None:
    files = [Output.chosen(path, args.format, EVALUATION_STYLES, args.overwrite) for path in args.output]
    places = [place.expanduser() for place in args.places]
    for output in files:
        output.check()
        if output.file and output.file.resolve() in (place.resolve() for place in places):
            raise UserError(f"{output.file} is also an input; name another file")
    from fed.judge.evaluating import evaluate_models
    from fed.judge.models import chosen_models, is_model

    images = places.pop() if places[1:] and not is_model(places[-1]) else None
    evaluation = evaluate_models(
        chosen_models(places, args.client, args.method, args.backbone),
        images,
        only_own_tests=args.own_test_images,
        skip_unknown_labels=args.skip_unknown_labels,
        settings=dict(args.set),
    )
    print(evaluation.render("text" if files else args.format or "text"))
    for output in files:
        output.write(evaluation.render(output.style))
