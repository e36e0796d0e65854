"""Finds the values that a function reads from outside itself, without calling it."""

import dis
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

IsOwn = Callable[[Mapping[str, Any]], bool]  # given a module's variables, whether it is the user's


def values_read(function: FunctionType, is_own: IsOwn) -> Iterator[tuple[str, object]]:
    """Its global, enclosing and environment variables, by name. Of `args.rate` or `cfg["rate"]`, only that part."""
    enclosing = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the variable has no value yet
            enclosing[name] = cell.cell_contents
    scopes = {"LOAD_GLOBAL": function.__globals__, "LOAD_NAME": function.__globals__, "LOAD_DEREF": enclosing}
    for code in with_inner(function.__code__):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for at, step in enumerate(steps):
            if step.opname in scopes and step.argval in scopes[step.opname] and not step.argval.startswith("__"):
                value = _part_read(scopes[step.opname][step.argval], steps[at + 1 :], is_own)
                yield step.argval, None if value is os.environ else value
        if {"environ", "getenv"} & set(code.co_names):
            yield from ((name, value) for name, value in sorted(os.environ.items()) if name in code.co_consts)


def with_inner(code: CodeType) -> Iterator[CodeType]:
    """This code, and that of every function, class and comprehension within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_inner(constant)


def attributes_of(value: object) -> dict[str, Any]:
    """What an object holds, in its dict and in its slots."""
    slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()) if hasattr(value, name)]
    return {**getattr(value, "__dict__", {}), **{name: getattr(value, name) for name in slots}}


def _part_read(value: Any, following: Sequence[dis.Instruction], is_own: IsOwn) -> object:
    """Follow the attributes and constant keys that the next instructions take from the value."""
    if len(following) < 2 or isinstance(value, type) or (isinstance(value, ModuleType) and not is_own(vars(value))):
        return value
    step, after = following[:2]
    if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
        is_key = isinstance(value, dict) and not hasattr(type(value), step.argval)  # as in a yacs config
        if step.argval in (members := {**(value if is_key else {}), **attributes_of(value)}):
            return _part_read(members[step.argval], following[1:], is_own)
    is_subscript = after.opname == "BINARY_SUBSCR" or after.argrepr == "[]"  # the second from Python 3.14
    if step.opname == "LOAD_CONST" and is_subscript and isinstance(value, dict) and isinstance(step.argval, str):
        return _part_read(value.get(step.argval), following[2:], is_own)
    return value
