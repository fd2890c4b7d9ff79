"""The operation that stands for each NumPy function, and how that function's arguments are read."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import ops
from .arrays import to_array
from .core import Tensor, Value, hooks
from .ops.shapes import axes_of, shape_of, size_of
from .provenance import composite
from .writes import Accumulator


class Unsupported(TypeError):
    """NumPy was given an argument that the operation cannot honour."""

    def __init__(self, argument: str, cure: str = "Leave it out") -> None:
        super().__init__(argument)
        self.cure = cure


# An option that minigrad lacks is still accepted if it is None, or has this default value.
DEFAULTS = {"order": "C", "casting": "same_kind", "where": True, "subok": False, "equal_nan": False}
CURES = {"dtype": "Cast with t.astype(...)", "out": "Use the result, as in `a = a + t`"}
OUR_NAMES = {"a_min": "min", "a_max": "max", "newshape": "shape", "correction": "ddof"}


@dataclass
class Counterpart:
    """Calls an operation with the arguments of a NumPy function.

    The strings list NumPy's parameter names. Operands are passed on by position, options by name.
    """

    operation: Callable[..., Any]
    operands: str
    options: str = ""  # in NumPy's order; the operation lacks those in brackets
    keywords: str = ""  # further options, which NumPy takes only by name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        operands, options = self.operands.split(), f"{self.options} {self.keywords}".split()
        given = dict(zip([*operands, *(each.strip("[]") for each in options)], args)) | kwargs
        values = [given.pop(name) for name in operands if name in given]
        _refuse_options({name: value for name, value in given.items() if name not in options})
        honoured = {OUR_NAMES.get(name, name): given[name] for name in options if name in given}
        return self.operation(*values, **honoured)


def _refuse_options(arguments: dict[str, Any]) -> None:
    for name, value in arguments.items():
        is_default = isinstance(value, str | bool) and value == DEFAULTS.get(name)
        if value is not None and not is_default:
            raise Unsupported(f"{name}=", CURES.get(name, "Leave it out"))


def _full_like(like: Value, fill_value: Value, dtype: Any = None, shape: Any = None) -> Value:
    shape, dtype = like.shape if shape is None else shape, like.dtype if dtype is None else dtype
    if isinstance(fill_value, Tensor):  # it may have a gradient
        return ops.broadcast_to(ops.astype(fill_value, dtype), shape)  # type: ignore[type-var]
    return hooks.tensor(Accumulator(to_array(np.full(shape, fill_value, dtype))))


def _zeros_like(like: Value, **options: Any) -> Value:
    return _full_like(like, 0, **options)


def _ones_like(like: Value, **options: Any) -> Value:
    return _full_like(like, 1, **options)


@composite
def isfinite(x: Value) -> Value:
    return ops.abs(x) < math.inf


@composite
def isinf(x: Value) -> Value:
    return ops.abs(x) == math.inf


@composite
@np.errstate(invalid="ignore")  # ∞ - ∞ is NaN, which is close to nothing
def isclose(a: Value, b: Value, rtol: Value = 1e-5, atol: Value = 1e-8) -> Value:
    is_near = ops.abs(ops.subtract(a, b)) <= atol + rtol * ops.abs(b)
    return (is_near & isfinite(b)) | ops.equal(a, b)


def _logical(combine: Callable[..., Value]) -> Counterpart:
    return Counterpart(lambda a, b: combine(ops.not_equal(a, 0), ops.not_equal(b, 0)), "x1 x2")


def _einsum(*args: Any, optimize: Any = None, **others: Any) -> Value:
    _refuse_options(others)  # `optimize` is ignored: a good order is always chosen.
    if not isinstance(args[0], str):
        raise Unsupported("lists of axes", 'Write the subscripts as a string, such as "ij,j->i"')
    return ops.einsum(*args)


def _where(condition: Value, *choices: Value) -> Value:
    if not choices:
        return np.nonzero(condition)
    return ops.where(condition, *choices)


def _norm(x: Value, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Value:
    count = len(axes_of(x, axis))
    if ord is not None and (count, ord) not in [(1, 2), (2, "fro")]:
        raise Unsupported(
            f"ord={ord!r}", "Write any norm but the Euclidean one with abs, sum or max"
        )
    return ops.norm(x, axis=axis, keepdims=keepdims)


def _pad(x: Value, pad_width: Any, mode: Any = "constant", constant_values: Any = 0) -> Value:
    if mode != "constant":
        raise Unsupported(f"mode={mode!r}", "Join slices with np.concatenate")
    return ops.pad(x, pad_width, constant_values=constant_values)


def _concatenate(parts: Any, axis: int | None = 0) -> Value:
    if axis is None:
        return ops.concatenate([ops.reshape(part, -1) for part in parts])
    return ops.concatenate(list(parts), axis)


def _at_least(ndim: int, x: Value) -> Value:
    missing = ndim - len(shape_of(x))
    return ops.expand_dims(x, range(missing)) if missing > 0 else x


def _vstack(parts: Any) -> Value:
    return ops.concatenate([_at_least(2, part) for part in parts])


def _hstack(parts: Any) -> Value:
    parts = [_at_least(1, part) for part in parts]
    return ops.concatenate(parts, 0 if len(shape_of(parts[0])) == 1 else 1)


def _column_stack(parts: Any) -> Value:
    return ops.concatenate(
        [x if len(shape_of(x)) > 1 else ops.reshape(x, (-1, 1)) for x in parts], 1
    )


SUM_OPTIONS = "axis [dtype] [out] keepdims [initial] [where]"
MAX_OPTIONS = "axis [out] keepdims [initial] [where]"
VAR_OPTIONS = "axis [dtype] [out] ddof keepdims"
LIKE_OPTIONS = "dtype [order] [subok] shape"

FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.sum: Counterpart(ops.sum, "a", SUM_OPTIONS),
    np.prod: Counterpart(ops.prod, "a", SUM_OPTIONS),
    np.mean: Counterpart(ops.mean, "a", SUM_OPTIONS),
    np.var: Counterpart(ops.var, "a", VAR_OPTIONS, "correction"),
    np.std: Counterpart(ops.std, "a", VAR_OPTIONS, "correction"),
    np.max: Counterpart(ops.max, "a", MAX_OPTIONS),
    np.amax: Counterpart(ops.max, "a", MAX_OPTIONS),
    np.min: Counterpart(ops.min, "a", MAX_OPTIONS),
    np.amin: Counterpart(ops.min, "a", MAX_OPTIONS),
    np.argmax: Counterpart(ops.argmax, "a", "axis [out] keepdims"),
    np.argmin: Counterpart(ops.argmin, "a", "axis [out] keepdims"),
    np.argsort: Counterpart(ops.argsort, "a", "axis [kind] [order]"),
    np.cumsum: Counterpart(ops.cumsum, "a", "axis [dtype] [out]"),
    np.cumprod: Counterpart(ops.cumprod, "a", "axis [dtype] [out]"),
    np.linalg.norm: _norm,
    np.linalg.solve: Counterpart(ops.solve, "a b"),
    np.linalg.slogdet: Counterpart(ops.slogdet, "a"),
    np.diag: Counterpart(ops.diag, "v", "k"),
    np.trace: Counterpart(ops.trace, "a", "offset axis1 axis2 [dtype] [out]"),
    np.tensordot: Counterpart(ops.tensordot, "a b", "axes"),
    np.dot: Counterpart(ops.dot, "a b", "[out]"),
    np.outer: Counterpart(ops.outer, "a b", "[out]"),
    np.einsum: _einsum,
    np.where: _where,
    np.clip: Counterpart(ops.clip, "a", "a_min a_max [out]", "min max"),
    np.copy: Counterpart(ops.identity, "a", "[order] [subok]"),
    np.zeros_like: Counterpart(_zeros_like, "a", LIKE_OPTIONS),
    np.ones_like: Counterpart(_ones_like, "a", LIKE_OPTIONS),
    np.empty_like: Counterpart(_zeros_like, "prototype", LIKE_OPTIONS),
    np.full_like: Counterpart(_full_like, "a fill_value", LIKE_OPTIONS),
    np.reshape: Counterpart(ops.reshape, "a", "shape [order]", "newshape"),
    np.ravel: Counterpart(lambda x: ops.reshape(x, -1), "a", "[order]"),
    np.transpose: Counterpart(ops.transpose, "a", "axes"),
    np.swapaxes: Counterpart(ops.swapaxes, "a", "axis1 axis2"),
    np.squeeze: Counterpart(ops.squeeze, "a", "axis"),
    np.expand_dims: Counterpart(ops.expand_dims, "a", "axis"),
    np.broadcast_to: Counterpart(ops.broadcast_to, "array", "shape [subok]"),
    np.flip: Counterpart(ops.flip, "m", "axis"),
    np.split: Counterpart(ops.split, "ary indices_or_sections", "axis"),
    np.concatenate: Counterpart(_concatenate, "arrays", "axis [out]"),
    np.stack: Counterpart(lambda x, axis=0: ops.stack(list(x), axis), "arrays", "axis [out]"),
    np.vstack: Counterpart(_vstack, "tup"),
    np.hstack: Counterpart(_hstack, "tup"),
    np.column_stack: Counterpart(_column_stack, "tup"),
    np.take_along_axis: Counterpart(ops.take_along_axis, "arr indices", "axis"),
    np.pad: Counterpart(_pad, "array pad_width", "mode", "constant_values"),
    np.tril: Counterpart(ops.tril, "m", "k"),
    np.triu: Counterpart(ops.triu, "m", "k"),
    np.roll: Counterpart(ops.roll, "a", "shift axis"),
    np.repeat: Counterpart(ops.repeat, "a", "repeats axis"),
    np.tile: Counterpart(ops.tile, "A", "reps"),
    np.shape: Counterpart(shape_of, "a"),
    np.ndim: Counterpart(lambda x: x.ndim, "a"),
    np.size: Counterpart(size_of, "a", "axis"),
    np.any: Counterpart(ops.any, "a", "axis [out] keepdims"),
    np.all: Counterpart(ops.all, "a", "axis [out] keepdims"),
    np.isclose: Counterpart(isclose, "a b", "rtol atol [equal_nan]"),
    np.isposinf: Counterpart(lambda x: x == math.inf, "x"),
    np.isneginf: Counterpart(lambda x: x == -math.inf, "x"),
    # The rest are ufuncs. Unlike those in UFUNCS, they give an array if no graph is needed.
    np.isnan: Counterpart(ops.isnan, "x"),
    np.isfinite: Counterpart(isfinite, "x"),
    np.isinf: Counterpart(isinf, "x"),
    np.logical_and: _logical(ops.bitwise_and),
    np.logical_or: _logical(ops.bitwise_or),
    np.logical_xor: _logical(ops.not_equal),
    np.logical_not: Counterpart(lambda x: x == 0, "x"),
    np.expm1: Counterpart(ops.expm1, "x"),
    np.logaddexp: Counterpart(ops.logaddexp, "x1 x2"),
    np.floor: Counterpart(ops.floor, "x"),
}

# The operation for each other ufunc that minigrad has. These always give a tensor. Every ufunc
# behind an operator of Tensor belongs here, so that `array % t` is a tensor just as `t % array` is.
UFUNCS: dict[Any, Callable[..., Any]] = {
    **{each.forward: each for each in ops.PRIMITIVES.values() if callable(each)},
    np.matmul: ops.matmul,
    np.power: ops.power,
    np.positive: ops.identity,
    np.square: lambda x: x * x,
    np.reciprocal: lambda x: 1 / x,
}

# These give integers or booleans, or are piecewise constant. So they have no gradient to
# lose, and NumPy's own code may run on the values of any tensor.
# fmt: off
WITHOUT_GRADIENT = {
    np.all, np.any, np.allclose, np.isclose, np.array_equal, np.array_equiv, np.isin,
    np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal,
    np.logical_and, np.logical_or, np.logical_xor, np.logical_not,
    np.isnan, np.isfinite, np.isinf, np.isposinf, np.isneginf, np.signbit,
    np.isreal, np.iscomplex, np.isrealobj, np.iscomplexobj, np.result_type, np.can_cast,
    np.argmax, np.argmin, np.nanargmax, np.nanargmin, np.argsort, np.argpartition, np.lexsort,
    np.nonzero, np.flatnonzero, np.argwhere, np.count_nonzero, np.searchsorted, np.digitize,
    np.sign, np.floor, np.ceil, np.trunc, np.fix, np.rint, np.round, np.around, np.floor_divide,
    np.zeros_like, np.ones_like, np.empty_like, np.tril_indices_from, np.triu_indices_from,
    np.diag_indices_from, np.linalg.matrix_rank, np.array2string, np.array_str, np.array_repr,
}
# fmt: on
