"""The registries: the engine's only way to a method or a dataset."""

import importlib
import pkgutil
from collections.abc import Callable
from functools import cache
from typing import Any

from fed.settings.extensions import import_entry_points
from fed.settings.options import Option
from fed.utils.errors import UserError, unknown


class Registry:
    """Classes by their own names, with the interface of Dassl's registries.

    Args:
        kind: what the classes are, for messages.
        base: the name of the class that they must extend.
        section: where their config keys go.
    """

    def __init__(self, kind: str, base: str, section: str) -> None:
        self.kind, self.base, self._section = kind, base, section
        self.classes: dict[str, Any] = {}
        self.listeners: list[Callable[[], None]] = []  # called whenever a user registers a class

    def register(self, obj: Any = None, force: bool = False) -> Any:
        """Use as `@REGISTRY.register()` above a class, or call with the class."""
        if obj is None:
            return lambda decorated: self.register(decorated, force)
        name, existing = obj.__name__, self.classes.get(obj.__name__)
        # A user's class always beats ours, so that a method which a later release adds breaks no program.
        if existing is None or force or _is_ours(existing) or _origin(existing) == _origin(obj):
            self.classes[name] = obj
        elif not _is_ours(obj):
            raise KeyError(f"a {self.kind} named {name} is already registered; pass force=True to replace it")
        for listener in () if _is_ours(obj) else self.listeners:
            listener()
        return obj

    def accepts(self, kind: object) -> bool:
        """Whether this is a class that extends the registry's base class."""
        return isinstance(kind, type) and getattr(kind, "config_section", "") == self._section

    def get(self, name: str) -> Any:
        """The class with this name. Raises KeyError if there is none."""
        if name not in self.registered_names():
            raise KeyError(str(unknown(self.kind, name, self.classes)))
        return self.classes[name]

    def registered_names(self) -> list[str]:
        """In alphabetical order: ours, those of installed packages, and those registered so far."""
        _import_ours()
        import_entry_points()
        return sorted(self.classes)

    def require(self, name: str) -> Any:
        """Like `get`, but raises UserError, for a name that the user typed."""
        if name not in self.registered_names():
            raise unknown(self.kind, name, self.classes)
        return self.classes[name]

    def declared_options(self) -> dict[str, Option]:
        """The config keys of all its classes."""
        options: dict[str, Option] = {}
        for name in self.registered_names():
            if not self.accepts(self.classes[name]):
                raise UserError(f"{name} is in fedprompt's registry, so it must extend fed.{self.base}")
            options |= self.classes[name].declared_options()
        return options


TRAINER_REGISTRY = Registry("trainer", "Trainer", "TRAINER")
DATASET_REGISTRY = Registry("dataset", "DatasetBase", "DATASET")
ADAPTER_REGISTRY = Registry("adapter", "Adapter", "TTA")
SERVER_REGISTRY = Registry("server rule", "Server", "SERVER")
REGISTRIES = TRAINER_REGISTRY, ADAPTER_REGISTRY, DATASET_REGISTRY, SERVER_REGISTRY

_OUR_PACKAGES = ("fed.trainers", "fed.trainers.adapters", "fed.datasets")


def _is_ours(registered: Any) -> bool:
    return registered.__module__.startswith(_OUR_PACKAGES)


def _origin(registered: Any) -> tuple[str, str]:
    """The same for a class and its earlier self, as when a notebook's cell is run again."""
    return registered.__module__, registered.__qualname__


@cache
def _import_ours() -> None:
    for package in _OUR_PACKAGES:
        for module in pkgutil.iter_modules(importlib.import_module(package).__path__):
            if not module.ispkg:
                importlib.import_module(f"{package}.{module.name}")
