"""Reading YAML files: a user's, and those that are installed under configs/."""

import math
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from fed.settings.values import Values, flatten
from fed.utils.errors import UserError
from fed.utils.limits import MOST_YAML_BYTES, MOST_YAML_DEPTH, MOST_YAML_VALUES
from fed.utils.text import read_text


class _Loader(yaml.SafeLoader):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = 0
        self._extents: dict[int, tuple[int, int]] = {}  # each finished node's values and depth, aliases written out

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        """Refuse a file past the limits while it is still small: a few aliases can stand for billions of values."""
        mark, is_alias = self.get_mark(), self.check_event(yaml.AliasEvent)
        self._depth += 1
        node = super().compose_node(parent, index) if self._depth <= MOST_YAML_DEPTH else None
        self._depth -= 1
        if node and not is_alias:
            parts = [self._extents[id(child)] for child in _children(node)]
            self._extents[id(node)] = 1 + sum(n for n, _ in parts), 1 + max((depth for _, depth in parts), default=0)
        values, depth = self._extents.get(id(node), (0, math.inf))  # none for an alias inside its own anchor
        if self._depth + depth > MOST_YAML_DEPTH:
            raise yaml.MarkedYAMLError(
                problem=f"it nests past the limit of {MOST_YAML_DEPTH} levels", problem_mark=mark
            )
        if values > MOST_YAML_VALUES:
            raise yaml.MarkedYAMLError(
                problem=f"it is past the limit of {MOST_YAML_VALUES:,} values", problem_mark=mark
            )
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Refuse a key that is written twice. PyYAML would silently keep the last."""
        seen = set()
        for key, value in node.value:
            if str(key.value).endswith("TEMPLATE") and isinstance(value, yaml.MappingNode):
                raise yaml.MarkedYAMLError(
                    problem="a template that starts with { needs quotes", problem_mark=key.start_mark
                )
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is there twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _children(node: yaml.Node) -> list[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return [part for pair in node.value for part in pair]
    return node.value if isinstance(node, yaml.SequenceNode) else []


class _TextLoader(_Loader):
    yaml_implicit_resolvers: dict[Any, Any] = {}


def load_yaml(path: Path, as_text: bool = False) -> Any:
    """The file's content. With `as_text`, a bare `no` or `007` stays as it is written."""
    try:
        return yaml.load(read_text(path, "the config file", MOST_YAML_BYTES), _TextLoader if as_text else _Loader) or {}
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML; mend it at: {' '.join(str(error).split())}") from error


def read_yaml(path: Path) -> Values:
    """A config file's values by dotted key. Keys with no value are left out."""
    if not isinstance(tree := load_yaml(path), dict):
        raise UserError(f"{path} holds no config keys; write it as `KEY: value` lines")
    tree.pop("format", None)  # a run's own config.yaml has one
    return {key: value for key, value in flatten(tree).items() if value is not None}


def shipped(*folder: str) -> dict[str, Path]:
    """The installed YAML files in a folder under configs/, by stem."""
    return {path.stem: path for path in sorted(Path(str(files("fed.configs")), *folder).glob("*.yaml"))}
