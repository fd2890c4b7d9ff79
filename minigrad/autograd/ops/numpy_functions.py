"""The operation that stands for each NumPy function, and how that function's arguments are read."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..graph import Node
from ..primitive import Value
from ..provenance import here
from ..tensor import Tensor
from .arranging import pad, repeat, roll, take_along_axis, tile, tril, triu
from .contractions import dot, einsum, outer
from .cumulative import cumprod, prod
from .elementwise import clip, expm1, identity, isnan, logaddexp, remainder, where
from .reductions import argmax, cumsum, max, mean, min, norm, std, sum, var
from .shapes import (
    axes_of,
    broadcast_to,
    concatenate,
    expand_dims,
    flip,
    reshape,
    shape_of,
    split,
    squeeze,
    stack,
    swapaxes,
    transpose,
)


class Unsupported(TypeError):
    """NumPy was given an argument that the operation cannot honour."""

    def __init__(self, argument: str, cure: str = "Leave it out") -> None:
        super().__init__(argument)
        self.cure = cure


# These values ask for what happens anyway. So does None.
DEFAULTS = {"order": "C", "casting": "same_kind", "where": True, "subok": False}
CURES = {"dtype": "Cast with t.astype(...)", "out": "Use the result, as in `a = a + t`"}
OUR_NAMES = {"a_min": "min", "a_max": "max", "newshape": "shape", "correction": "ddof"}


@dataclass
class Counterpart:
    """NumPy's first arguments are the operands, which go by position. Options go by name."""

    operation: Callable[..., Any]
    operands: str
    options: str = ""  # in NumPy's order; those in brackets have no counterpart
    keywords: str = ""  # further options, which NumPy takes only by name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        operands, options = self.operands.split(), f"{self.options} {self.keywords}".split()
        given = dict(zip([*operands, *(each.strip("[]") for each in options)], args)) | kwargs
        values = [given.pop(name) for name in operands if name in given]
        _refuse({name: value for name, value in given.items() if name not in options})
        honoured = {OUR_NAMES.get(name, name): given[name] for name in options if name in given}
        return self.operation(*values, **honoured)


def _refuse(arguments: dict[str, Any]) -> None:
    for name, value in arguments.items():
        is_default = isinstance(value, str | bool) and value == DEFAULTS.get(name)
        if value is not None and not is_default:
            raise Unsupported(f"{name}=", CURES.get(name, "Leave it out"))


class Accumulator(Tensor):
    """What `np.zeros_like` gives. `+=` changes it in place, unless there is a graph to record.

    A loop such as `for total in totals: total += grad**2` would otherwise add nothing, in silence.
    """

    __slots__ = ()

    def __init__(self, values: np.ndarray) -> None:
        super().__init__(values)
        self._node = Node(self._node.value)  # a constant, which pictures must not take for a weight

    def _in_place(self, result: Tensor) -> Tensor:
        if here.scope.step is not None or result.requires_grad:
            return result
        self.data = result.numpy()
        return self


def _filled_like(fill: Callable[..., np.ndarray]) -> Callable[..., Tensor]:
    def operation(like: Tensor, dtype: Any = None, shape: Any = None) -> Tensor:
        values = fill(
            like.shape if shape is None else shape, like.dtype if dtype is None else dtype
        )
        return Accumulator(values)

    return operation


def _einsum(*args: Any, optimize: Any = None, **others: Any) -> Value:
    _refuse(others)  # `optimize` changes no result, and a good order is always chosen
    if not isinstance(args[0], str):
        raise Unsupported("lists of axes", 'Write the subscripts as a string, such as "ij,j->i"')
    return einsum(*args)


def _where(condition: Value, *choices: Value) -> Value:
    if len(choices) != 2:
        raise Unsupported("a condition alone", "Give the two values to choose between")
    return where(condition, *choices)


def _norm(x: Value, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Value:
    count = len(axes_of(x, axis))
    if ord is not None and (count, ord) not in [(1, 2), (2, "fro")]:
        raise Unsupported(
            f"ord={ord!r}", "Write any norm but the Euclidean one with abs, sum or max"
        )
    return norm(x, axis=axis, keepdims=keepdims)


def _pad(x: Value, pad_width: Any, mode: Any = "constant", constant_values: Any = 0) -> Value:
    if mode != "constant":
        raise Unsupported(f"mode={mode!r}", "Join slices with np.concatenate")
    return pad(x, pad_width, constant_values=constant_values)


def _concatenate(parts: Any, axis: int | None = 0) -> Value:
    if axis is None:
        return concatenate([reshape(part, -1) for part in parts])
    return concatenate(list(parts), axis)


def _at_least(ndim: int, x: Value) -> Value:
    missing = ndim - len(shape_of(x))
    return expand_dims(x, range(missing)) if missing > 0 else x


def _vstack(parts: Any) -> Value:
    return concatenate([_at_least(2, part) for part in parts])


def _hstack(parts: Any) -> Value:
    parts = [_at_least(1, part) for part in parts]
    return concatenate(parts, 0 if len(shape_of(parts[0])) == 1 else 1)


def _column_stack(parts: Any) -> Value:
    return concatenate([x if len(shape_of(x)) > 1 else reshape(x, (-1, 1)) for x in parts], 1)


TOTAL = "axis [dtype] [out] keepdims [initial] [where]"
EXTREME = "axis [out] keepdims [initial] [where]"
SPREAD = "axis [dtype] [out] ddof keepdims"
LIKE = "dtype [order] [subok] shape"

FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.sum: Counterpart(sum, "a", TOTAL),
    np.prod: Counterpart(prod, "a", TOTAL),
    np.mean: Counterpart(mean, "a", TOTAL),
    np.var: Counterpart(var, "a", SPREAD, "correction"),
    np.std: Counterpart(std, "a", SPREAD, "correction"),
    np.max: Counterpart(max, "a", EXTREME),
    np.amax: Counterpart(max, "a", EXTREME),
    np.min: Counterpart(min, "a", EXTREME),
    np.amin: Counterpart(min, "a", EXTREME),
    np.argmax: Counterpart(argmax, "a", "axis [out] keepdims"),
    np.cumsum: Counterpart(cumsum, "a", "axis [dtype] [out]"),
    np.cumprod: Counterpart(cumprod, "a", "axis [dtype] [out]"),
    np.linalg.norm: _norm,
    np.dot: Counterpart(dot, "a b", "[out]"),
    np.outer: Counterpart(outer, "a b", "[out]"),
    np.einsum: _einsum,
    np.where: _where,
    np.clip: Counterpart(clip, "a", "a_min a_max [out]", "min max"),
    np.copy: Counterpart(identity, "a", "[order] [subok]"),
    np.zeros_like: Counterpart(_filled_like(np.zeros), "a", LIKE),
    np.ones_like: Counterpart(_filled_like(np.ones), "a", LIKE),
    np.reshape: Counterpart(reshape, "a", "shape [order]", "newshape"),
    np.ravel: Counterpart(lambda x: reshape(x, -1), "a", "[order]"),
    np.transpose: Counterpart(transpose, "a", "axes"),
    np.swapaxes: Counterpart(swapaxes, "a", "axis1 axis2"),
    np.squeeze: Counterpart(squeeze, "a", "axis"),
    np.expand_dims: Counterpart(expand_dims, "a", "axis"),
    np.broadcast_to: Counterpart(broadcast_to, "array", "shape [subok]"),
    np.flip: Counterpart(flip, "m", "axis"),
    np.split: Counterpart(split, "ary indices_or_sections", "axis"),
    np.concatenate: Counterpart(_concatenate, "arrays", "axis [out]"),
    np.stack: Counterpart(lambda x, axis=0: stack(list(x), axis), "arrays", "axis [out]"),
    np.vstack: Counterpart(_vstack, "tup"),
    np.hstack: Counterpart(_hstack, "tup"),
    np.column_stack: Counterpart(_column_stack, "tup"),
    np.take_along_axis: Counterpart(take_along_axis, "arr indices", "axis"),
    np.pad: Counterpart(_pad, "array pad_width", "mode", "constant_values"),
    np.tril: Counterpart(tril, "m", "k"),
    np.triu: Counterpart(triu, "m", "k"),
    np.roll: Counterpart(roll, "a", "shift axis"),
    np.repeat: Counterpart(repeat, "a", "repeats axis"),
    np.tile: Counterpart(tile, "A", "reps"),
    np.shape: Counterpart(shape_of, "a"),
    np.ndim: Counterpart(lambda x: x.ndim, "a"),
    # Unlike the other ufuncs, these too give an array where no graph is at stake, so that
    # `np.isnan(t).any()` works.
    np.isnan: Counterpart(isnan, "x"),
    np.expm1: Counterpart(expm1, "x"),
    np.logaddexp: Counterpart(logaddexp, "x1 x2"),
    np.remainder: Counterpart(remainder, "x1 x2"),
}
