"""Knows a user's class by its code, so that no result is reused after an edit. Comments and layout do not count."""

import ast
import linecache
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import is_dataclass
from enum import Enum
from functools import cached_property, partial
from inspect import isfunction
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from fed.utils.hashing import content_hash, digest
from fed.utils.imports import imported_files, is_own
from fed.utils.variables import attributes_of, values_read, with_inner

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
        return set(map(_bytecode, with_inner(compile(self._text, self._name, "exec", dont_inherit=True))))


class _Search:
    """Follows a class to the functions, modules and values that it refers to."""

    def __init__(self, kind: type) -> None:
        self._package = kind.__module__.partition(".")[0]
        self._sources: dict[str, _Source] = {}
        self._known: dict[int, tuple[object, str]] = {}  # each object is kept, so that no other takes its id
        self._of_kind = self._hash(kind)

    def hash(self) -> str:
        trees = {ast.unparse(source.tree) for source in self._sources.values() if source.tree.body}
        return digest(sorted(trees), self._of_kind)

    def _hash(self, value: object) -> str:
        if value is None or isinstance(value, bool | int | float | str | bytes):
            return repr(value)
        if id(value) not in self._known:
            self._known[id(value)] = value, "itself"  # for a value that refers back to itself
            self._known[id(value)] = value, digest(self._described(value))
        return self._known[id(value)][1]

    def _described(self, value: Any) -> object:
        if isinstance(value, FunctionType):
            return self._of_function(value)
        if isinstance(value, type):
            return self._of_class(value)
        if isinstance(value, ModuleType):
            if self._is_own(vars(value)) and vars(value).get("__file__"):
                self._read(value.__file__ or "")
            return value.__name__
        if hasattr(type(value), "__array__"):
            array = value.detach().cpu().double().numpy() if hasattr(value, "detach") else value.__array__()
            return content_hash(str(array.tolist()).encode() if array.dtype == object else array.tobytes())
        if isinstance(value, Mapping):
            return [(self._hash(key), self._hash(one)) for key, one in value.items()]
        if isinstance(value, list | tuple | set | frozenset):
            hashes = list(map(self._hash, value))
            return hashes if isinstance(value, list | tuple) else sorted(hashes)
        return self._of_object(value)

    def _of_object(self, value: Any) -> object:
        """A library's object counts by its attributes only if it is called, as a loss is. A logger's would change."""
        if isinstance(value, partial):
            return self._hash((value.func, value.args, value.keywords))
        places = "__wrapped__", "__func__", "fget", "func"
        wrapped = [self._hash(one) for place in places if callable(one := _attribute(value, place))]
        is_data = is_dataclass(value) or type(value).__name__.endswith("Namespace")
        if not isinstance(value, Enum) and (is_data or callable(value) or self._is_own(_module_of(type(value)))):
            held = {name: one for name, one in attributes_of(value).items() if not name.startswith("__")}
            return self._hash(type(value)), _attribute(value, "__name__", str), self._hash(held), wrapped
        return self._hash(type(value)), re.sub(r"0x[0-9a-fA-F]+", "", repr(value)), wrapped

    def _of_class(self, kind: type) -> object:
        if not self._is_own(module := _module_of(kind)):
            return kind.__qualname__
        if module.get("__file__"):
            self._read(module["__file__"])
        members = {name: one for name, one in vars(kind).items() if not name.startswith("__") or isfunction(one)}
        return kind.__name__, self._hash(kind.__bases__), self._hash(members)

    def _of_function(self, function: FunctionType) -> object:
        code, module = function.__code__, function.__globals__
        facts = [function.__name__, self._hash(_attribute(function, "__wrapped__"))]
        is_generated = "__file__" in module and code.co_filename.startswith("<")  # as a dataclass's methods are
        if is_generated or not self._is_own(module):
            return facts
        source = self._read(code.co_filename)
        # A file may have been edited since it was imported, and code that was typed at a prompt has no text.
        is_as_written = source.tree.body and ("__file__" not in module or _bytecode(code) in source.bytecodes)
        facts += [] if is_as_written and code.co_name != "<lambda>" else [_bytecode(code)]
        facts += [self._hash((function.__defaults__, function.__kwdefaults__))]
        return facts, [(name, self._hash(value)) for name, value in values_read(function, self._is_own)]

    def _read(self, name: str) -> _Source:
        if name not in self._sources:
            self._sources[name] = _Source(name)
            for file in imported_files(self._sources[name].tree, Path(name), self._package):
                self._read(file)
        return self._sources[name]

    def _is_own(self, module: Mapping[str, Any]) -> bool:
        return is_own(module.get("__name__") or "", module.get("__file__"), self._package)


def _module_of(kind: type) -> Mapping[str, Any]:
    return getattr(sys.modules.get(kind.__module__), "__dict__", {"__name__": kind.__module__})


def _attribute(value: object, name: str, kind: type = object) -> Any:
    """None if the value has no such attribute of this kind. A config object may raise anything for an unknown name."""
    with suppress(Exception):
        return found if isinstance(found := getattr(value, name), kind) else None


def _bytecode(code: CodeType) -> str:
    """A hash of what a function does, wherever in its file it stands."""

    def spelt(constant: object) -> object:
        if isinstance(constant, CodeType):
            return _bytecode(constant)
        return sorted(map(repr, constant)) if isinstance(constant, frozenset) else repr(constant)

    return digest(code.co_name, code.co_code.hex(), code.co_names, list(map(spelt, code.co_consts)))
