"""Reading YAML files: a user's, and those that are installed under configs/."""

from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from fed.settings.values import Values, flatten
from fed.utils.errors import UserError
from fed.utils.text import read_text


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Refuse a key that is written twice. PyYAML would silently keep the last."""
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is there twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


class _TextLoader(_Loader):
    yaml_implicit_resolvers: dict[Any, Any] = {}


def load_yaml(path: Path, as_text: bool = False) -> Any:
    """The file's content. With `as_text`, a bare `no` or `007` stays as it is written."""
    try:
        return yaml.load(read_text(path, "the config file"), _TextLoader if as_text else _Loader) or {}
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
