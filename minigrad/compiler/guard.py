"""The guard: it vouches that a step would do again what it did when it was traced.

A function does the same again if nothing that it can reach has changed. So the guard notes all of
that before the step runs: closures, defaults, and the globals and attributes that the code names.
Data that no code names is not looked at. The same notes serve between one step and the next, and
between one call and the next.
"""

from __future__ import annotations

import builtins
import collections
import dataclasses
import functools
import itertools
import operator
import pickle
import random
import sys
import types
from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any, NamedTuple

import numpy as np

from ..autograd.core import Node, Primitive
from ..autograd.tensor import Tensor
from ..autograd.versions import Version
from . import introspection
from .introspection import CONTAINERS, IMMUTABLE, TRANSPARENT, is_in_c, is_trusted

# The guard gives up on a step that names more than this, since watching takes time at every call.
MAX_OBJECTS, MAX_MEMBERS, MAX_BYTES = 10_000, 1_000_000, 1 << 24

GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
COMPILED_FUNCTIONS: tuple[type, ...] = (types.BuiltinFunctionType, np.ufunc, type(np.sum))
COMPILED_FUNCTIONS += (types.MethodDescriptorType, types.WrapperDescriptorType)
# Objects that only hold others, each with the attributes in which it does.
WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    types.MemberDescriptorType: (),  # a slot, whose value is found in the instance
    type(collections.namedtuple("Pair", "field").field): (),  # type: ignore[attr-defined]
}

# The functions of trusted packages that reach outside, or that read a tensor unseen by the tracer.
HAS_EFFECTS = {
    "eval",
    "exec",
    "globals",
    "__import__",
    "input",
    "open",
    "print",
    "id",
    "breakpoint",
}
HAS_EFFECTS |= {"load", "loadtxt", "genfromtxt", "fromfile", "memmap", "datetime64"}
HAS_EFFECTS |= {"save", "savez", "savetxt", "tofile", "draw", "history", "explain_nan"}
# With one of these, code can get at any attribute, so all of them are watched.
FINDS_ATTRIBUTES = {"getattr", "setattr", "delattr", "vars", "__dict__", "__getattribute__"}
FINDS_ATTRIBUTES |= {"__getstate__", "__reduce__", "__reduce_ex__", introspection.MATCHES}
FINDS_ATTRIBUTES |= {"attrgetter", "methodcaller"}
FINDS_ATTRIBUTES |= {"modules", "parameters", "named_parameters", "state_dict"}
# With one of these, code can only look at attributes that it does not name, as "{0.a.b}" does. That
# changes nothing within a call, but the step has to be traced again at the next.
LOOKS_AT_ATTRIBUTES = {"format", "format_map", "repr", "str", "ascii", "hasattr", "dir"}
LOOKS_AT_ATTRIBUTES |= {"__format__", "__repr__", "__str__", "__mod__", introspection.FORMATS}

_END = object()  # follows what each reader gave, so that no member can move on to the next unseen
_CODE = operator.attrgetter("__code__", "__defaults__", "__kwdefaults__")
_CLASS_AND_DICT = operator.attrgetter("__class__", "__dict__")


class Unwatched:
    """The base of the compiler's own objects, which a step may reach but which never affect it."""


class _CannotWatch(Exception):
    """The message says why, and goes on from the name of what was reached."""

    def __init__(self, why: str = "whose effects or state cannot be seen") -> None:
        super().__init__(why)


class _Namespace(NamedTuple):
    """The attributes of an object, a class or a module."""

    entries: Mapping[str, Any]
    followed: set[str]  # those whose values are watched too
    is_library: bool  # a module of NumPy or minigrad, whose other entries are of no concern


class Guard:
    def __init__(self, step: object) -> None:
        self.obstacle: str | None = None  # why it cannot vouch at all; it goes on from "the step"
        # The tensors that it has reached, with their nodes. Only weights may get new ones later.
        self.weights: dict[Tensor, Node | None] = {}
        self.tensors: dict[Tensor, Node | None] = {}

        # Each reader gives the objects that something holds now, to compare by identity.
        self._readers: list[Callable[[], Iterable[Any]]] = []
        self._held: list[Any] = []
        self._labels: list[str] = []  # what each reader reads, for messages
        # Arrays and random generators hold no objects, so their bytes are compared.
        self._contents: list[tuple[Callable[[], bytes], bytes, str]] = []

        self._names: set[str] = set()  # all that occur in the users' code that has been reached
        self._namespaces: list[_Namespace] = []
        self._records: list[_Namespace] = []  # of objects whose `==` reads every attribute
        self._seen: dict[int, Any] = {}
        self._libraries: set[int] = set()  # the trusted classes and modules that are watched
        self._pending: list[tuple[str, Any]] = []  # to visit, each with the name that led to it
        self._label, self._bytes = "", 0
        self.add(step)

    def change(self) -> str | None:
        """What has changed since it was first seen, in words; or None."""
        now: list[Any] = []
        for read in self._readers:
            now += read()
            now.append(_END)
        if not all(map(operator.is_, self._held, now)):
            first = [*map(operator.is_, self._held, now)].index(False)
            return self._labels[sum(each is _END for each in self._held[:first])]
        for read_bytes, before, label in self._contents:
            if read_bytes() != before:
                return label
        for tensor, node in itertools.chain(self.tensors.items(), self.weights.items()):
            if node and tensor.node is not node:
                return f"the tensor {tensor.name}" if tensor.name else "a tensor"
        return None

    def forget_weights_values(self) -> None:
        """From now on, training is no change."""
        self.weights = dict.fromkeys(self.weights)

    def can_serve_later_calls(self) -> bool:
        """Whether it watches all that the step may have read, and keeps no graph alive."""
        if not self._names.isdisjoint(LOOKS_AT_ATTRIBUTES):
            return False
        for entries, followed, _ in self._records if introspection.COMPARES in self._names else ():
            if any(type(entries[name]) not in IMMUTABLE for name in entries.keys() - followed):
                return False
        return not any(isinstance(each, Tensor) and each.node.inputs for each in self._held)

    # Finding all that can be reached

    def add(self, function: object) -> None:
        """Watch all that a function can reach. The tracer calls this before each `forward` runs."""
        if self.obstacle:
            return
        self._pending.append((getattr(function, "__name__", "its closure"), function))
        try:
            while self._pending:
                self._visit_pending()
                self._follow_names()
        except _CannotWatch as error:
            self.obstacle = f"can reach {self._label}, {error}. Keep that out of its code"
        if {"node", "value"} <= self._names:
            self.obstacle = "may read `.node.value`, which is internal. Use t.numpy()"

    def _visit_pending(self) -> None:
        while self._pending:
            self._label, value = self._pending.pop()
            if id(value) not in self._seen:
                self._seen[id(value)] = value  # It is kept, so that no other object gets its id.
                self._visit(value)
                if len(self._seen) > MAX_OBJECTS or len(self._held) > MAX_MEMBERS:
                    raise _CannotWatch("which is too large to watch")

    def _follow_names(self) -> None:
        """Code may use a name on any object, so each is looked up in every namespace."""
        finds_all = not self._names.isdisjoint(FINDS_ATTRIBUTES)
        for namespace in self._namespaces:
            self._follow(namespace, self._names)
            if finds_all and not namespace.is_library:
                self._follow(namespace, {x for x in namespace.entries if not x.startswith("__")})

    def _follow(self, namespace: _Namespace, names: Set[str]) -> None:
        entries, followed, is_library = namespace
        if new := (entries.keys() & names) - followed:
            followed |= new
            self._pending += [(x, entries[x]) for x in new if type(entries[x]) not in IMMUTABLE]
            if is_library:  # Someone may patch `mg.tanh` between calls.
                self._watch(functools.partial(map, entries.get, new), "a library's function")

    def _reach(self, values: Iterable[Any]) -> None:
        self._pending += [(self._label, x) for x in values if type(x) not in IMMUTABLE]

    def _watch(self, read: Callable[[], Iterable[Any]], label: str) -> None:
        self._readers.append(read)
        self._labels.append(label)
        self._held += read()
        self._held.append(_END)

    def _watch_namespace(self, entries: Mapping[str, Any], always: Set[str]) -> _Namespace:
        """Watch which object each entry is. Look into these now, and into others once named."""
        self._watch(entries.keys, f"an attribute of {self._label}")
        self._watch(entries.values, f"an attribute of {self._label}")
        self._namespaces.append(namespace := _Namespace(entries, set(), False))
        self._follow(namespace, always)
        return namespace

    # Each kind of object

    def _visit(self, value: Any) -> None:
        if isinstance(value, Tensor):
            (self.weights if isinstance(value.node, Version) else self.tensors)[value] = value.node
            if hasattr(value, "__dict__"):  # It is of a user's subclass.
                self._visit_attributes(value)
        elif isinstance(value, Primitive | np.dtype | Unwatched):
            pass
        elif type(value) in WRAPPERS:
            self._reach(getattr(value, name) for name in WRAPPERS[type(value)])
        elif type(value) in GENERATORS:
            self._watch_contents(functools.partial(pickle.dumps, value), "the random generator")
        elif isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, COMPILED_FUNCTIONS):
            self._visit_compiled_function(value)
        elif isinstance(value, types.ModuleType) and is_trusted(value.__name__):
            self._namespaces.append(_Namespace(vars(value), set(), True))
        elif isinstance(value, types.ModuleType):
            self._watch_namespace(vars(value), {"__getattr__"})
        elif isinstance(value, type):
            self._visit_class(value)
        else:
            self._visit_instance(value)

    def _visit_function(self, function: types.FunctionType) -> None:
        code, is_library = function.__code__, is_trusted(function.__globals__.get("__name__"))
        if is_library and code.co_name in HAS_EFFECTS:
            raise _CannotWatch
        self._watch(functools.partial(_CODE, function), f"the function {function.__name__}")
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            if name != "__class__":  # That is for `super()`, and is reached through the instance.
                self._visit_variable(name, functools.partial(introspection.cell_contents, cell))
        if is_library:
            return
        names, global_names = introspection.names_in(code)
        self._names |= names
        self._watch_namespace(vars(function), set())
        self._reach([function.__defaults__, function.__kwdefaults__])
        scopes = collections.ChainMap(function.__globals__, vars(builtins))
        for name in global_names:
            self._visit_variable(name, functools.partial(map, scopes.get, [name]))

    def _visit_variable(self, name: str, read: Callable[[], Iterable[Any]]) -> None:
        self._watch(read, f"the variable {name}")
        self._pending += [(name, value) for value in read() if type(value) not in IMMUTABLE]

    def _visit_compiled_function(self, function: Any) -> None:
        name, owner = function.__name__, getattr(function, "__self__", None)
        self._names.add(name)  # The code may know `getattr` by another name.
        if not isinstance(owner, types.NoneType | types.ModuleType):
            self._reach([owner])  # It is a method, as `log.append` is.
        elif not hasattr(function, "__objclass__"):
            module = (
                "numpy" if vars(np).get(name) is function else getattr(function, "__module__", "")
            )
            if name in HAS_EFFECTS or not is_trusted(module):
                raise _CannotWatch

    def _visit_class(self, kind: type) -> None:
        """The step may call a class, or use it as it would an instance."""
        if is_in_c(kind):
            is_known = kind in WRAPPERS or kind in TRANSPARENT or is_trusted(kind.__module__)
            if kind.__name__ in HAS_EFFECTS or not is_known:
                raise _CannotWatch
            self._names.add(kind.__name__)
        self._watch_bases(kind, introspection.used_implicitly(kind) | introspection.CONSTRUCTORS)
        metaclass: type = type(kind)
        self._watch_bases(metaclass, introspection.used_implicitly(metaclass))

    def _watch_bases(self, kind: type, always: Set[str]) -> None:
        for base in introspection.python_bases(kind):
            if is_trusted(base.__module__):  # Someone may patch a method, or what that calls.
                for entries in (base, sys.modules[base.__module__]):
                    if id(entries) not in self._libraries:
                        self._libraries.add(id(entries))
                        self._watch(vars(entries).values, "a library's function")
            else:
                self._watch_namespace(vars(base), always - introspection.generated_methods(base))

    def _visit_instance(self, value: Any) -> None:
        kind: type = type(value)
        if introspection.hides_state(kind):
            raise _CannotWatch
        self._visit_attributes(value)
        if isinstance(value, np.ndarray):
            self._bytes += value.nbytes
            if self._bytes > MAX_BYTES:
                raise _CannotWatch(f"an array of over {MAX_BYTES >> 20} MB; a tensor may be larger")
            if value.dtype.hasobject:
                raise _CannotWatch
            self._watch_contents(functools.partial(_bytes_of, value), "the array")
        elif isinstance(value, CONTAINERS):
            readers = (
                [value.__iter__, value.values] if isinstance(value, dict) else [value.__iter__]
            )
            for read in readers:
                self._watch(read, f"the {kind.__name__} {self._label}")
                if not set(map(type, read())) <= IMMUTABLE:  # A vocabulary is passed over quickly.
                    self._reach(read())

    def _visit_attributes(self, value: Any) -> None:
        kind: type = type(value)
        always = introspection.used_implicitly(kind)
        self._watch_bases(kind, always)
        namespaces = []
        if hasattr(value, "__dict__"):
            self._watch(functools.partial(_CLASS_AND_DICT, value), f"an attribute of {self._label}")
            namespaces.append(self._watch_namespace(vars(value), always))
        if slots := introspection.slots(kind):
            read = functools.partial(introspection.slot_contents, value, slots)
            self._watch(read, f"an attribute of {self._label}")
            namespaces.append(self._watch_namespace(dict(zip(slots, read())), always))
        if dataclasses.is_dataclass(kind) or isinstance(value, types.SimpleNamespace):
            self._records += namespaces

    def _watch_contents(self, read: Callable[[], bytes], kind: str) -> None:
        self._contents.append((read, read(), f"{kind} {self._label}"))


def _bytes_of(array: np.ndarray) -> bytes:
    return f"{array.shape}{array.dtype.str}".encode() + array.tobytes()
