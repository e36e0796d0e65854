"""The three registries: the engine's only way to a method or a dataset."""

import importlib
import pkgutil
from functools import cache
from typing import Any

from fed._errors import unknown


class Registry:
    """Has the interface of Dassl's: classes are keyed by their own names."""

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._classes: dict[str, Any] = {}

    def register(self, obj: Any = None, force: bool = False) -> Any:
        """Use as `@REGISTRY.register()` above a class, or call with the class."""
        if obj is None:
            return lambda decorated: self.register(decorated, force)
        name, existing = obj.__name__, self._classes.get(obj.__name__)
        # A user's class always beats ours, so that a method which a later release adds breaks no program.
        if existing is None or force or _is_ours(existing):
            self._classes[name] = obj
        elif not _is_ours(obj):
            raise KeyError(f"a {self._kind} named {name} is already registered; pass force=True to replace it")
        return obj

    def get(self, name: str) -> Any:
        if name not in self.registered_names():
            raise KeyError(str(unknown(self._kind, name, self._classes)))
        return self._classes[name]

    def registered_names(self) -> list[str]:
        _import_ours()
        return sorted(self._classes)

    def _require(self, name: str) -> Any:
        """`get`, for a name that the user typed."""
        if name not in self.registered_names():
            raise unknown(self._kind, name, self._classes)
        return self._classes[name]


TRAINER_REGISTRY = Registry("trainer")
DATASET_REGISTRY = Registry("dataset")
ADAPTER_REGISTRY = Registry("adapter")

_OUR_PACKAGES = ("fed.trainers", "fed.trainers.adapters", "fed.datasets")


def _is_ours(registered: Any) -> bool:
    return registered.__module__.startswith(_OUR_PACKAGES)


@cache
def _import_ours() -> None:
    for package in _OUR_PACKAGES:
        for module in pkgutil.iter_modules(importlib.import_module(package).__path__):
            if not module.name.startswith("_"):
                importlib.import_module(f"{package}.{module.name}")
