"""Whether one trace of a step can stand for all the steps.

A function does the same again if nothing that it can reach has changed. So the compiler takes a
snapshot of all that before and after one call: closures, defaults, and the globals and attributes
that the code names. If the two differ, or if something cannot be seen into, as an iterator or a
random generator cannot, then every step is traced and compared.
"""

from __future__ import annotations

import builtins
import collections
import contextlib
import dis
import functools
import inspect
import itertools
import operator
import sys
import types
from collections.abc import Mapping, Set
from typing import Any, NamedTuple

import numpy as np

from ..autograd.graph import Node
from ..autograd.primitive import Primitive
from ..autograd.tensor import Tensor
from ..autograd.versions import Version

MAX_OBJECTS, MAX_BYTES = 10_000, 1 << 24  # a step that reaches more is traced instead

UNCHANGING: set[type] = {*np.sctypeDict.values(), bool, int, float, complex, str, bytes} - {np.void}
UNCHANGING |= {range, slice, types.NoneType, types.EllipsisType, types.NotImplementedType}
UNCHANGING |= {types.MethodDescriptorType, types.WrapperDescriptorType, types.GetSetDescriptorType}
CONTAINERS = (list, tuple, dict, set, frozenset, collections.deque)
TRANSPARENT = {object, np.ndarray, collections.OrderedDict, collections.defaultdict, *CONTAINERS}
TRANSPARENT |= {types.SimpleNamespace, *UNCHANGING}  # the classes in C that hide nothing
COMPILED_FUNCTIONS: tuple[type, ...] = (types.BuiltinFunctionType, np.ufunc, type(np.sum))
WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    types.MemberDescriptorType: (),  # a slot, whose value is found in the instance
    type(collections.namedtuple("Pair", "field").field): (),  # type: ignore[attr-defined]
}

# The code of these packages reads and keeps no hidden state, but for these functions.
TRUSTED = {"minigrad", "numpy", "builtins", "math", "_operator", "itertools", "_functools"}
TRUSTED |= {"typing", "enum", "abc"}
UNTRUSTED = {"eval", "exec", "globals", "__import__", "input", "open", "print", "id"}
UNTRUSTED |= {"load", "loadtxt", "genfromtxt", "fromfile", "memmap", "datetime64"}

# Code that has one of these names can get at attributes that it does not name.
FINDS_ATTRIBUTES = {"getattr", "setattr", "delattr", "vars", "__dict__", "attrgetter"}
FINDS_ATTRIBUTES |= {"methodcaller", "modules", "parameters", "named_parameters", "state_dict"}
FINDS_ATTRIBUTES |= {"__getattribute__"}
READS_VALUES = {"node", "origin", "_node"}  # with these, code can get at a tensor's array unseen
CODE = operator.attrgetter("__code__", "__defaults__", "__kwdefaults__")
OWN = operator.attrgetter("__class__", "__dict__")
CONSTRUCTORS = frozenset({"__init__", "__new__", "__post_init__"})
SPECIAL = {x for kind in (np.ndarray, dict, int, property) for x in dir(kind) if x[:2] == "__"}
SPECIAL |= {"__call__", "__getattr__", "__next__", "__missing__", "__enter__", "__exit__"}


class _Hidden(Exception):
    """The step can reach something whose state cannot be seen."""

    why = "which cannot be watched"


class _TooLarge(_Hidden):
    why = f"and in all over {MAX_OBJECTS:,} objects or {MAX_BYTES >> 20} MB of arrays"


class Unwatched:
    """The base of minigrad's own objects that a step may reach, but that never affect it."""


class Snapshot:
    """All that a step can reach, at one moment."""

    def __init__(self, step: object) -> None:
        self._reached: list[Any] = [step]
        self._changeable: list[Any] = []  # cells, containers, namespaces, tensors and arrays
        self._names: set[str] = set()  # all that occur in the users' code that has been reached
        self._namespaces: list[tuple[Mapping[str, Any], set[str]]] = []  # with the names followed
        self._seen: set[int] = set()
        self._bytes, self._visiting = 0, step
        self._before: list[Any] | None = []
        self.doubt = "changes something that it can reach"  # why it may not hold
        try:
            self._walk()
        except _Hidden as error:
            name = getattr(self._visiting, "__qualname__", type(self._visiting).__name__)
            self._before, self.doubt = None, f"can reach {name}, {error.why}"
            return
        if self._names:  # or else there is no code but minigrad's, which changes nothing
            spaces = (namespace for namespace, _ in self._namespaces)
            self._changeable += [x for x in spaces if not _is_trusted(x.get("__name__"))]
            self._before = list(map(_contents, self._changeable))

    def still_holds(self) -> bool:
        now = map(_contents, self._changeable)
        return self._before is not None and all(map(_are_same, self._before, now))

    def watch(self) -> Watch | None:
        """A watch for later calls, if this call has changed nothing and all can be seen."""
        if not self.still_holds() or not self._names.isdisjoint(READS_VALUES):
            return None
        spaces = [x for x, _ in self._namespaces if not _is_trusted(x.get("__name__"))]
        held = [*self._changeable, *(x for space in spaces for x in space.values())]
        if any(isinstance(x, Tensor) and x.node.inputs for x in held):
            return None  # a watch would keep their graphs alive
        # Of NumPy and minigrad, what the code names: someone may patch `mg.tanh` between calls.
        libraries = [x for x, _ in self._namespaces if _is_trusted(x.get("__name__"))]
        named = [_Entries(each, tuple(self._names & each.keys())) for each in libraries]
        reached = [x for x in self._reached if id(x) in self._seen]
        return Watch(reached, self._changeable + spaces + named)

    def has(self, value: object) -> bool:
        """Whether something was there before the step ran, or else cannot change."""
        return type(value) in UNCHANGING or id(value) in self._seen

    def _walk(self) -> None:
        seen = self._seen
        for count, value in enumerate(self._reached, 1):  # the list grows meanwhile
            if type(value) not in UNCHANGING and id(value) not in seen:
                seen.add(id(value))
                self._visiting = value
                self._visit(value)
                if len(self._reached) > MAX_OBJECTS or "grad" in self._names:
                    raise _Hidden if "grad" in self._names else _TooLarge
            if count == len(self._reached) and self._names:
                takes_all = not self._names.isdisjoint(FINDS_ATTRIBUTES)
                for namespace, followed in self._namespaces:
                    self._follow(namespace, self._names, followed)
                    if takes_all and not _is_trusted(namespace.get("__name__")):
                        self._follow(namespace, {x for x in namespace if x[:2] != "__"}, followed)

    def _watch(self, namespace: Mapping[str, Any], always: Set[str] = frozenset()) -> None:
        """Follow these entries now, and later each one that some code turns out to name."""
        followed: set[str] = set()
        self._namespaces.append((namespace, followed))
        if always:
            self._follow(namespace, always, followed)

    def _watch_classes(self, kind: Any, always: Set[str]) -> None:
        for base in _users_classes(kind):
            self._watch(vars(base), always)

    def _follow(self, namespace: Mapping[str, Any], names: Set[str], followed: set[str]) -> None:
        new = (namespace.keys() & names) - followed
        followed |= new
        self._reached += [namespace[x] for x in new if type(namespace[x]) not in UNCHANGING]

    def _visit(self, value: Any) -> None:
        if isinstance(value, Tensor) and not type(value).__dictoffset__:
            self._changeable.append(value)
        elif isinstance(value, (Primitive, np.dtype, Unwatched)):
            pass  # a user's primitive may keep any state, since it runs at every step
        elif type(value) in WRAPPERS:
            self._reached += [getattr(value, name) for name in WRAPPERS[type(value)]]
        elif isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, types.ModuleType):
            self._watch(vars(value), set() if _is_trusted(value.__name__) else {"__getattr__"})
        elif isinstance(value, COMPILED_FUNCTIONS):
            self._visit_compiled_function(value)
        elif isinstance(value, type):
            if _is_in_c(value) and (
                value.__name__ in UNTRUSTED or not _is_trusted(value.__module__)
            ):
                raise _Hidden
            self._watch(vars(value))
            self._watch_classes(value, _used_unnamed(value) | CONSTRUCTORS)
            self._watch_classes(type(value), _used_unnamed(type(value)))
        else:
            self._visit_instance(value)

    def _visit_function(self, function: types.FunctionType) -> None:
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            if name != "__class__":  # that of `super()`, which is reached through the instance
                self._changeable.append(cell)
                self._reached += _contents(cell)
        self._watch(vars(function))
        if not _is_trusted(function.__globals__.get("__name__")) or code.co_name in UNTRUSTED:
            names, global_names = _names_in(code)
            self._names |= {code.co_name, *names}
            self._reached += [function.__defaults__, function.__kwdefaults__]
            self._changeable.append(_Entries(function.__globals__, global_names))
            for name in global_names:
                self._reached.append(function.__globals__.get(name, vars(builtins).get(name)))

    def _visit_compiled_function(self, function: Any) -> None:
        owner, name = getattr(function, "__self__", None), function.__name__
        module = "numpy" if vars(np).get(name) is function else getattr(function, "__module__", "")
        if not isinstance(owner, types.NoneType | types.ModuleType):  # a method, as `log.append` is
            self._reached.append(owner)
        elif name in UNTRUSTED or not _is_trusted(module):
            raise _Hidden

    def _visit_instance(self, value: Any) -> None:
        kind: Any = type(value)
        if kind not in TRANSPARENT or hasattr(value, "__dict__"):
            if slots := _slots(kind):
                self._changeable.append(_Entries(value, slots))
                self._reached += _contents(self._changeable[-1])
            self._watch(getattr(value, "__dict__", {}), _used_unnamed(kind))
            self._watch_classes(kind, _used_unnamed(kind))
        if isinstance(value, np.ndarray):
            self._bytes += value.nbytes
            if value.dtype.hasobject or self._bytes > MAX_BYTES:
                raise _Hidden if value.dtype.hasobject else _TooLarge
            self._changeable.append(value)
        elif isinstance(value, CONTAINERS):
            if len(value) > MAX_OBJECTS:
                raise _TooLarge
            self._changeable.append(value)
            self._reached += _contents(value)


class Watch:
    """Tells whether anything that a step can reach has changed, the values of its weights aside.

    Between calls more can change than within one: a class may be patched, or code be reloaded.
    """

    def __init__(self, reached: list[Any], changeable: list[Any]) -> None:
        kinds = {x if isinstance(x, type) else type(x) for x in reached}
        classes = {base for kind in kinds for base in kind.__mro__ if not _is_in_c(base)}
        self._functions = [x for x in reached if isinstance(x, types.FunctionType)]
        self._instances = [x for x in reached if type(x).__dictoffset__ and not isinstance(x, type)]
        self.weights: list[Tensor] = []
        self._views: list[Any] = [vars(each).values() for each in classes]  # these stay up to date
        homes = {each.__module__ for each in classes if _is_trusted(each.__module__)}
        self._views += [vars(sys.modules[name]).values() for name in homes]  # what they call
        self._others: list[Any] = []
        for each in {id(x): x for x in changeable}.values():
            if isinstance(each, Tensor) and isinstance(each.node, Version):
                self.weights.append(each)
            elif isinstance(each, dict | types.MappingProxyType):
                self._views += [each.keys(), each.values()]
            elif not isinstance(each, tuple) or isinstance(each, _Entries):
                self._others.append(each)
        self._before = self._now()

    def _now(self) -> list[Any]:
        parts = [*map(CODE, self._functions), *map(OWN, self._instances)]
        flat = list(itertools.chain(*self._views, *parts))
        return [flat, *map(_contents, self._others)]

    def still_holds(self) -> bool:
        return all(map(_are_same, self._before, self._now()))

    def holds(self, node: Node) -> bool:
        """Whether a node is that of a tensor which is watched."""
        return any(isinstance(each, Tensor) and each.node is node for each in self._others)


class _Entries(NamedTuple):
    """Some of a function's globals, or the slots of an instance."""

    owner: Any
    names: tuple[str, ...]


def _contents(value: Any) -> Any:
    """The objects that something holds now, or the bytes of an array."""
    if isinstance(value, Tensor):
        return [value.node]
    if isinstance(value, _Entries):
        read = dict.get if type(value.owner) is dict else getattr
        return [read(value.owner, name, None) for name in value.names]
    if isinstance(value, (dict, types.MappingProxyType)):
        return [*value, *value.values()]
    if isinstance(value, types.CellType):
        with contextlib.suppress(ValueError):
            return [value.cell_contents]
        return []  # it is empty
    if isinstance(value, np.ndarray):
        return f"{value.shape}{value.dtype.str}".encode() + value.tobytes()
    return list(value)


def _are_same(before: Any, now: Any) -> bool:
    if isinstance(before, bytes):
        return before == now
    return len(before) == len(now) and all(map(operator.is_, before, now))


@functools.lru_cache(1024)
def _is_trusted(module: object) -> bool:
    is_in_package = isinstance(module, str) and module.partition(".")[0] in TRUSTED
    return is_in_package and not str(module).startswith("numpy.random")


@functools.lru_cache(1024)
def _is_in_c(kind: type) -> bool:
    is_method = types.MethodDescriptorType | types.WrapperDescriptorType
    own = [x for x in vars(kind).values() if isinstance(x, is_method) and x.__objclass__ is kind]
    return bool(own) or "__module__" not in vars(kind)


@functools.lru_cache(1024)
def _slots(kind: type) -> tuple[str, ...]:
    """The names of an instance's slots. Raises if a base class keeps its state in C."""
    bases = [base for base in kind.__mro__ if base not in TRANSPARENT]
    if any(map(_is_in_c, bases)):
        raise _Hidden
    members = [member for base in bases for member in vars(base).items()]
    return tuple(name for name, x in members if inspect.ismemberdescriptor(x))


@functools.lru_cache(1024)
def _users_classes(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if not (_is_in_c(base) or _is_trusted(base.__module__))]


@functools.lru_cache(1024)
def _used_unnamed(kind: type) -> set[str]:
    """The attributes that Python, or the code of a trusted base class, may use on an instance."""
    names = set(SPECIAL)
    for base in kind.__mro__:
        for name, member in vars(base).items() if _is_trusted(base.__module__) else ():
            if inspect.isfunction(function := getattr(member, "fget", member)):
                names |= {name, *_names_in(inspect.unwrap(function).__code__)[0]}
    return names - CONSTRUCTORS - {"__repr__", "__getstate__", "__setstate__"}


@functools.lru_cache(1024)
def _names_in(code: types.CodeType) -> tuple[frozenset[str], tuple[str, ...]]:
    """All the names in some code and in functions that it defines, and the globals among them."""
    names, global_names = set(code.co_names), []
    for instruction in dis.get_instructions(code):
        if "GLOBAL" in instruction.opname or instruction.opname == "LOAD_NAME":
            global_names.append(instruction.argval)
        elif instruction.opname == "IMPORT_NAME":
            global_names.append("__import__")
    for inner in filter(inspect.iscode, code.co_consts):
        names |= _names_in(inner)[0]
        global_names += _names_in(inner)[1]
    return frozenset(names), tuple(dict.fromkeys(global_names))
