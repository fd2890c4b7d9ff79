"""What the guard needs to know of Python's code and classes."""

from __future__ import annotations

import collections
import dataclasses
import dis
import functools
import inspect
import types
from typing import Any

import numpy as np

from ..nn import Cell, Module

IMMUTABLE: set[type] = {*np.sctypeDict.values(), bool, int, float, complex, str, bytes} - {np.void}
IMMUTABLE |= {range, slice, types.NoneType, types.EllipsisType, types.NotImplementedType}
IMMUTABLE |= {types.GetSetDescriptorType}
CONTAINERS = (list, tuple, dict, set, frozenset, collections.deque)
# The classes written in C whose instances hold nothing that Python cannot see.
TRANSPARENT = {object, np.ndarray, collections.OrderedDict, collections.defaultdict, *CONTAINERS}
TRANSPARENT |= {types.SimpleNamespace, *IMMUTABLE}

# The code of these packages keeps no state of its own, so the guard need not look into it.
TRUSTED = {"minigrad", "numpy", "builtins", "math", "_operator", "itertools", "_functools"}
TRUSTED |= {"operator", "types", "typing", "enum", "abc"}

CONSTRUCTORS = frozenset({"__init__", "__new__", "__post_init__"})
# The methods that Python calls without their being named, as `a + b` calls `__add__`.
SPECIAL = {x for kind in (np.ndarray, dict, int, property) for x in dir(kind) if x[:2] == "__"}
SPECIAL |= {"__call__", "__getattr__", "__next__", "__missing__", "__enter__", "__exit__"}
SPECIAL -= {*CONSTRUCTORS, "__repr__", "__str__", "__format__", "__getstate__", "__setstate__"}
SPECIAL -= {"__doc__", "__init_subclass__", "__reduce__", "__reduce_ex__"}

# Among the names in some code, these stand for syntax that reads attributes without naming them.
FORMATS, COMPARES, MATCHES = "f'' or %", "== or in", "match"


@functools.lru_cache(1024)
def is_trusted(module: object) -> bool:
    is_in_package = isinstance(module, str) and module.partition(".")[0] in TRUSTED
    return is_in_package and not str(module).startswith("numpy.random")


@functools.lru_cache(1024)
def is_in_c(kind: type) -> bool:
    methods = types.MethodDescriptorType | types.WrapperDescriptorType
    own = [x for x in vars(kind).values() if isinstance(x, methods) and x.__objclass__ is kind]
    return bool(own) or "__module__" not in vars(kind)


@functools.lru_cache(1024)
def hides_state(kind: type) -> bool:
    """Whether an instance keeps something in C, as an iterator or a file does."""
    return any(is_in_c(base) for base in kind.__mro__ if base not in TRANSPARENT)


@functools.lru_cache(1024)
def python_bases(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if not is_in_c(base)]


@functools.lru_cache(1024)
def slots(kind: type) -> tuple[str, ...]:
    members = [member for base in python_bases(kind) for member in vars(base).items()]
    return tuple(name for name, member in members if inspect.ismemberdescriptor(member))


def slot_contents(value: Any, names: tuple[str, ...]) -> list[Any]:
    return [getattr(value, name, None) for name in names]


def cell_contents(cell: types.CellType) -> list[Any]:
    """The value of a variable in a closure, or nothing if it has none yet."""
    try:
        return [cell.cell_contents]
    except ValueError:
        return []


@functools.lru_cache(1024)
def used_implicitly(kind: type) -> frozenset[str]:
    """The attributes of an instance that Python, or a base class from a library, may use.

    `Module` and `Cell` are left out. They tell the tracer when they call one of a user's methods,
    so a step that only names a model does not reach all that its `forward` does.
    """
    names = set(SPECIAL)
    for base in python_bases(kind):
        if is_trusted(base.__module__) and base not in (Module, Cell):
            for name, member in vars(base).items():
                function = getattr(member, "fget", member)
                if inspect.isfunction(function) and name not in CONSTRUCTORS:
                    names |= {name, *names_in(inspect.unwrap(function).__code__)[0]}
    return frozenset(names)


@functools.lru_cache(1024)
def generated_methods(kind: type) -> frozenset[str]:
    """The methods that `dataclass` wrote. They name every field, but have no effect."""
    if not dataclasses.is_dataclass(kind):
        return frozenset()
    names = (
        "__eq__",
        "__lt__",
        "__le__",
        "__gt__",
        "__ge__",
        "__hash__",
        "__setattr__",
        "__delattr__",
    )
    codes = {name: getattr(vars(kind).get(name), "__code__", None) for name in names}
    return frozenset(x for x, code in codes.items() if code and code.co_filename == "<string>")


@functools.lru_cache(1024)
def names_in(code: types.CodeType) -> tuple[frozenset[str], tuple[str, ...]]:
    """All the names in some code and in functions that it defines, and the globals among them."""
    names, global_names = set(code.co_names), []
    for instruction in dis.get_instructions(code):
        operation = instruction.opname
        if "GLOBAL" in operation or operation == "LOAD_NAME":
            global_names.append(instruction.argval)
        elif operation == "IMPORT_NAME":
            global_names.append("__import__")
        elif operation.startswith("FORMAT") or "MODULO" in operation or instruction.argrepr == "%":
            names.add(FORMATS)
        elif operation in ("COMPARE_OP", "CONTAINS_OP"):
            names.add(COMPARES)
        elif operation == "MATCH_CLASS":
            names.add(MATCHES)
    for inner in filter(inspect.iscode, code.co_consts):
        names |= names_in(inner)[0]
        global_names += names_in(inner)[1]
    return frozenset(names), tuple(dict.fromkeys(global_names))
