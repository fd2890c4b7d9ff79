"""Ways to initialise parameters. Each writes in place and returns its argument."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from ..autograd import hints
from ..autograd.arrays import unmasked
from ..autograd.core import Effect
from ..autograd.creation import generator
from ..autograd.tensor import Tensor
from .cells import LSTMCell
from .module import AnyModule, Module, modules_in

__all__ = ["chrono_", "constant_", "normal_", "orthogonal_", "uniform_", "xavier_uniform_"]


def _check_fillable(tensor: Tensor, caller: str) -> None:
    if not isinstance(tensor, Tensor):
        raise ValueError(
            f"{caller} fills a tensor; got {type(tensor).__name__}. Pass p, not p.data."
        )
    made_by = tensor.node.primitive
    is_view = made_by and (made_by.effect is Effect.VIEWS or made_by.detaches)
    if is_view or (tensor.requires_grad and tensor.node.inputs):
        raise ValueError(
            f"{caller} got a computed tensor, such as a slice, and would leave the parameter "
            f"unchanged. Write `p.data[rows] = nn.init.{caller}(mg.zeros(shape)).data`."
        )
    if tensor.dtype.kind != "f":
        raise TypeError(f"{caller} fills a tensor of floats; got {tensor.dtype}. Use float32.")


def _matrix_shape(tensor: Tensor, caller: str) -> tuple[int, int]:
    if not isinstance(tensor, Tensor) or tensor.ndim < 2:
        raise ValueError(f"{caller} fills a tensor of at least two axes; got {tensor!r:.60}.")
    _check_fillable(tensor, caller)
    return tensor.shape[0], math.prod(tensor.shape[1:])


def constant_(tensor: Tensor, val: float) -> Tensor:
    """Fill a tensor in place with `val`, and return it."""
    _check_fillable(tensor, "constant_")
    tensor.data = np.full(tensor.shape, float(unmasked(val)))
    return tensor


def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0) -> Tensor:
    """Fill a tensor in place with uniform draws from `a` to `b`, and return it."""
    _check_fillable(tensor, "uniform_")
    if not -math.inf < a <= b < math.inf:
        raise ValueError(f"uniform_ needs finite bounds with a <= b; got a={a} and b={b}.")
    tensor.data = generator().uniform(a, b, tensor.shape)
    return tensor


def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
    """Fill a tensor in place with normal draws, and return it."""
    _check_fillable(tensor, "normal_")
    if not 0 <= std < math.inf:
        raise ValueError(f"normal_ needs a finite std of at least 0; got {std}.")
    tensor.data = generator().normal(mean, std, tensor.shape)
    return tensor


def orthogonal_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    """Fill a tensor in place with a random orthogonal matrix times `gain`, and return it.

    The rows or the columns are orthonormal, whichever are fewer. Axes after the first are
    flattened.
    """
    rows, columns = _matrix_shape(tensor, "orthogonal_")
    q, r = np.linalg.qr(generator().standard_normal((max(rows, columns), min(rows, columns))))
    q *= np.sign(np.diag(r))  # QR's choice of signs would bias the draw
    tensor.data = gain * (q if rows >= columns else q.T).reshape(tensor.shape)
    return tensor


def xavier_uniform_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    """Fill a tensor in place with uniform draws of variance 2 gain² / (fan in + fan out)."""
    rows, fan_in = _matrix_shape(tensor, "xavier_uniform_")
    fan_out = rows * math.prod(tensor.shape[2:])
    bound = gain * math.sqrt(6 / (fan_in + fan_out))
    tensor.data = generator().uniform(-bound, bound, tensor.shape)
    return tensor


def chrono_(lstm: AnyModule, t_max: float) -> AnyModule:
    """Give an LSTM's units memories of up to `t_max` steps.

    Each forget bias becomes log u, for u uniform in [1, t_max - 1], and each input bias -log u.
    """
    modules = modules_in(lstm) if isinstance(lstm, Module) else ()
    biases = [(cell.bias_ih, cell.bias_hh) for cell in modules if isinstance(cell, LSTMCell)]
    present = [(ih, hh) for ih, hh in biases if ih is not None and hh is not None]
    if not biases or len(present) < len(biases):
        raise ValueError(f"chrono_ needs an LSTM or LSTMCell with biases; got {lstm!r}.")
    if not 2 <= t_max < math.inf:
        raise ValueError(f"t_max is the longest memory in steps, at least 2; got {t_max}.")
    for bias_ih, bias_hh in present:
        size = len(bias_ih) // 4
        forget = np.log(generator().uniform(1, t_max - 1, size))
        bias_ih.data[: 2 * size] = np.concatenate([-forget, forget])
        bias_hh.data[: 2 * size] = 0
    return lstm


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        hints.refuse("nn.init", name, f"module {__name__!r}")
