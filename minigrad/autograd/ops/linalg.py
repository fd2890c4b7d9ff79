"""Linear systems, determinants and diagonals. The first two take stacks of matrices too."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, overload

import numpy as np

from ..arrays import to_floats
from ..core import Value, apply
from ..promotion import promoted_tensors
from ..provenance import composite
from ..shape_rules import Shape, ShapeInfo
from .arranging import pad, tensor_or_array
from .declaring import Array, NoTensor, Tensor, TensorLike, builtin
from .elementwise import detach, where
from .shapes import axes_of, broadcast_to, expand_dims, squeeze, swapaxes, transpose

__all__ = ["diag", "slogdet", "solve", "trace"]


def _unless_singular(function: Callable[..., Any], *operands: np.ndarray) -> Any:
    try:
        return function(*operands)
    except np.linalg.LinAlgError:
        raise np.linalg.LinAlgError(
            "The matrix is singular, so it has no inverse, which solve and the gradient of slogdet "
            "need. Add a small multiple of the identity, as in `a + 1e-6 * mg.eye(n)`."
        ) from None


def _stacks(a: Shape) -> dict[int, int]:
    return {axis: axis for axis in range(len(a) - 2)}


def _solve_rule(g: Value, y: Value, a: Value, b: Value) -> list[Value]:
    by_b = apply(SOLVE, swapaxes(a, -1, -2), g)
    return [-by_b @ swapaxes(y, -1, -2), by_b]


def _inverse_rule(g: Value, y: Value, a: Value) -> Value:
    return -swapaxes(y, -1, -2) @ g @ swapaxes(y, -1, -2)


# Both operands of SOLVE have the same stack axes, and `b` is a matrix.
SOLVE = builtin(
    "solve",
    lambda a, b: _unless_singular(np.linalg.solve, a, b),
    joint_rule=_solve_rule,
    needs_floats=True,
    shape_rule=lambda a, b: ShapeInfo(b, [_stacks(a), _stacks(b) | {len(b) - 1: len(b) - 1}]),
)
# The rule of SLOGDET needs the inverse. It cannot use SOLVE on an identity matrix, because a rule
# must not build an array from a shape, whose sizes may be unknown when it is compiled.
INVERSE = builtin(
    "inverse",
    lambda a: _unless_singular(np.linalg.inv, a),
    _inverse_rule,
    shape_rule=lambda a: ShapeInfo(a, [_stacks(a)]),
)
# Its last axis holds the sign and the logarithm, which come from one factorisation.
SLOGDET = builtin(
    "slogdet",
    lambda a: np.stack(np.linalg.slogdet(a), -1),
    lambda g, y, a: g[..., 1:, None] * swapaxes(apply(INVERSE, a), -1, -2),
    shape_rule=lambda a: ShapeInfo((*a[:-2], 2), [_stacks(a)]),
)


def _square(a: Value, caller: str) -> Value:
    a = tensor_or_array(a)
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise ValueError(f"{caller} takes a square matrix or a stack of them; got shape {a.shape}.")
    return a


@overload
def solve(a: NoTensor, b: NoTensor) -> np.ndarray: ...
@overload
def solve(a: Tensor, b: TensorLike) -> Tensor: ...
@overload
def solve(a: NoTensor, b: Tensor) -> Tensor: ...
@composite
def solve(a: Value, b: Value) -> Value:
    """The `x` for which `a @ x` is `b`, where `a` is a square matrix or a stack of them.

    As in NumPy, `b` is a vector only if it has one axis. A singular matrix raises NumPy's
    `LinAlgError`, but one that only rounding keeps from being singular gives huge numbers. There is
    no C for this operation, so a compiled step that uses it runs on NumPy.
    """
    a, b = _square(a, "solve"), tensor_or_array(b)
    if isinstance(a, Tensor) != isinstance(b, Tensor):
        a, b = promoted_tensors(SOLVE, (a, b))  # Record an array before it is reshaped.
    if b.shape == a.shape[-1:]:
        return squeeze(solve(a, expand_dims(b, 1)), -1)
    if b.shape[-2:-1] != a.shape[-1:]:
        raise ValueError(
            f"solve needs a `b` with as many rows as `a`; got shapes {a.shape} and {b.shape}. For "
            "a batch of vectors, write solve(a, b[..., None])[..., 0]."
        )
    stacks = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (x if x.shape[:-2] == stacks else broadcast_to(x, stacks + x.shape[-2:]) for x in (a, b))
    return apply(SOLVE, a, b)


class SlogdetResult(NamedTuple):
    """The determinant is `sign * exp(logabsdet)`. For a NumPy array, both are arrays."""

    sign: Tensor
    logabsdet: Tensor


@composite
def slogdet(a: TensorLike) -> SlogdetResult:
    """The sign of the determinant, and the logarithm of its magnitude: 0 and -inf if singular.

    `a` is a square matrix or a stack of them. The sign has no gradient, and at a singular matrix
    the gradient of the logarithm raises an error. A compiled step that uses this runs on NumPy.
    """
    both = apply(SLOGDET, to_floats(_square(a, "slogdet")))
    return SlogdetResult(detach(both[..., 0]), both[..., 1])


def _diagonal(x: Value, k: int) -> Value:
    """Diagonal `k` of the last two axes."""
    rows = np.arange(max(-k, 0), min(x.shape[-2], x.shape[-1] - k))
    return x[..., rows, rows + k]


@composite
def diag(x: Array, k: int = 0) -> Array:
    """Diagonal `k` of a matrix; or, given a vector, the matrix that has it as diagonal `k`."""
    given = tensor_or_array(x)
    if given.ndim == 2:
        return _diagonal(given, k)
    if given.ndim != 1:
        raise ValueError(
            f"diag takes a vector or a matrix; got shape {given.shape}. For a batch, write "
            'x[..., None] * mg.eye(n) or mg.einsum("...ii->...i", x).'
        )
    row = pad(given, (max(k, 0), max(-k, 0))) if k else given
    return where(np.eye(len(row), k=k, dtype=bool), row, np.zeros((), row.dtype))


@composite
def trace(x: Array, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    """The sum along a diagonal. As in NumPy, it is that of the *first* two axes by default.

    For a batch of matrices, pass `axis1=-2, axis2=-1`.
    """
    given: Value = tensor_or_array(x)
    pair: tuple[int, ...] = axes_of(given, (axis1, axis2))
    if pair != (given.ndim - 2, given.ndim - 1):
        given = transpose(given, [*(axis for axis in range(given.ndim) if axis not in pair), *pair])
    return _diagonal(given, offset).sum(-1)
