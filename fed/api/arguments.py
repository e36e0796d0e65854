"""Turns Python's classes, objects and paths into the names that a config holds."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from typing import Any

from fed.data.dataset import DatasetBase
from fed.federation.checks import described
from fed.settings.registry import DATASET_REGISTRY, REGISTRIES, Registry
from fed.settings.values import Values, flatten
from fed.utils.errors import UserError

Place = str | os.PathLike[str]


def plain(value: Any) -> Any:
    """The value as YAML could hold it. A class is registered, and its name takes its place."""
    if isinstance(value, Mapping):
        return {plain(key): plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple | range):
        return list(map(plain, value))
    if isinstance(value, type):
        return _registered(value)
    if getattr(value, "ndim", None) in (0, 1):  # NumPy's numbers, as from a sweep
        return value.tolist()
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def values_of(settings: Any) -> Values:
    """Config values by dotted key, from a flat or a nested dict."""
    if not isinstance(settings or {}, Mapping):
        raise UserError(f'the settings are {described(settings)}; they must be a dict, as in {{"FED.ROUNDS": 50}}')
    return flatten(plain(settings or {}))


def name_in(registry: Registry, given: Any) -> str:
    """The name of a trainer, an adapter, a server rule or a dataset that was given by its name or as its class."""
    if isinstance(given, str | os.PathLike) or registry.accepts(given):
        return plain(given)
    found = f"the class {given.__name__}" if isinstance(given, type) else described(given)
    raise UserError(f"the {registry.kind} is {found}; give a name, or a class that extends fed.{registry.base}")


@contextmanager
def dataset_name(given: Any) -> Iterator[str]:
    """The value for DATASET.NAME. A dataset object is registered for the length of the block."""
    if not isinstance(given, DatasetBase):
        listed = given if isinstance(given, list | tuple) else [given]
        yield ",".join(name_in(DATASET_REGISTRY, one) for one in listed)
        return

    def become_a_copy(dataset: DatasetBase, cfg: object) -> None:  # since drawing the shots changes a dataset
        vars(dataset).update({name: copy(value) for name, value in vars(given).items()})

    title = given.title or ("dataset" if type(given) is DatasetBase else type(given).__name__)
    members = {"__init__": become_a_copy, "title": title, "preset": given.preset}
    members["is_own_data"] = given.is_own_data or type(given) is DatasetBase
    kind = DATASET_REGISTRY.register(type("GivenDataset", (type(given),), members), force=True)
    try:
        yield kind.__name__
    finally:
        del DATASET_REGISTRY.classes[kind.__name__]


def _registered(kind: type) -> str:
    for registry in REGISTRIES:
        if registry.accepts(kind):
            registry.registered_names()  # ours come first, so that this class replaces any of its name
            return registry.register(kind, force=True).__name__
    raise UserError(f"{kind.__name__} extends none of fed.Trainer, Adapter, Server and DatasetBase; make it extend one")
