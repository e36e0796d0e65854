"""Knows a user's class by its code, so that no result is reused after an edit. Comments and layout do not count."""

import ast
import hashlib
import linecache
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import is_dataclass
from functools import cached_property, partial
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from fed.utils.hashing import digest
from fed.utils.imports import imported_files, is_own

_held: list[dict[type, str]] = []  # while a block holds the hashes still


def code_hash(kind: type) -> str:
    """A hash of all the user's code behind this class. It is empty for a class of ours.

    It covers the syntax trees of the class's module or notebook cell, of the cells that define what it calls, and of
    the user's own modules that these import. It also covers the values of the variables that its methods read.
    """
    if kind.__module__.partition(".")[0] == "fed":
        return ""
    known = _held[0] if _held else {}
    if kind not in known:
        known[kind] = _Search(kind).hash()
    return known[kind]


@contextmanager
def code_held_still() -> Iterator[None]:
    """Hash each class once for this whole block, even if its file is edited or its variables change meanwhile."""
    _held.append({})
    try:
        yield
    finally:
        _held.pop()


class _Source:
    """A file or a notebook cell, as it is now."""

    def __init__(self, name: str) -> None:
        linecache.checkcache(name)
        self._name, self._text = name, "".join(linecache.getlines(name))

    @cached_property
    def tree(self) -> ast.Module:
        """The syntax tree without docstrings. It is empty if there is no text, or if an edit has broken it."""
        try:
            tree = ast.parse(self._text)
        except SyntaxError:
            return ast.Module([], [])
        for node in ast.walk(tree):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node):
                del node.body[0]
            if isinstance(node, ast.ClassDef | ast.FunctionDef) and not node.body:
                node.body.append(ast.Pass())
        return tree

    @cached_property
    def bytecodes(self) -> set[str]:
        """Those of all its functions."""
        if not self.tree.body:
            return set()
        return set(map(_bytecode, _with_inner(compile(self._text, self._name, "exec", dont_inherit=True))))


class _Search:
    """Follows a class to the functions, modules and values that it refers to."""

    def __init__(self, kind: type) -> None:
        self._package = kind.__module__.partition(".")[0]
        self._sources: dict[str, _Source] = {}
        self._facts: set[str] = set()
        self._seen: dict[int, object] = {}
        self._visit(kind, "")

    def hash(self) -> str:
        trees = {ast.unparse(source.tree) for source in self._sources.values() if source.tree.body}
        return digest(sorted(trees), sorted(self._facts))

    def _visit(self, value: Any, name: str) -> None:
        if value is None or isinstance(value, bool | int | float | str | bytes):
            self._facts.add(f"{name} = {value!r}")
        elif hasattr(type(value), "__array__"):
            array = value.detach().cpu().double().numpy() if hasattr(value, "detach") else value.__array__()
            content = str(array.tolist()).encode() if array.dtype == object else array.tobytes()
            self._facts.add(f"{name} = {hashlib.sha256(content).hexdigest()}")
        elif id(value) not in self._seen:
            self._seen[id(value)] = value
            for part, inner in self._parts(value, name):
                self._visit(inner, part)

    def _parts(self, value: Any, name: str) -> Iterator[tuple[str, object]]:
        """What a value holds or refers to, each under a name."""
        if isinstance(value, FunctionType):
            yield from self._of_function(value)
        elif isinstance(value, type):
            yield from self._of_class(value)
        elif isinstance(value, ModuleType):
            if self._is_own(vars(value)) and (file := vars(value).get("__file__")):
                self._read(file)
        elif isinstance(value, Mapping):
            yield from ((f"{name}[{key}]", one) for key, one in value.items() if isinstance(key, str | int))
        elif isinstance(value, list | tuple):
            yield from ((f"{name}[{at}]", one) for at, one in enumerate(value))
        elif isinstance(value, set | frozenset):
            yield from ((name, one) for one in value)
        elif isinstance(value, partial):
            yield name, (value.func, value.args, value.keywords)
        else:
            yield name, type(value)
            if is_dataclass(value) or type(value).__name__.endswith("Namespace"):
                yield name, getattr(value, "__dict__", None)
        if not isinstance(value, type | ModuleType):
            wrapped = [getattr(value, place, None) for place in ("__wrapped__", "__func__", "fget", "func")]
            yield from ((name, function) for function in wrapped if isinstance(function, FunctionType))

    def _of_class(self, kind: type) -> Iterator[tuple[str, object]]:
        module = getattr(sys.modules.get(kind.__module__), "__dict__", {"__name__": kind.__module__})
        if not self._is_own(module):
            return
        if module.get("__file__"):
            self._read(module["__file__"])
        self._facts.add(f"{kind.__name__}({', '.join(base.__name__ for base in kind.__bases__)})")
        yield "", kind.__bases__
        for name, member in vars(kind).items():
            if not name.startswith("__") or isinstance(member, FunctionType):
                yield f"{kind.__name__}.{name}", member

    def _of_function(self, function: FunctionType) -> Iterator[tuple[str, object]]:
        code, module = function.__code__, function.__globals__
        is_generated = "__file__" in module and code.co_filename.startswith("<")  # as a dataclass's methods are
        if is_generated or not self._is_own(module):
            return
        source = self._read(code.co_filename)
        # A file may have been edited since it was imported, and code that was typed at a prompt has no text.
        if not source.tree.body or ("__file__" in module and _bytecode(code) not in source.bytecodes):
            self._facts.add(_bytecode(code))
        names = sorted({name for inner in _with_inner(code) for name in inner.co_names if not name.startswith("__")})
        for name in filter(module.__contains__, names):
            yield name, module[name]
            if isinstance(module[name], ModuleType) and self._is_own(members := vars(module[name])):
                yield from ((f"{name}.{member}", members[member]) for member in names if member in members)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # the variable has no value yet
                yield name, cell.cell_contents
        yield code.co_name, (function.__defaults__, function.__kwdefaults__)

    def _read(self, name: str) -> _Source:
        if name not in self._sources:
            self._sources[name] = _Source(name)
            for file in imported_files(self._sources[name].tree, Path(name), self._package):
                self._read(file)
        return self._sources[name]

    def _is_own(self, module: Mapping[str, Any]) -> bool:
        return is_own(module.get("__name__") or "", module.get("__file__"), self._package)


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)


def _bytecode(code: CodeType) -> str:
    """A hash of what a function does, wherever in its file it stands."""

    def spelt(constant: object) -> object:
        if isinstance(constant, CodeType):
            return _bytecode(constant)
        return sorted(map(repr, constant)) if isinstance(constant, frozenset) else repr(constant)

    return digest(code.co_name, code.co_code.hex(), code.co_names, list(map(spelt, code.co_consts)))
