"""Changing a tensor. Recorded arrays never change, so a write gives the tensor a new node."""

from __future__ import annotations

import weakref
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from . import core
from .arrays import GRADIENT_DTYPES, plain_array, to_array
from .core import Effect, Node, Primitive, mode
from .listening import listener
from .passive import PartOfWeight
from .shape_rules import ELEMENTWISE
from .undo import journal
from .versions import Lineage, Version

# For `X | MaybeNone`, a type checker checks each use as an X, but demands no test for None first.
MaybeNone = Any

# Stands between a computed tensor's node and the values that were written over it.
OVERWRITTEN = Primitive(
    "overwritten", lambda x: x, (lambda g, y, x: g,), **ELEMENTWISE, effect=Effect.COPIES
)

LOST_WRITE = (
    "This tensor is a slice, transpose or reshape of another, with values of its own, so a write "
    "to it would not reach that one. Index .data instead, as in `p.data[rows] = v`. For a separate "
    "tensor to write to, use mg.tensor(t.numpy())."
)


class Accumulator(Node):
    """The node of a tensor from `np.zeros_like` or its kin, which `+=` changes in place.

    A loop such as `for total in totals: total += grad**2` would otherwise add nothing, in silence.
    """

    __slots__ = ()


def _of_the_value(name: str) -> Any:
    return property(
        attrgetter(f"_node.value.{name}"), doc=f"The `{name}` of the values, as in NumPy."
    )


class Writable(core.Tensor):
    """The part of `Tensor` that holds values, and deals with writes to them and to `.grad`."""

    __slots__ = ("_buffer", "_differentiated", "_masks")

    _buffer: np.ndarray | None  # the writable copy that `.data` has handed out, if any
    _differentiated: Node | None  # its node, once this is a loss whose `backward` has run
    _masks: dict[int, Any] | None  # only a cell's state has any; see recurrence/masks.py
    _is_parameter = False  # a parameter has versions even while it is frozen

    shape: tuple[int, ...] = _of_the_value("shape")
    ndim: int = _of_the_value("ndim")
    size: int = _of_the_value("size")
    dtype: np.dtype = _of_the_value("dtype")

    def __init__(
        self,
        data: ArrayLike,
        dtype: DTypeLike | None = None,
        requires_grad: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(to_array(data, dtype))
        self._buffer = self._differentiated = self._masks = None
        if requires_grad or self._is_parameter:
            self._new_version(self._node.value, bool(requires_grad))
        if name is not None:
            self._set_name(name)

    def _set_name(self, name: str) -> None:
        if not isinstance(name, str):
            raise TypeError(f"A name is a string; got {type(name).__name__}.")
        self._node.name = name

    @property
    def node(self) -> Node:
        """The node of the current values, after noticing any write through `.data`."""
        if self._buffer is not None:
            if self._buffer.tobytes() != self._node.value.tobytes():
                self._hold(self._buffer.copy(), update=False)
            # Keep watching the buffer only if someone else still holds it: otherwise letting
            # go of it frees it, and the weak reference gives None.
            held, self._buffer = weakref.ref(self._buffer), None
            self._buffer = held()
        return self._node

    def _read(self) -> Any:
        """The values, for code that is not an operation."""
        listener().on_read(self._node)
        return self.node.value

    @property
    def origin(self) -> Node:
        """The node that collects this tensor's gradient, whatever was written to it since."""
        return self._node.inputs[0] if self._node.primitive is OVERWRITTEN else self._node

    @property
    def data(self) -> np.ndarray:
        """The values, in an array that may be written to. Writes affect later operations only.

        Assigning to `.data` copies the new values, and keeps the shape and dtype. For a slice,
        transpose or reshape the array is read-only, since a write would not reach the original.
        """
        listener().on_read(self._node)
        self._enter_in_journal()
        made_by = self._node.primitive
        if made_by and made_by.effect is Effect.VIEWS:
            return _ViewData.of(self._node.value)
        if self._buffer is None:
            self._buffer = np.array(self._node.value, order="C")
            if made_by and made_by.detaches:  # `p.detach().data[0] = v` would reach no tensor
                weakref.finalize(self, self._buffer.setflags, write=False)
        return self._buffer

    @data.setter
    def data(self, value: ArrayLike) -> None:
        if self._node.primitive and self._node.primitive.effect is Effect.VIEWS:
            raise ValueError(LOST_WRITE)
        if value is not self._buffer:
            array = self._fitted(value, "data")
            self._enter_in_journal()
            self._buffer = None  # an array that was handed out earlier keeps the old values
            self.assign(array)

    @property
    def grad(self) -> np.ndarray | MaybeNone:
        """The sum of the gradients that `backward` has brought here; None before the first."""
        if mode.tracer:
            listener().on_untraceable("uses .grad. Look at gradients outside")
        return self._grad

    @grad.setter
    def grad(self, value: ArrayLike | None) -> None:
        if value is None:
            listener().on_training("clear", Writable._clear_grad, self)
        elif value is not self.grad:
            self._grad = self._fitted(value, "grad")

    def _clear_grad(self) -> None:
        self._grad = None

    def assign(self, value: np.ndarray, *, update: bool = False) -> None:
        """Internal: take `value` as the new values, without a copy or a check.

        The array must never change afterwards. `update` marks the write as a training step.
        """
        if mode.tracer:
            listener().on_read(self._node)
        if journal.entries is not None:
            self._enter_in_journal()
        self._hold(value, update)

    def _hold(self, value: np.ndarray, update: bool) -> None:
        """Give this tensor a new node for `value`, of the same kind as its present one."""
        old = self._node
        if isinstance(old, Version):
            if update or old.lineage.differentiated:
                old.lineage.updates += 1
                old.lineage.differentiated = False
            if update:
                old.lineage.oldest_usable = old.lineage.updates
            self._new_version(value, old.requires_grad)
        elif old.requires_grad:
            self._node = Node(value, OVERWRITTEN, (self.origin,), requires_grad=True)
        else:
            kind = Accumulator if isinstance(old, Accumulator) else Node
            self._node = kind(value, name=old.name)
        if self._buffer is not None and self._buffer.dtype == value.dtype:
            self._buffer[...] = value
        else:
            self._buffer = None

    def _enter_in_journal(self) -> None:
        """Before a weight changes, tell a running `all_or_nothing` how to restore it."""
        if journal.entries is None or id(self) in journal.entries:
            return
        old = self.node  # Reading `node` takes in any earlier write through `.data`.
        if not isinstance(old, Version):
            return
        counts = dict(vars(old.lineage))

        def set_back() -> None:
            # `_hold` also refills an array that `.data` has handed out.
            self._hold(old.value, update=False)
            self._node = old
            vars(old.lineage).update(counts)

        journal.entries[id(self)] = set_back

    @property
    def requires_grad(self) -> bool:
        """Whether gradients reach this tensor. It can be set on a float32 or float64 leaf."""
        if mode.tracer:
            listener().on_requires_grad(self._node)
        return self._node.requires_grad

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        old, wanted = self.node, bool(wanted)
        if wanted == self.requires_grad:
            return
        listener().on_untraceable("sets requires_grad")
        if old.requires_grad and old.inputs:
            raise RuntimeError("Only a leaf can be frozen; use t.detach() on a computed tensor.")
        lineage = self._new_version(old.value, wanted)
        if wanted:
            lineage.frozen = range(old.serial, self._node.serial)

    def _new_version(self, value: np.ndarray, requires_grad: bool) -> Lineage:
        if requires_grad and value.dtype not in GRADIENT_DTYPES:
            raise TypeError(
                f"Gradients exist for float32 and float64 only; got {value.dtype}. "
                "Write 1.0 for 1, or pass dtype='float32'."
            )
        old = self._node
        lineage = old.lineage if isinstance(old, Version) else Lineage(old.serial)
        self._node = Version(
            value,
            requires_grad=requires_grad,
            name=old.name,
            tensor=weakref.ref(self),
            lineage=lineage,
            updates=lineage.updates,
        )
        return lineage

    def _fitted(self, value: Any, what: str) -> np.ndarray:
        """A copy of `value` that can stand for this tensor's `data` or `grad`."""
        array = plain_array(value._read() if isinstance(value, Writable) else value)
        shape, dtype = self._node.value.shape, self._node.value.dtype
        if array.shape != shape:
            raise ValueError(f"t.{what} must keep the shape {shape}; got {array.shape}.")
        return array.astype(dtype, order="C", casting="same_kind")

    def _in_place(self, result: Any) -> Any:
        """Finish `self += x` or another augmented assignment, given the result of `self + x`.

        Most tensors are simply replaced by the result. Parameters and accumulators change in place.
        """
        if isinstance(self._node, PartOfWeight):
            raise ValueError(LOST_WRITE)
        is_on_graph = mode.scope.step is not None or result._node.requires_grad
        if isinstance(self._node, Accumulator) and not is_on_graph:
            self.data = result
            return self
        if not isinstance(self._node, Version):
            return result
        if mode.recording:
            raise RuntimeError(
                "A parameter, or a leaf that has required a gradient, cannot change in place while "
                "the graph is recorded. Update it under `with mg.no_grad():`, or write "
                "`y = p + ...`."
            )
        self.assign(self._fitted(result, "data"), update=True)
        return self


class _ViewData(np.ndarray):
    """The `.data` of a slice: a read-only array, whose error on a write explains what to do."""

    @classmethod
    def of(cls, value: np.ndarray) -> _ViewData:
        array = np.array(value, order="C")
        array.flags.writeable = False
        return array.view(cls)

    def __setitem__(self, key: Any, value: Any) -> None:
        if not self.flags.writeable:
            raise ValueError(LOST_WRITE)
        super().__setitem__(key, value)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        written = args[:1] if method == "at" else kwargs.get("out", ())
        if any(isinstance(each, _ViewData) and not each.flags.writeable for each in written):
            raise ValueError(LOST_WRITE)
        if "out" in kwargs:
            kwargs["out"] = tuple(map(np.asarray, kwargs["out"]))
        plain = [np.asarray(each) if isinstance(each, _ViewData) else each for each in args]
        return getattr(ufunc, method)(*plain, **kwargs)

    def __repr__(self) -> str:
        return repr(np.asarray(self))
