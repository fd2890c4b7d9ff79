"""The guard, which checks that a step or a function would do again what it did when traced.

A function does the same again if nothing that it can reach has changed. So before it runs, the
guard takes a snapshot of its closures and defaults, and of the globals and attributes that its code
names. Data that no code names is not looked at, and the insides of minigrad's and NumPy's functions
are trusted. The snapshot is compared after the traced step, and before each later call.
"""

from __future__ import annotations

import builtins
import functools
import pickle
import sys
import types
from collections.abc import Iterable, Mapping, Set
from typing import Any, NamedTuple

import numpy as np

from ..autograd.arrays import StandIn
from ..autograd.core import Node, Primitive
from ..autograd.tensor import Tensor
from ..autograd.versions import Version
from ..nn.module import CONTAINERS as MODULE_CONTAINERS, Module, Parameter, found_in
from ..optim import Optimizer
from . import introspection
from .introspection import (
    COMPILED_FUNCTIONS,
    CONTAINERS,
    FINDS_ATTRIBUTES,
    GENERATORS,
    HAS_EFFECTS,
    IMMUTABLE,
    MAKES_TEXT,
    READS_ANY,
    TRANSPARENT,
    WRAPPERS,
    is_in_c,
    is_trusted,
)
from .snapshot import Snapshot

# The guard gives up on a step that names more than this, since watching takes time at every call.
MAX_OBJECTS, MAX_MEMBERS, MAX_BYTES = 10_000, 1_000_000, 1 << 24


class Unwatched:
    """The base class of the compiler's own objects, such as its caches, which the guard skips."""


class _CannotWatch(Exception):
    """The message says why. It continues the sentence "It can reach <name>, ..."."""

    def __init__(self, why: str = "whose effects or state cannot be seen") -> None:
        super().__init__(why)


class _Namespace(NamedTuple):
    """The attributes of an object, a class or a module."""

    entries: Mapping[str, Any]
    label: str  # the path to it from the user's code, as in "model.config"
    followed: set[str]  # the names whose values are watched, or need not be
    is_library: bool = False  # a trusted module, in which only the named entries matter


class Guard:
    """Watches all that a function can reach. `change` tells whether any of it has changed."""

    def __init__(self, function: object) -> None:
        self.obstacle: str | None = None  # why the code cannot be watched; it completes "It ..."
        # The tensors that were reached, with their nodes. Weights are apart, as training changes
        # them.
        self.weights: dict[Tensor, Node] = {}
        self.tensors: dict[Tensor, Node] = {}

        self._snapshot = Snapshot()
        self._names: set[str] = set()  # the attributes that occur in the code that has been reached
        self._library_names: set[str] = set()  # those used only on a trusted module, as `mg.log`
        self._namespaces: list[_Namespace] = []
        self._records: list[_Namespace] = []  # of objects whose `==` reads every attribute
        self._seen: dict[int, Any] = {}  # Each is kept, so that no other object gets its id.
        self._classes: dict[type, _Namespace] = {}
        self._searched: set[int] = set()  # the ids of classes and modules that are watched whole
        self._pending: list[tuple[str, Any]] = []  # the objects to visit, each after its label
        self._label, self._bytes = "", 0
        self.add(function)

    def change(self) -> str | None:
        """What has changed since it was first seen, in words; or None."""
        for tensor, node in self.tensors.items():
            if tensor.node is not node:
                return _words_for(tensor)
        return self._snapshot.change()

    def changed_weight(self) -> str | None:
        changed = (tensor for tensor, node in self.weights.items() if tensor.node is not node)
        return next(map(_words_for, changed), None)

    @property
    def may_read_names(self) -> bool:
        return "name" in self._names

    def has_seen(self, value: object) -> bool:
        return id(value) in self._seen

    def finish(self, owner: object | None) -> None:
        """Drop all that `change` does not need, so as to keep no old weights alive.

        `owner` is the module or optimiser that will hold this guard, and so is held weakly.
        """
        for each in (self.weights, self._seen, self._namespaces, self._records, self._classes):
            each.clear()
        if owner is not None:
            self._snapshot.hold_weakly(owner)

    # Finding all that can be reached

    def add(self, value: object) -> None:
        """Watch all that a function can reach. The tracer calls this before each `forward` runs."""
        if type(value) is tuple:
            for each in value:
                self.add(each)
            return
        named = value.__self__ if isinstance(value, types.MethodType) else value
        self._pending.append((getattr(named, "__name__", type(named).__name__), value))
        self._search()

    def add_members(self, module: Module) -> None:
        """Watch which parameters and modules a module holds, as `parameters()` finds them."""
        if id(module) in self._searched:
            return
        self._searched.add(id(module))
        entries, label = vars(module), f"a member of {type(module).__name__}"
        self._snapshot.member_types.add(entries.values(), label)
        self._pending.append((type(module).__name__, module))
        for name, value in entries.items():
            is_container = isinstance(value, MODULE_CONTAINERS)
            if is_container or isinstance(value, Module | Parameter):
                self._snapshot.entries.add(entries, name, label)
            if is_container and not _members_of(value):  # It may be a log, free to grow.
                self._snapshot.add_reader(functools.partial(_members_of, value), label)
            elif is_container or isinstance(value, Parameter):
                self._pending.append((name, value))
        self._search()

    def add_what_is_only_read(self) -> None:
        """Also watch the attributes that formatting and `==` read without naming them.

        The code cannot change those, so they matter only from one call to the next.
        """
        if self.may_read_names:
            for tensor in (*self.weights, *self.tensors):
                self._snapshot.attributes.add(tensor, "name", "a tensor's name")
        if not self._names.isdisjoint(READS_ANY):
            self._names.add("getattr")
        if makes_text := not self._names.isdisjoint(MAKES_TEXT):
            self._names |= introspection.TEXT_METHODS
        if makes_text or introspection.COMPARES in self._names:
            for record in self._records:  # The list grows as it is read.
                self._follow(record, record.entries.keys())
                self._search()
        self._search()

    def _search(self) -> None:
        """Visit objects and follow names in turn, until nothing new is reached."""
        try:
            self._follow_names()
            while self._pending and not self.obstacle:
                self._visit_pending()
                self._follow_names()
        except _CannotWatch as error:
            self.obstacle = f"can reach {self._label}, {error}. Keep that out of its code"
            if "random" in self._label:
                self.obstacle += ", or draw with mg.rand and mg.randn"
        if {"node", "value"} <= self._names:
            self.obstacle = "may read `.node.value`, which is internal. Use t.numpy()"

    def _visit_pending(self) -> None:
        while self._pending:
            self._label, value = self._pending.pop()
            if id(value) not in self._seen and type(value) not in IMMUTABLE:
                self._seen[id(value)] = value
                self._visit(value)
                if len(self._seen) > MAX_OBJECTS or len(self._snapshot.members.held) > MAX_MEMBERS:
                    raise _CannotWatch("which is too large to watch")

    def _follow_names(self) -> None:
        """Code may use a name on any object, so each is looked up in every namespace."""
        finds_all = not self._names.isdisjoint(FINDS_ATTRIBUTES)
        for namespace in self._namespaces:
            self._follow(namespace, self._names)
            if namespace.is_library:
                self._follow(namespace, self._library_names)
            elif finds_all:
                self._follow(namespace, {x for x in namespace.entries if not x.startswith("__")})

    def _follow(self, namespace: _Namespace, names: Set[str]) -> None:
        """Watch which object each of these entries is, and look into it."""
        entries, label, followed, _ = namespace
        for name in (entries.keys() & names) - followed:
            followed.add(name)
            self._pending.append((f"{label}.{name}", entries[name]))
            snapshot = self._snapshot
            places = snapshot.entries if isinstance(entries, dict) else snapshot.class_entries
            places.add(entries, name, f"the attribute {label}.{name}")

    def _reach(self, values: Iterable[Any]) -> None:
        self._pending += [(self._label, x) for x in values if type(x) not in IMMUTABLE]

    def _add_namespace(
        self, entries: Mapping[str, Any], always: Set[str], never: Set[str] = frozenset()
    ) -> _Namespace:
        """Watch a namespace: the names in `always` now, and others when code is found to use them.

        The names in `never` are not watched at all.
        """
        self._snapshot.add_names(entries, f"an attribute of {self._label}")
        self._namespaces.append(namespace := _Namespace(entries, self._label, set(never)))
        self._follow(namespace, always)
        return namespace

    # Each kind of object

    def _visit(self, value: Any) -> None:
        if isinstance(value, StandIn):
            self._reach([value.array])
        elif isinstance(value, Tensor):
            if isinstance(value.node, Version):
                self.weights[value] = value.node
            else:
                self.tensors[value] = value.node
            if hasattr(value, "__dict__"):  # It is of a user's subclass.
                self._visit_attributes(value)
        elif isinstance(value, Primitive | np.dtype | Unwatched):
            pass
        elif type(value) in WRAPPERS:
            self._reach(getattr(value, name) for name in WRAPPERS[type(value)])
        elif type(value) in GENERATORS:
            state = functools.partial(pickle.dumps, value)
            self._snapshot.add_contents(state, f"the random generator {self._label}")
        elif isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, COMPILED_FUNCTIONS):
            self._visit_compiled_function(value)
        elif isinstance(value, types.ModuleType) and is_trusted(value.__name__):
            self._namespaces.append(_Namespace(vars(value), self._label, set(), is_library=True))
        elif isinstance(value, types.ModuleType):
            # The standard library has a module's `__getattr__` only for names that it is retiring.
            is_standard = introspection.is_standard(value.__name__)
            self._add_namespace(vars(value), set() if is_standard else {"__getattr__"})
        elif isinstance(value, type):
            self._visit_class(value)
        else:
            self._visit_instance(value)

    def _visit_function(self, function: types.FunctionType) -> None:
        code, scope = function.__code__, function.__globals__
        is_library = is_trusted(scope.get("__name__"))
        if is_library and code.co_name in HAS_EFFECTS:
            raise _CannotWatch
        # A message should name what the user wrote, not a variable inside the standard library.
        outer_label = self._label if introspection.is_standard(scope.get("__name__")) else None

        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            if (
                name == "__class__"
            ):  # This serves `super()`. The instance leads to the class anyway.
                continue
            if contents := introspection.cell_contents(cell):
                self._snapshot.attributes.add(cell, "cell_contents", f"the variable {name}")
                self._pending.append((outer_label or name, contents[0]))
            else:
                read = functools.partial(introspection.cell_contents, cell)
                self._snapshot.add_reader(read, f"the variable {name}")
        if is_library:
            return

        for part in ("__code__", "__defaults__", "__kwdefaults__"):
            self._snapshot.attributes.add(function, part, f"the function {function.__name__}")
        self._add_namespace(vars(function), set())
        self._reach([function.__defaults__, function.__kwdefaults__])
        names = introspection.names_in(code)
        self._names |= names.attributes
        for name in names.variables:
            self._snapshot.entries.add(scope, name, f"the variable {name}")
            if name not in scope:
                self._snapshot.entries.add(vars(builtins), name, f"the variable {name}")
            self._pending.append((outer_label or name, scope.get(name, vars(builtins).get(name))))
        for name, attribute in names.dotted:
            owner = scope.get(name)
            is_of_library = isinstance(owner, types.ModuleType) and is_trusted(owner.__name__)
            is_plain = is_of_library and attribute not in FINDS_ATTRIBUTES
            (self._library_names if is_plain else self._names).add(attribute)

    def _visit_compiled_function(self, function: Any) -> None:
        name, owner = function.__name__, getattr(function, "__self__", None)
        self._names.add(name)  # The code may know `getattr` by another name.
        if not isinstance(owner, types.NoneType | types.ModuleType):
            self._reach([owner])  # It is a method, as `log.append` is.
        elif not hasattr(function, "__objclass__"):
            is_in_numpy = vars(np).get(name) is function
            module = "numpy" if is_in_numpy else getattr(function, "__module__", "")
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
            entries, is_new = vars(base), id(base) not in self._searched
            self._searched.add(id(base))
            if not is_trusted(base.__module__):
                if is_new:
                    never = introspection.harmless(base)
                    self._classes[base] = self._add_namespace(entries, set(), never)
                self._follow(self._classes[base], always)
            elif is_new and base.__module__.startswith("minigrad"):
                # Someone may patch a method, or what that calls.
                self._snapshot.add_library(entries)
                if id(module := sys.modules[base.__module__]) not in self._searched:
                    self._searched.add(id(module))
                    self._snapshot.add_library(vars(module))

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
            read_bytes = functools.partial(_bytes_of, value)
            self._snapshot.add_contents(read_bytes, f"the array {self._label}")
        elif isinstance(value, CONTAINERS):
            for members in [value, value.values()] if isinstance(value, dict) else [value]:
                if not isinstance(value, tuple | frozenset):
                    self._snapshot.members.add(members, f"the {kind.__name__} {self._label}")
                if not set(map(type, members)) <= IMMUTABLE:  # A vocabulary is passed over quickly.
                    self._reach(members)

    def _visit_attributes(self, value: Any) -> None:
        kind: type = type(value)
        always, label = introspection.used_implicitly(kind), f"an attribute of {self._label}"
        self._watch_bases(kind, always)
        namespaces = []
        if hasattr(value, "__dict__"):
            self._snapshot.attributes.add(value, "__class__", label)
            self._snapshot.attributes.add(value, "__dict__", label)
            # An optimiser tells the tracer itself when its state is used.
            never = {"state"} if isinstance(value, Optimizer) else set()
            namespaces.append(self._add_namespace(vars(value), always, never))
        if slots := introspection.slots(kind):
            read = functools.partial(introspection.slot_contents, value, slots)
            self._snapshot.add_reader(read, label)
            namespaces.append(self._add_namespace(dict(zip(slots, read())), always))
        for namespace in namespaces:
            if introspection.is_record(kind):
                self._records.append(namespace)
            elif introspection.has_standard_base(kind):  # Its methods may read any of them.
                self._follow(namespace, namespace.entries.keys())
            elif isinstance(value, Module):  # A cell's dtype is that of its first parameter.
                own = {x for x, each in namespace.entries.items() if isinstance(each, Parameter)}
                self._follow(namespace, own)


def _words_for(tensor: Tensor) -> str:
    return f"the tensor {tensor.name}" if tensor.name else "a tensor"


def _members_of(container: Any) -> list[Any]:
    return [member for _, member in found_in("", container)] if container else []


def _bytes_of(array: np.ndarray) -> bytes:
    return f"{array.shape}{array.dtype.str}".encode() + array.tobytes()
