"""The command line."""

import argparse
import inspect
import io
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from tabulate import tabulate

from fed.cli.data import data
from fed.cli.report import report
from fed.data.partitions import PARTITIONS
from fed.grids.benchmark import benchmark
from fed.predict.export import export
from fed.predict.formats import predict
from fed.predict.inspection import inspect_run
from fed.remote.launch import keys, server, site
from fed.runs.run import Experiment
from fed.settings.config import presets, resolve
from fed.settings.extensions import import_extension
from fed.settings.registry import ADAPTER_REGISTRY, DATASET_REGISTRY, TRAINER_REGISTRY
from fed.settings.values import Values, pairs
from fed.settings.yaml_files import load_yaml, read_yaml, shipped
from fed.speed.suite import bench
from fed.utils.errors import UserError, ending_cleanly, unknown

_FLAG_KEYS = {
    "--root": "DATASET.ROOT",
    "--output-dir": "OUTPUT_DIR",
    "--seed": "SEED",
    "--trainer": "TRAINER.NAME",
    "--backbone": "MODEL.BACKBONE.NAME",
    "--resume": "RESUME",
    "--head": "MODEL.HEAD.NAME",
}
_LIST_FLAG_KEYS = {
    "--transforms": "INPUT.TRANSFORMS",
    "--source-domains": "DATASET.SOURCE_DOMAINS",
    "--target-domains": "DATASET.TARGET_DOMAINS",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see `{self.prog} --help`")


def main(argv: Sequence[str] | None = None) -> None:
    commands = {
        "train": _train,
        "predict": predict,
        "inspect": inspect_run,
        "benchmark": _benchmark,
        "report": report,
        "export": export,
        "list": _list,
        "data": data,
        "bench": _bench,
        "keys": keys,
        "server": server,
        "site": site,
    }
    summaries = "\n".join(f"  {name:11}{command.__doc__}" for name, command in commands.items())
    arguments = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the terminal cannot spell must not end a run
        sys.stdout.reconfigure(errors="backslashreplace")
    with ending_cleanly():
        if not arguments or arguments[0] in ("-h", "--help"):
            print(f"usage: fedprompt COMMAND [--help]\n\n{summaries}")
            return
        name, *rest = arguments
        if name not in commands:
            raise unknown("command", name, commands)
        # Before the command's own flags are read, since their checks look in the registries.
        common = _Parser(f"fedprompt {name}", add_help=False, allow_abbrev=False)
        common.add_argument(
            "--import", dest="modules", action="append", metavar="FILE", help="your own file or module, to import first"
        )
        args, rest = common.parse_known_args(rest)
        for module in args.modules or ():
            import_extension(module)
        commands[name](
            _Parser(common.prog, description=commands[name].__doc__, parents=[common], allow_abbrev=False), rest
        )


def _train(parser: _Parser, arguments: list[str]) -> None:
    """Train, personalise and adapt, then print the table. The same command resumes a run."""
    parser.add_argument("--dataset", default="", help="names from `fedprompt list`, image folders or CSVs, with commas")
    parser.add_argument("--preset", default="", help="one of the trainer's YAML files, by stem (default vit_b16)")
    parser.add_argument("--dataset-config-file", default="", metavar="YAML")
    parser.add_argument("--config-file", default="", metavar="YAML")
    for flag, key in _FLAG_KEYS.items():
        parser.add_argument(flag, dest=key, default="", help=f"sets {key}", metavar="VALUE")
    for flag, key in _LIST_FLAG_KEYS.items():
        parser.add_argument(flag, dest=key, nargs="+", help=f"sets {key}", metavar="VALUE")
    parser.add_argument("--model-dir", default="", help="an earlier run, ours or CoOp's, whose training this one takes")
    parser.add_argument("--eval-only", action="store_true", help="run no training round")
    parser.add_argument("--load-epoch", type=int, metavar="N", help="which of the checkpoints in --model-dir")
    parser.add_argument("--no-train", action="store_true", help="check the settings, data and weights, and stop")
    parser.add_argument("overrides", nargs="*", metavar="KEY VALUE", help="config keys; these win over all else")
    args = parser.parse_intermixed_args(arguments)

    chosen: Values = {}
    for file in filter(None, (args.dataset_config_file, args.config_file)):
        chosen |= read_yaml(Path(file).expanduser())
    chosen |= {key: value for key in (_FLAG_KEYS | _LIST_FLAG_KEYS).values() if (value := getattr(args, key))}
    chosen |= {"DATASET.NAME": args.dataset} if args.dataset else {}
    chosen |= pairs(args.overrides)
    experiment = Experiment(resolve(chosen, args.preset), chosen)
    if args.no_train and not args.eval_only:
        experiment.check(args.model_dir, epoch=args.load_epoch)
        print("The settings, data and weights are in order. Nothing was trained.")
    else:
        experiment.run(args.model_dir, args.eval_only, args.load_epoch)


def _benchmark(parser: _Parser, arguments: list[str]) -> None:
    """Run a grid of datasets, methods and seeds. The same command finishes what is left of it."""
    benchmark(parser, arguments, lambda of_run: _train(_Parser(), of_run))


def _list(parser: _Parser, arguments: list[str]) -> None:
    """Show the trainers, adapters, datasets, partitions and benchmarks, and where the presets lie."""
    parser.parse_args(arguments)
    stems = {read_yaml(path)["DATASET.NAME"]: stem for stem, path in shipped("datasets").items()}
    sections = {"Trainers": TRAINER_REGISTRY, "Adapters": ADAPTER_REGISTRY, "Datasets": DATASET_REGISTRY}
    for heading, registry in sections.items():
        _print(heading, {stems.get(name, name): _summary(registry.get(name)) for name in registry.registered_names()})
    for names, stem in stems.items():
        if "," in names:
            print(f"{stem} stands for {names}.", end="\n\n")
    _print("Partitions", {name: _summary(partition) for name, partition in PARTITIONS.items()})
    _print("Benchmarks", {stem: load_yaml(path)["title"] for stem, path in shipped("benchmarks").items()})
    files = {
        f"{name} {stem}": str(path)
        for name in TRAINER_REGISTRY.registered_names()
        for stem, path in presets(TRAINER_REGISTRY.get(name)).items()
    }
    _print("Presets", files)


def _summary(described: object) -> str:
    return (inspect.getdoc(described) or "").partition("\n")[0]


def _print(heading: str, lines: dict[str, str]) -> None:
    print(tabulate(lines.items(), [heading, ""], disable_numparse=True), end="\n\n")


def _bench(parser: _Parser, arguments: list[str]) -> None:
    """Time each stage beside the plain way of doing it, at ViT-B/16's size with random weights."""
    bench(parser, arguments)
