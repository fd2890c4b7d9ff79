"""What the guard needs to know about Python's code and classes."""

from __future__ import annotations

import argparse
import collections
import dataclasses
import dis
import functools
import inspect
import os
import random
import sys
import types
from typing import Any, NamedTuple

import numpy as np

from ..nn import Cell, Module
from ..optim import Optimizer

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

STANDARD_FOLDER = os.path.dirname(argparse.__file__)

CONSTRUCTORS = frozenset({"__init__", "__new__", "__post_init__"})
# The methods that Python calls without their being named, as `a + b` calls `__add__`.
SPECIAL = {x for kind in (np.ndarray, dict, int, property) for x in dir(kind) if x[:2] == "__"}
SPECIAL |= {"__call__", "__getattr__", "__next__", "__missing__", "__enter__", "__exit__"}
SPECIAL -= {*CONSTRUCTORS, "__repr__", "__str__", "__format__", "__getstate__", "__setstate__"}
SPECIAL -= {"__doc__", "__init_subclass__", "__subclasshook__", "__reduce__", "__reduce_ex__"}

TEXT_METHODS = {"__repr__", "__str__", "__format__"}
# The attributes that minigrad's own code may read on any module or optimiser.
OWN_ATTRIBUTES = {"training", "state_names", "input_size", "hidden_size", "params"}
OWN_ATTRIBUTES |= {"_mg_backend", "_mg_dtype", "_mg_name"}

# Among the names in some code, these stand for syntax that reads attributes without naming them.
FORMATS, COMPARES, MATCHES = "f'' or %", "== or in", "match"

GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
COMPILED_FUNCTIONS: tuple[type, ...] = (types.BuiltinFunctionType, np.ufunc, type(np.sum))
COMPILED_FUNCTIONS += (types.MethodDescriptorType, types.WrapperDescriptorType)
# Objects that only hold other objects, each with the attributes that hold them.
WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    functools.cached_property: ("func",),
    property: ("fget", "fset", "fdel"),
    types.MemberDescriptorType: (),  # a slot, whose value is found in the instance
    type(collections.namedtuple("Pair", "field").field): (),  # type: ignore[attr-defined]
}

# The functions of trusted packages that have side effects, or read a tensor unseen by the tracer.
HAS_EFFECTS = {"eval", "exec", "globals", "__import__", "id", "breakpoint"}
HAS_EFFECTS |= {"input", "open", "print", "equations"}
HAS_EFFECTS |= {"load", "loadtxt", "genfromtxt", "fromfile", "memmap", "datetime64"}
HAS_EFFECTS |= {"save", "savez", "savetxt", "tofile", "draw", "history", "explain_nan"}
# Code that uses one of these can get at any attribute, so all attributes are watched.
FINDS_ATTRIBUTES = {"getattr", "setattr", "delattr", "vars", "__dict__", "__getattribute__"}
FINDS_ATTRIBUTES |= {"__getstate__", "__reduce__", "__reduce_ex__", MATCHES}
FINDS_ATTRIBUTES |= {"attrgetter", "methodcaller"}
# With one of these, code can read attributes that it does not name, as "{0.a.b}" does, but cannot
# change them. That matters only from one call to the next.
READS_ANY = {"format", "format_map", "hasattr", "dir"}
MAKES_TEXT = {"repr", "str", "ascii", "__mod__", FORMATS, *READS_ANY, *TEXT_METHODS}


@functools.lru_cache(1024)
def is_trusted(module: object) -> bool:
    is_in_package = isinstance(module, str) and module.partition(".")[0] in TRUSTED
    return is_in_package and not str(module).startswith("numpy.random")


def is_standard(module: object) -> bool:
    """Whether this is the name of a module of Python's standard library that is not trusted."""
    package = str(module).partition(".")[0]
    if package not in sys.stdlib_module_names or is_trusted(module):
        return False
    # A user's own file may have the name of such a module.
    path = getattr(sys.modules.get(package), "__file__", None)
    return path is None or path.startswith(STANDARD_FOLDER)


@functools.lru_cache(1024)
def has_standard_base(kind: type) -> bool:
    """Whether it has special methods from the standard library, which the guard does not read."""
    bases = [base for base in python_bases(kind) if is_standard(base.__module__)]
    return any(not SPECIAL.isdisjoint(_methods(base)) for base in bases)


def _methods(kind: type) -> list[str]:
    return [name for name, member in vars(kind).items() if inspect.isfunction(member)]


def is_record(kind: type) -> bool:
    """Whether `==` and `repr` go through all of an instance's attributes."""
    is_namespace = issubclass(kind, types.SimpleNamespace | argparse.Namespace)
    return is_namespace or dataclasses.is_dataclass(kind)


@functools.lru_cache(1024)
def is_in_c(kind: type) -> bool:
    """Whether a class is implemented in C."""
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
    so a step that only names a model does not reach all that its `forward` does. Nor does naming an
    optimiser reach its rate, which each `step` reads anew.
    """
    names = SPECIAL | OWN_ATTRIBUTES if issubclass(kind, Module | Optimizer) else set(SPECIAL)
    for base in python_bases(kind):
        is_left_out = base in (Module, Cell) or issubclass(base, Optimizer)
        if is_trusted(base.__module__) and not is_left_out:
            for name, member in vars(base).items():
                function = getattr(member, "fget", member)
                if inspect.isfunction(function) and name not in CONSTRUCTORS:
                    names |= {name, *names_in(inspect.unwrap(function).__code__).attributes}
    return frozenset(names)


@functools.lru_cache(1024)
def harmless(kind: type) -> frozenset[str]:
    """The methods of a class that touch only the instance, so that their code need not be read.

    These are the special methods that come from the standard library, or that `dataclass` wrote.
    """
    special = [name for name in _methods(kind) if name in SPECIAL | TEXT_METHODS]
    if is_standard(kind.__module__):
        return frozenset(special) - {"__call__", "__getattr__", "__next__"}
    if not dataclasses.is_dataclass(kind):
        return frozenset()
    files = {x: inspect.unwrap(vars(kind)[x]).__code__.co_filename for x in special}
    return frozenset(name for name, file in files.items() if file == "<string>")


class Names(NamedTuple):
    """The names in some code, and in the functions that it defines."""

    variables: frozenset[str]  # the global variables
    dotted: frozenset[tuple[str, str]]  # a global variable and its attribute, as in `mg.log`
    attributes: frozenset[str]  # all other attribute names


@functools.lru_cache(1024)
def names_in(code: types.CodeType) -> Names:
    variables, dotted, attributes = set[str](), set[tuple[str, str]](), set[str]()
    owner = None  # the global variable that the previous instruction loaded, if any
    for instruction in dis.get_instructions(code):
        operation, name = instruction.opname, instruction.argval
        if "GLOBAL" in operation or operation == "LOAD_NAME":
            variables.add(name)
        elif operation == "IMPORT_NAME":
            variables.add("__import__")
        elif instruction.opcode in dis.hasname and owner and not instruction.is_jump_target:
            dotted.add((owner, name))
        elif instruction.opcode in dis.hasname:
            attributes.add(name)
        elif operation.startswith("FORMAT") or "MODULO" in operation or instruction.argrepr == "%":
            attributes.add(FORMATS)
        elif operation in ("COMPARE_OP", "CONTAINS_OP"):
            attributes.add(COMPARES)
        elif operation == "MATCH_CLASS":
            attributes.add(MATCHES)
        owner = name if operation == "LOAD_GLOBAL" else None
    for inner in map(names_in, filter(inspect.iscode, code.co_consts)):
        variables |= inner.variables
        dotted |= inner.dotted
        attributes |= inner.attributes
    return Names(frozenset(variables), frozenset(dotted), frozenset(attributes))
