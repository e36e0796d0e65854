"""Write a run's model as one file that `predict` takes, as an ONNX file, or as a checkpoint that CoOp loads."""

import argparse
from pathlib import Path

from fed.cli.flags import add_method, add_moved_backbone, add_overwrite
from fed.cli.numbers import number
from fed.utils.limits import FEWEST_IN_A_MEAN, MOST_WHOLE_NUMBER


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, help="a finished run's folder, or for ONNX also an export")
    parser.add_argument("destination", type=Path, help="a .safetensors or .onnx file, or for CoOp its --model-dir")
    parser.add_argument(
        "--format", choices=["portable", "onnx", "coop"], help="by default onnx for an .onnx file, and else portable"
    )
    add_method(parser)
    whose = parser.add_mutually_exclusive_group()
    whose.add_argument("--client", default="", help="that site's or client's own model in place of the global one")
    whose.add_argument(
        "--mean-of-clients", action="store_true", help="add the mean of what clients keep, as FedCSAP needs"
    )
    parser.add_argument(
        "--fewest-images",
        type=number(int, 1, MOST_WHOLE_NUMBER),
        default=FEWEST_IN_A_MEAN,
        metavar="N",
        help="the fewest images of which the file may hold a class's mean (default %(default)s)",
    )
    add_moved_backbone(parser)
    add_overwrite(parser, "replace a model that is there already")


def run(args: argparse.Namespace) -> None:
    from fed.interop.export import export_for_coop
    from fed.predict.export import export_model

    folder, destination = args.run.expanduser(), args.destination.expanduser()
    if args.format == "coop":
        lines = export_for_coop(folder, destination, args.method, args.client, args.overwrite)
    else:
        lines = export_model(
            folder,
            destination,
            style=args.format or ("onnx" if destination.suffix == ".onnx" else "portable"),
            method=args.method,
            client=args.client,
            mean_of_clients=args.mean_of_clients,
            backbone=args.backbone,
            overwrite=args.overwrite,
            fewest_images=args.fewest_images,
        )
    print(*lines, sep="\n")
