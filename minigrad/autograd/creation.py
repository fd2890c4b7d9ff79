"""Making tensors, and the one random generator behind initialisation and dropout."""

from __future__ import annotations

import itertools
import math
import operator
import os
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, TypedDict

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from .core import Effect, Node, Primitive, apply, mode
from .listening import listener
from .ops.shapes import as_shape
from .shape_rules import Shape, ShapeInfo
from .tensor import Tensor, TensorLike, as_tensor

if TYPE_CHECKING:
    from typing_extensions import Unpack

Sizes = int | Sequence[int]

_generator = np.random.default_rng()
_forks = 0  # how often this process has forked since its generator was last seeded


def generator() -> np.random.Generator:
    """minigrad's own generator. NumPy's global one is left alone."""
    listener().on_untraceable("seeds the generator or initialises weights. Do that before the loop")
    return _generator


# In a traced step, random numbers are an operation, since each step draws its own.
DRAW = Primitive(
    "draw", lambda function, settings, kind: function(_generator, *settings), effect=Effect.DRAWS
)


def draw(
    function: Callable[..., np.ndarray], *settings: Hashable, kind: type[Node] = Node
) -> Tensor:
    """A leaf with the numbers of `function(generator, *settings)`."""
    params: dict[str, Any] = {"function": function, "settings": settings, "kind": kind}
    if mode.tracer:
        return Tensor.of(mode.tracer(DRAW, (), params))
    return Tensor.of(kind(DRAW.forward(**params)))


def manual_seed(seed: int) -> None:
    """Make initialisation, dropout, `randn`, `rand` and `multinomial` repeatable.

    NumPy's global generator is separate. A forked process draws numbers of its own, which still
    follow from the seed.
    """
    global _forks
    generator().bit_generator.state = np.random.PCG64(operator.index(seed)).state
    _forks = 0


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
    """Continue from a state that `get_rng_state` gave.

    When resuming a run, call this last, because building a model draws random numbers.
    """
    global _forks
    trial = np.random.PCG64()  # A bad state is tried on this, and leaves the real one as it was.
    try:
        trial.state = state  # type: ignore[assignment]
        forks = operator.index(state.get("forks", 0))  # Earlier releases did not store the count.
        if forks < 0:
            raise ValueError(f"its count of forks is {forks}")
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"set_rng_state takes a result of mg.get_rng_state(): {error}") from error
    generator().bit_generator.state = trial.state
    _forks = forks


def tensor(
    data: ArrayLike,
    dtype: DTypeLike | None = None,
    requires_grad: bool = False,
    name: str | None = None,
) -> Tensor:
    """A tensor with a copy of `data`. Arrays keep their dtype; Python floats become float32.

    `name` labels it in pictures and `history`. Only float32 and float64 can require a gradient.
    """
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
    """Zeros, as `zeros(2, 3)` or `zeros((2, 3))`, in float32 by default.

    The options are `requires_grad` and `name`, as for `tensor`.
    """
    return _filled(np.zeros, shape, dtype, options)


def ones(*shape: Sizes, dtype: DTypeLike | None = None, **options: Unpack[_Options]) -> Tensor:
    """Ones, called like `zeros`."""
    return _filled(np.ones, shape, dtype, options)


def full(
    shape: Sizes, fill_value: ArrayLike, dtype: DTypeLike | None = None, **options: Unpack[_Options]
) -> Tensor:
    """One value everywhere. By default it has the dtype that `tensor` would give that value."""
    return Tensor(np.full(as_shape(shape), Tensor(fill_value, dtype).numpy()), **options)


def eye(
    N: int,
    M: int | None = None,
    k: int = 0,
    dtype: DTypeLike | None = None,
    **options: Unpack[_Options],
) -> Tensor:
    """A matrix of `N` rows and `M` columns, by default square, with ones on diagonal `k`."""
    return Tensor(np.eye(N, M, k), np.float32 if dtype is None else dtype, **options)


def arange(
    start: float,
    stop: float | None = None,
    step: float = 1,
    dtype: DTypeLike | None = None,
    **options: Unpack[_Options],
) -> Tensor:
    """Values from `start` up to `stop`, `step` apart. `arange(n)` counts from 0 to n - 1."""
    values = np.arange(start, stop, step)
    is_float32 = dtype is None and values.dtype.kind == "f"
    return Tensor(values, np.float32 if is_float32 else dtype, **options)


def linspace(
    start: float,
    stop: float,
    num: int = 50,
    endpoint: bool = True,
    *,
    dtype: DTypeLike | None = None,
    **options: Unpack[_Options],
) -> Tensor:
    """`num` evenly spaced values from `start` to `stop`, which is left out unless `endpoint`."""
    values = np.linspace(start, stop, num, endpoint, dtype=np.float32 if dtype is None else dtype)
    return Tensor(values, **options)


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
    if options.get("requires_grad"):
        return Tensor(drawn.numpy(), **options)
    name = options.get("name")
    return drawn if name is None else drawn.named(name)


def multinomial(input: TensorLike, num_samples: int, replacement: bool = False) -> Tensor:
    """Draw positions from a row of weights, or from each row of a matrix, in proportion to them.

    The result has shape (num_samples,) or (rows, num_samples). The weights need not sum to 1.
    Unless `replacement`, no position is drawn twice from a row.
    """
    weights = input if isinstance(input, Tensor) else Tensor(input, float)
    if weights.ndim not in (1, 2):
        raise ValueError(
            f"multinomial takes a row of weights or a matrix of rows; got shape {weights.shape}. "
            "Reshape it to (-1, classes)."
        )
    if operator.index(num_samples) < 1:
        raise ValueError(f"num_samples must be at least 1; got {num_samples}.")
    distinct = 1 if replacement else int(num_samples)  # how many positions must differ
    count = int(num_samples) if distinct == 1 else weights.shape[-1]
    bits = draw(_uniform_bits, (*weights.shape[:-1], count))
    return apply(MULTINOMIAL, weights, bits, distinct=distinct)


def _uniform_bits(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Uniform float64 numbers, held as integers so that a float32 step has no wider float."""
    return random.random(shape).view(np.int64)


def bad_weights() -> ValueError:
    return ValueError(
        "multinomial needs finite weights of at least 0. Turn logits into such with mg.softmax."
    )


def too_few_weights(distinct: int) -> ValueError:
    cure = " Draw fewer, or pass replacement=True." if distinct > 1 else ""
    return ValueError(f"multinomial needs {distinct} weight(s) above 0 in each row.{cure}")


def _multinomial(weights: np.ndarray, bits: np.ndarray, distinct: int) -> np.ndarray:
    """Turn uniform random numbers into drawn positions.

    If `distinct` is 1, `bits` has a number for each sample, which is looked up in the cumulative
    weights. Otherwise it has one for each weight. The compiler's loop.h has the same arithmetic in
    C.
    """
    weights, uniform = np.asarray(weights, float), bits.view(np.float64)
    peaks = np.maximum.reduce(weights, -1, keepdims=True, initial=0)
    largest = peaks.ravel().tolist()
    if not (np.minimum.reduce(weights, None, initial=0) >= 0 and math.inf not in largest):
        raise bad_weights()
    if 0 in largest or (distinct > 1 and (np.count_nonzero(weights, -1) < distinct).any()):
        raise too_few_weights(distinct)

    if distinct > 1:
        # The k largest of the log-weights plus Gumbel noise are a sample without replacement.
        with np.errstate(divide="ignore"):
            scores = np.log(weights) - np.log(-np.log(uniform))
        return np.argsort(-scores, -1, "stable")[..., :distinct].astype(np.int64)
    ends = (weights / peaks).cumsum(-1)  # Scaled, the weights cannot add up to infinity.
    drawn = np.empty(uniform.shape, np.int64)
    for row in itertools.product(*map(range, ends.shape[:-1])):
        drawn[row] = (ends[row] / ends[row][-1]).searchsorted(uniform[row], "right")
    return drawn


def _multinomial_shape(weights: Shape, uniform: Shape, distinct: int) -> ShapeInfo:
    shape = uniform if distinct == 1 else (*uniform[:-1], distinct)
    rows = {axis: axis for axis in range(len(weights) - 1)}
    return ShapeInfo(shape, [rows, rows])


MULTINOMIAL = Primitive(
    "multinomial", _multinomial, promotes=False, effect=Effect.DRAWS, shape_rule=_multinomial_shape
)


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
