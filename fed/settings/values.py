"""Config values as flat dotted keys, as yacs trees and as YAML files."""

from collections.abc import Mapping
from functools import reduce
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml
from yacs.config import CfgNode

from fed.utils.errors import UserError
from fed.utils.text import read_text

Values = dict[str, Any]  # by dotted key


def names(listed: str) -> list[str]:
    """List-valued keys are comma-separated text, which every yacs takes on a command line."""
    return list(dict.fromkeys(name.strip() for name in listed.split(",") if name.strip()))


def spelt(values: Values) -> str:
    return ", ".join(f"{key} {value}" for key, value in values.items()) or "nothing changed"


def node(cfg: CfgNode, dotted: str) -> CfgNode:
    return reduce(lambda parent, name: parent.get(name, CfgNode()), dotted.split("."), cfg)


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Values:
    values: Values = {}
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


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """PyYAML would keep the last of two equal keys, and drop the first without a word."""
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is there twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


class _TextLoader(_Loader):
    yaml_implicit_resolvers: dict[Any, Any] = {}


def load_yaml(path: Path, as_text: bool = False) -> Any:
    """With `as_text`, a bare `no` or `007` stays as it is written."""
    try:
        return yaml.load(read_text(path, "the config file"), _TextLoader if as_text else _Loader) or {}
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML; mend it at: {' '.join(str(error).split())}") from error


def read_yaml(path: Path) -> Values:
    if not isinstance(tree := load_yaml(path), dict):
        raise UserError(f"{path} holds no config keys; write it as `KEY: value` lines")
    tree.pop("format", None)  # of a run's own config.yaml
    return {key: value for key, value in flatten(tree).items() if value is not None}


def shipped(*folder: str) -> dict[str, Path]:
    """The installed YAML files in a folder under configs/, by stem."""
    return {path.stem: path for path in sorted(Path(str(files("fed.configs")), *folder).glob("*.yaml"))}


def changed(cfg: CfgNode, values: Values) -> CfgNode:
    """A frozen copy with these values."""
    copy = nest(flatten(cfg) | values)
    copy.freeze()
    return copy
