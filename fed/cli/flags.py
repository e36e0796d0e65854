"""Flags that several commands share."""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fed.settings.values import Values, pairs
from fed.settings.yaml_files import read_yaml

# Each of these flags sets one config key.
_KEY_OF_FLAG = {
    "--dataset": "DATASET.NAME",
    "--root": "DATASET.ROOT",
    "--output-dir": "OUTPUT_DIR",
    "--seed": "SEED",
    "--trainer": "TRAINER.NAME",
    "--backbone": "MODEL.BACKBONE.NAME",
    "--resume": "RESUME",
    "--head": "MODEL.HEAD.NAME",
    "--transforms": "INPUT.TRANSFORMS",
    "--source-domains": "DATASET.SOURCE_DOMAINS",
    "--target-domains": "DATASET.TARGET_DOMAINS",
}


def add_key_flag(parser: argparse.ArgumentParser, flag: str, **options: Any) -> None:
    """Add a flag that sets one config key, such as --seed for SEED. `options` go to argparse's `add_argument`."""
    key = _KEY_OF_FLAG[flag]
    parser.add_argument(flag, dest=key, **{"metavar": "VALUE", "help": f"sets {key}", **options})


def add_preset(parser: argparse.ArgumentParser) -> None:
    """Add --preset, which picks one of the trainer's YAML files. It is empty if the user gives none."""
    parser.add_argument(
        "--preset", default="", help="a YAML file of the trainer's by stem (default vit_b16), or a path"
    )


def add_overrides(parser: argparse.ArgumentParser, meaning: str = "config keys; these win over all else") -> None:
    """Accept KEY VALUE pairs as positional arguments, which `chosen_values` reads. `meaning` is their help text."""
    parser.add_argument("overrides", nargs="*", metavar="KEY VALUE", help=meaning)


def add_set(parser: argparse.ArgumentParser, meaning: str) -> None:
    """Add --set KEY VALUE, for a command whose positional arguments are paths."""
    parser.add_argument("--set", nargs=2, action="append", default=[], metavar=("KEY", "VALUE"), help=meaning)


def add_method(parser: argparse.ArgumentParser) -> None:
    """Add --method to a command that takes one model from a finished run."""
    parser.add_argument(
        "--method", default="", help="which method, if the run trained several (default: the named trainer)"
    )


def add_output(parser: argparse.ArgumentParser, styles: Mapping[str, str]) -> None:
    """`styles` gives the format for each suffix."""
    parser.add_argument("--format", choices=list(styles.values()), help="by default the output's suffix, or text")
    parser.add_argument("--output", "-o", metavar="FILE", help="write to this file, in place of the terminal")
    add_overwrite(parser, "replace FILE even if it is not our unedited output")


def add_overwrite(parser: argparse.ArgumentParser, meaning: str) -> None:
    """Add the one flag that lets any command replace a file that it otherwise would not."""
    parser.add_argument("--overwrite", action="store_true", help=meaning)


def add_moved_backbone(parser: argparse.ArgumentParser) -> None:
    """Add --backbone to a command that loads a finished run, in case CLIP's weights have moved since training."""
    parser.add_argument("--backbone", default="", help="where the run's CLIP weights are now, if they have moved")


def chosen_values(args: argparse.Namespace, *files: str | None) -> Values:
    """What the user set. Later wins: the YAML `files`, the flags that set a key, and the KEY VALUE pairs."""
    chosen: Values = {}
    for file in filter(None, files):
        chosen |= read_yaml(Path(file).expanduser())
    chosen |= {key: value for key in _KEY_OF_FLAG.values() if (value := getattr(args, key, None))}
    return chosen | pairs(args.overrides)


def add_update(parser: argparse.ArgumentParser, meaning: str) -> None:
    """Add --update, which names the earlier run of a command that trains."""
    parser.add_argument("--update", default="", metavar="RUN", help=f"{meaning}. The default output is RUN-updated")
