"""Finds the user's own files that a module imports, without importing anything."""

import ast
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path

_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}


def is_own(module: str, file: str | None, package: str) -> bool:
    """Whether a module is the user's: in their `package`, or else neither ours, Python's nor an installed library's."""
    top = module.partition(".")[0]
    if top == package:
        return True
    return top != "fed" and top not in sys.stdlib_module_names and not _LIBRARY_FOLDERS & set(Path(file or "").parts)


def imported_files(tree: ast.Module, file: Path, package: str) -> Iterator[str]:
    """The user's Python files behind the import statements of this file, including those inside functions."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _absolute(alias.name.split("."), package)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                parts = [*(node.module.split(".") if node.module else ()), alias.name]
                if not node.level:
                    yield from _absolute(parts, package)
                elif node.level <= len(file.parents):
                    folder = file.parents[node.level - 1]
                    yield str(folder / "__init__.py")
                    yield from _below([str(folder)], parts)


def _absolute(parts: Sequence[str], package: str) -> Iterator[str]:
    try:
        spec = find_spec(parts[0])
    except (ImportError, ValueError):  # a module that was made by hand, or __main__
        return
    if spec and is_own(parts[0], spec.origin or next(iter(spec.submodule_search_locations or ()), None), package):
        yield from _of_spec(spec, parts[1:])


def _below(folders: Sequence[str], parts: Sequence[str]) -> Iterator[str]:
    if parts and (spec := PathFinder.find_spec(parts[0], folders)):
        yield from _of_spec(spec, parts[1:])


def _of_spec(spec: ModuleSpec, rest: Sequence[str]) -> Iterator[str]:
    if spec.origin and spec.origin.endswith(".py"):
        yield spec.origin
    yield from _below(list(spec.submodule_search_locations or ()), rest)
