"""Finds the files in which users register trainers, adapters and datasets of their own."""

import importlib
import importlib.util
import sys
from importlib.metadata import entry_points
from pathlib import Path

from fed.utils.errors import UserError
from fed.utils.hashing import digest

IMPORTED: list[str] = []  # what --import has loaded, which a benchmark passes on to its processes

_GROUP = "fedprompt"
searched_groups: set[str] = set()


def import_extension(name: str) -> None:
    """Import a module by name, or a file by path. An error in the user's own code keeps its traceback."""
    if name.endswith(".py") or not all(part.isidentifier() for part in name.split(".")):
        name = str(Path(name).expanduser().resolve())
        if name not in IMPORTED:
            _import_file(Path(name))
    else:
        try:
            importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
            raise UserError(f"--import found no module {name}; install it, or give its .py file's path") from error
    if name not in IMPORTED:
        IMPORTED.append(name)


def import_entry_points() -> None:
    """Import the modules that installed packages name under the entry-point group `fedprompt`, once."""
    if _GROUP in searched_groups:
        return
    searched_groups.add(_GROUP)  # first, since those modules look in the registries too
    for entry in entry_points(group=_GROUP):
        try:
            entry.load()
        except Exception as error:  # name the package, since the user may not know that it is installed
            package = entry.dist.name if entry.dist else entry.name
            raise UserError(
                f"{entry.value}, of {package}, failed ({error!r}); mend or uninstall that package"
            ) from error


def _import_file(file: Path) -> None:
    """The module gets a unique name, so that a `datasets.py` hides no package. It may import the files beside it."""
    spec = importlib.util.spec_from_file_location(f"_fedprompt_extension_{digest(str(file))}", file)
    if not (file.is_file() and spec and spec.loader):
        raise UserError(f"--import found no Python file {file}; check its path")
    sys.path.append(str(file.parent))
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
