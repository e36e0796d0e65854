"""From presets, YAML files and overrides to one checked, frozen config."""

import math
from ast import literal_eval
from collections.abc import Mapping
from contextlib import suppress
from functools import reduce
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml
from yacs.config import CfgNode

from fed._errors import UserError, unknown
from fed._keys import all_options
from fed._registry import ADAPTER_REGISTRY, DATASET_REGISTRY, TRAINER_REGISTRY

Values = dict[str, Any]  # by dotted key

DEFAULT_PRESET = "vit_b16"
_TRANSFORMS = ("random_resized_crop", "random_flip", "normalize")


def resolve(chosen: Mapping[str, Any], preset: str = "", dataset: Any = None) -> CfgNode:
    """Later wins: the defaults, the trainer's own values, its preset, the dataset's values, what was `chosen`.

    `dataset` is the dataset's class, if it is not to be looked up in our registry.
    """
    options = all_options()
    chosen = {key: _typed(key, value, options) for key, value in chosen.items()}
    for key, flag in (("TRAINER.NAME", "--trainer"), ("DATASET.NAME", "--dataset")):
        if not chosen.get(key):
            raise UserError(f"{key} is not set; pass {flag} with a name from `fedprompt list`")
    trainer = TRAINER_REGISTRY._require(chosen["TRAINER.NAME"])
    dataset = dataset or DATASET_REGISTRY._require(chosen["DATASET.NAME"])

    values = {key: option.default for key, option in options.items()}
    for layer in (trainer.preset, _preset(trainer, preset), getattr(dataset, "preset", {}), chosen):
        values |= {key: _typed(key, value, options) for key, value in layer.items()}
    for key, value in values.items():
        options[key]._check(key, value)
    _check_compound_values(values)
    cfg = nest(values)
    cfg.freeze()
    return cfg


def names(listed: str) -> list[str]:
    """List-valued keys are comma-separated text, which every yacs takes on a command line."""
    return list(dict.fromkeys(name.strip() for name in listed.split(",") if name.strip()))


def node(cfg: CfgNode, dotted: str) -> CfgNode:
    return reduce(lambda parent, name: parent.get(name, CfgNode()), dotted.split("."), cfg)


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Values:
    values = {}
    for key, value in tree.items():
        is_node = isinstance(value, Mapping)
        values |= flatten(value, f"{prefix}{key}.") if is_node else {f"{prefix}{key}": value}
    return values


def nest(values: Mapping[str, Any]) -> CfgNode:
    cfg = CfgNode()
    for key, value in values.items():
        *parents, leaf = key.split(".")
        reduce(lambda parent, name: parent.setdefault(name, CfgNode()), parents, cfg)[leaf] = value
    return cfg


def read_yaml(path: Path) -> Values:
    try:
        tree = yaml.safe_load(path.read_bytes()) or {}
    except OSError as error:
        raise UserError(f"cannot read the config file {path} ({error.strerror}); check its path") from error
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML; mend it at: {' '.join(str(error).split())}") from error
    if not isinstance(tree, dict):
        raise UserError(f"{path} holds no config keys; write it as `KEY: value` lines")
    tree.pop("format", None)  # of a run's own config.yaml
    return {key: value for key, value in flatten(tree).items() if value is not None}


def shipped(*folder: str) -> dict[str, Path]:
    """The installed YAML files in a folder under configs/, by stem."""
    return {path.stem: path for path in sorted(Path(str(files("fed.configs")), *folder).glob("*.yaml"))}


def presets(trainer: type) -> dict[str, Path]:
    """A trainer's own presets, and those of the trainers that it extends."""
    return {
        stem: path for base in reversed(trainer.__mro__) for stem, path in shipped("trainers", base.__name__).items()
    }


def _preset(trainer: type, name: str) -> Values:
    available = presets(trainer)
    if (name or DEFAULT_PRESET) in available:
        return read_yaml(available[name or DEFAULT_PRESET])
    if name.endswith((".yaml", ".yml")):
        return read_yaml(Path(name).expanduser())
    if name and name != DEFAULT_PRESET:
        cure = f"use {', '.join(available or [DEFAULT_PRESET])} or the path of a YAML file"
        raise unknown(f"{trainer.__name__} preset (CFG)", name, available, cure)
    return {}


def _typed(key: str, value: Any, options: Mapping[str, Any]) -> Any:
    """The value in its key's type. Text is parsed for any key that is not text itself."""
    if key not in options:
        raise unknown("config key", key, options, "docs/configuration.md lists them all")
    kind, given = type(options[key].default), value
    if kind is str:
        if isinstance(value, list | tuple):
            return ",".join(map(str, value))
        return str(value)
    if isinstance(value, str):
        parse = kind if kind in (int, float) else literal_eval
        with suppress(ValueError, SyntaxError, TypeError):
            value = parse(value.capitalize() if kind is bool else value)
    if (kind, type(value)) in ((float, int), (tuple, list), (list, tuple)):
        value = kind(value)
    if type(value) is not kind or (kind is float and not math.isfinite(value)):
        wanted = {int: "a whole number", float: "a number", bool: "True or False"}.get(kind, "a list in brackets")
        raise UserError(f"{key} is {given!r}; it must be {wanted}")
    return value


def _check_compound_values(values: Values) -> None:
    for name in names(values["TTA.METHODS"]):
        ADAPTER_REGISTRY._require(name)
    for name in names(values["TRAINER.COMPARE"]):
        TRAINER_REGISTRY._require(name)
    for name in values["INPUT.TRANSFORMS"]:
        if name not in _TRANSFORMS:
            raise unknown("INPUT.TRANSFORMS entry", str(name), _TRANSFORMS)
    scale = values["INPUT.RRCROP_SCALE"]
    if not (len(scale) == 2 and all(type(end) in (int, float) for end in scale) and 0 < scale[0] <= scale[1] <= 1):
        raise UserError(f"INPUT.RRCROP_SCALE is {scale}; it must be two rising shares of the area, as in (0.08, 1.0)")
    if (template := values["DATASET.TEMPLATE"]) and template.count("{}") != 1:
        raise UserError(f"DATASET.TEMPLATE is {template!r}; it must hold one {{}}, where the class name goes")
