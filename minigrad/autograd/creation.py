"""Making tensors, and the one random generator behind initialisation and dropout."""

from __future__ import annotations

import math
import operator
import os
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, TypedDict

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from .graph import Node
from .mode import Untraceable, mode
from .ops.shapes import as_shape
from .primitive import Primitive
from .tensor import Tensor, TensorLike, as_tensor

if TYPE_CHECKING:
    from typing_extensions import Unpack

Sizes = int | Sequence[int]

_generator = np.random.default_rng()
_forks = 0  # of this process, since its generator was last seeded


def generator() -> np.random.Generator:
    """minigrad's own generator. NumPy's global one is left alone."""
    if mode.tracer:
        raise Untraceable("seed the generator or initialise weights. Do that before the loop")
    return _generator


# In a traced step, random numbers are an operation, since each step draws its own.
DRAW = Primitive(
    "draw",
    lambda *arrays, function, settings, kind: function(_generator, *arrays, *settings),
    promotes=False,
)


def draw(
    function: Callable[..., np.ndarray],
    *settings: Hashable,
    given: Sequence[Tensor] = (),
    kind: type[Node] = Node,
) -> Tensor:
    """A leaf with the numbers of `function(generator, *given, *settings)`."""
    inputs = tuple(each.node for each in given)
    params: dict[str, Any] = {"function": function, "settings": settings, "kind": kind}
    if mode.tracer:
        return Tensor.of(mode.tracer(DRAW, inputs, params))
    return Tensor.of(kind(DRAW.forward(*[each.value for each in inputs], **params)))


def manual_seed(seed: int) -> None:
    """Make initialisation, dropout, `randn`, `rand` and `multinomial` repeatable."""
    global _forks
    generator().bit_generator.state, _forks = np.random.PCG64(operator.index(seed)).state, 0


def _count_fork() -> None:
    global _forks
    _forks += 1


def _branch_off() -> None:
    """Give a forked process numbers of its own, which still follow from its parent's seed."""
    manual_seed(_forks << 64 | _generator.bit_generator.random_raw())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork, after_in_child=_branch_off)


def get_rng_state() -> dict[str, Any]:
    """The generator's state, in a form that `mg.save` can store."""
    return {**generator().bit_generator.state, "forks": _forks}


def set_rng_state(state: dict[str, Any]) -> None:
    """Continue from a state that `get_rng_state` gave."""
    global _forks
    trial = np.random.PCG64()
    try:
        trial.state = state  # type: ignore[assignment]
        forks = operator.index(state.get("forks", 0))  # Earlier releases did not store the count.
        if forks < 0:
            raise ValueError(f"its count of forks is {forks}")
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"set_rng_state takes a result of mg.get_rng_state(): {error}") from error
    generator().bit_generator.state, _forks = trial.state, forks


def tensor(
    data: ArrayLike,
    dtype: DTypeLike | None = None,
    requires_grad: bool = False,
    name: str | None = None,
) -> Tensor:
    """A tensor with a copy of `data`. Arrays keep their dtype; Python floats become float32."""
    return Tensor(data, dtype, requires_grad, name)


class _Options(TypedDict, total=False):
    requires_grad: bool
    name: str | None


def _filled(
    fill: Callable[..., Any], shape: tuple[Sizes, ...], dtype: DTypeLike | None, options: _Options
) -> Tensor:
    values = fill(as_shape(shape[0] if len(shape) == 1 else shape))
    return Tensor(values, np.float32 if dtype is None else dtype, **options)


def zeros(*shape: Sizes, dtype: DTypeLike | None = None, **options: Unpack[_Options]) -> Tensor:
    """Zeros, as `zeros(2, 3)` or `zeros((2, 3))`. The options are those of `tensor`."""
    return _filled(np.zeros, shape, dtype, options)


def ones(*shape: Sizes, dtype: DTypeLike | None = None, **options: Unpack[_Options]) -> Tensor:
    """Ones, called like `zeros`."""
    return _filled(np.ones, shape, dtype, options)


def randn(*shape: Sizes, dtype: DTypeLike | None = None, **options: Unpack[_Options]) -> Tensor:
    """Draws from the standard normal distribution, called like `zeros`."""
    return _random(_normal, shape, dtype, options)


def rand(*shape: Sizes, dtype: DTypeLike | None = None, **options: Unpack[_Options]) -> Tensor:
    """Uniform draws from [0, 1), called like `zeros`."""
    return _random(_uniform, shape, dtype, options)


def _normal(random: np.random.Generator, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return np.asarray(random.standard_normal(shape), dtype)


def _uniform(random: np.random.Generator, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return np.asarray(random.random(shape, dtype))  # rounding a float64 could give 1


def _random(
    function: Callable[..., Any],
    shape: tuple[Sizes, ...],
    dtype: DTypeLike | None,
    options: _Options,
) -> Tensor:
    sizes = as_shape(shape[0] if len(shape) == 1 else shape)
    drawn = draw(function, sizes, np.dtype(np.float32 if dtype is None else dtype))
    if options.get("requires_grad") or not mode.tracer:
        return Tensor(drawn.node.value, **options)
    name = options.get("name")
    return drawn if name is None else drawn.named(name)


def multinomial(input: TensorLike, num_samples: int, replacement: bool = False) -> Tensor:
    """Draw positions from a row of weights, or from each row of a matrix, in proportion to them."""
    weights = input if isinstance(input, Tensor) else Tensor(input, float)
    return draw(_positions, num_samples, replacement, given=[weights])


def _positions(
    random: np.random.Generator, weights: np.ndarray, num_samples: int, replacement: bool
) -> np.ndarray:
    weights = np.asarray(weights, float)
    if weights.ndim not in (1, 2):
        raise ValueError(
            f"multinomial takes a row of weights or a matrix of rows; got shape {weights.shape}. "
            "Reshape it to (-1, classes)."
        )
    rows = weights[None] if weights.ndim == 1 else weights
    peaks = np.maximum.reduce(rows, 1, initial=0).tolist()
    if not (np.minimum.reduce(rows, None, initial=0) >= 0 and math.inf not in peaks):
        raise ValueError(
            "multinomial needs finite weights of at least 0. Turn logits into such with mg.softmax."
        )
    if operator.index(num_samples) < 1:
        raise ValueError(f"num_samples must be at least 1; got {num_samples}.")
    needed = 1 if replacement else num_samples
    if any(np.count_nonzero(row) < needed for row in rows):
        cure = " Draw fewer, or pass replacement=True." if needed > 1 else ""
        raise ValueError(f"multinomial needs {needed} weight(s) above 0 in each row.{cure}")

    drawn = np.empty((len(rows), num_samples), np.int64)
    for number, peak in enumerate(peaks):
        row = rows[number] / peak  # so that the sum cannot overflow
        if needed == 1:  # what `choice` does, without its checks
            ends = row.cumsum()
            drawn[number] = (ends / ends[-1]).searchsorted(random.random(num_samples), "right")
        else:
            drawn[number] = random.choice(len(row), num_samples, False, row / row.sum())
    return drawn if weights.ndim == 2 else drawn[0]


def zeros_like(
    like: TensorLike, dtype: DTypeLike | None = None, **options: Unpack[_Options]
) -> Tensor:
    """Zeros with the shape and dtype of `like`."""
    like = as_tensor(like)
    return zeros(like.shape, dtype=like.dtype if dtype is None else dtype, **options)


def ones_like(
    like: TensorLike, dtype: DTypeLike | None = None, **options: Unpack[_Options]
) -> Tensor:
    """Ones with the shape and dtype of `like`."""
    like = as_tensor(like)
    return ones(like.shape, dtype=like.dtype if dtype is None else dtype, **options)
