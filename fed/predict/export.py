"""`fedprompt export`."""

import argparse
from dataclasses import replace
from pathlib import Path

from fed.clip.weights import from_anywhere
from fed.interop.export import export_for_coop
from fed.predict.predictor import Predictor
from fed.runs.stored import StoredRun
from fed.utils.errors import UserError


def export(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    """Write a run's model as one file that `predict` takes, or as a checkpoint that CoOp loads."""
    parser.add_argument("run", type=Path, help="a finished run's folder")
    parser.add_argument("destination", type=Path, help="a .safetensors file, or for CoOp its --model-dir")
    parser.add_argument("--format", choices=["portable", "coop"], default="portable")
    parser.add_argument("--method", default="", help="which, if the run trained several")
    whose = parser.add_mutually_exclusive_group()
    whose.add_argument("--client", default="", help="that site's or client's own model in place of the global one")
    whose.add_argument(
        "--mean-of-clients", action="store_true", help="add the mean of what clients keep, as FedCSAP needs"
    )
    parser.add_argument("--backbone", default="", help="where the run's weights are now")
    args = parser.parse_args(arguments)

    folder, destination = args.run.expanduser(), args.destination.expanduser()
    if args.format == "coop":
        export_for_coop(folder, destination, args.method, args.client)
        return
    if destination.suffix != ".safetensors":
        raise UserError(f"{destination} does not end in .safetensors; name such a file, or pass --format coop")
    if destination.exists():
        raise UserError(f"{destination} exists already; remove it, or name another file")
    run = StoredRun(folder)
    predictor = Predictor(folder, client=args.client, method=args.method, backbone=args.backbone)
    portable, kept = predictor.portable, list(predictor._model.initial_personal)
    if kept and not (args.client or args.mean_of_clients):
        raise UserError(
            f"{portable.method} needs what its clients keep to themselves ({', '.join(kept)}); pass --mean-of-clients "
            f"to put the mean of that in the file, or --client with {run.choice_of_clients()}"
        )
    replace(portable, backbone=from_anywhere(args.backbone or portable.backbone)).write(destination)
    print(f"Wrote {destination}: {portable.whose()}, for {len(portable.classes)} classes")
    if others := predictor._model.trainer.holds_from_other_clients:
        print(f"It also holds {others}, without which this model does not work.")
