"""Layers without a time loop."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from ..autograd import ops
from ..autograd.creation import generator
from ..autograd.provenance import composite
from ..autograd.tensor import MaybeNone, Tensor, TensorLike
from ..recurrence import masks
from . import checks
from .functional import dropout_mask, linear
from .module import Module, Parameter


def uniform(shape: tuple[int, ...], fan: int, dtype: DTypeLike | None) -> Parameter:
    """A parameter drawn from ±1/√fan, as PyTorch draws them."""
    bound = 1 / math.sqrt(fan)
    return Parameter(generator().uniform(-bound, bound, shape), dtype=checks.float_dtype(dtype))


class Linear(Module):
    """`x @ weight.T + bias`, on the last axis.

    `weight` is (out_features, in_features). It and the bias start uniform in ±1/√in_features.
    """

    bias: Parameter | MaybeNone

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.in_features = checks.size("in_features", in_features)
        self.out_features = checks.size("out_features", out_features)
        self.weight = uniform((out_features, in_features), in_features, dtype)
        self.bias = uniform((out_features,), in_features, dtype) if bias else None

    def forward(self, x: TensorLike) -> Tensor:
        """Map (..., in_features) to (..., out_features)."""
        x = checks.layer_input(self, x, self.weight.dtype)
        checks.features(self, x, self.in_features)
        return linear(x, self.weight, self.bias)

    def extra_repr(self) -> str:
        """The two sizes, and whether the bias is left out."""
        bias = ", bias=False" if self.bias is None else ""
        return f"{self.in_features}, {self.out_features}{bias}"


class Embedding(Module):
    """A learnt vector for each token id. That of `padding_idx` starts at 0 and is not trained."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.num_embeddings = checks.size("num_embeddings", num_embeddings)
        self.embedding_dim = checks.size("embedding_dim", embedding_dim)
        table = generator().standard_normal((num_embeddings, embedding_dim))
        if padding_idx is not None:
            if -num_embeddings <= padding_idx < 0:  # A negative id counts from the end.
                padding_idx += num_embeddings
            table[checks.ids(padding_idx, num_embeddings, "Padding id").item()] = 0
        self.padding_idx = padding_idx
        self.weight = Parameter(table, dtype=checks.float_dtype(dtype))

    def forward(self, ids: TensorLike) -> Tensor:
        """Map integer ids of any shape to vectors, of shape (..., embedding_dim)."""
        ids = checks.ids(ids, self.num_embeddings, "Token id")
        rows = self.weight[ids]
        if self.padding_idx is None:
            return rows
        return ops.where((ids == self.padding_idx)[..., None], rows.detach(), rows)

    def extra_repr(self) -> str:
        """The two sizes, and any `padding_idx`."""
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.num_embeddings}, {self.embedding_dim}{padding}"


class _Norm(Module):
    """A layer that normalises the last axes, and may scale them by a learnt weight."""

    weight: Parameter | MaybeNone

    def __init__(self, sizes: int | Sequence[int], has_weight: bool, dtype: DTypeLike | None):
        shape, dtype = ops.shapes.as_shape(sizes), checks.float_dtype(dtype)
        self.normalized_shape = tuple(checks.size("normalized_shape", size) for size in shape)
        self.weight = Parameter(np.ones(shape, dtype)) if has_weight else None

    def _last_axes(self, x: Tensor) -> tuple[int, ...]:
        shape = self.normalized_shape
        if x.shape[-len(shape) :] != shape:
            raise ValueError(
                f"{type(self).__name__} expects a shape that ends in {shape}; got {x.shape}."
            )
        return tuple(range(-len(shape), 0))

    def extra_repr(self) -> str:
        """The shape that is normalised."""
        shape = self.normalized_shape
        return str(shape[0] if len(shape) == 1 else shape)


class LayerNorm(_Norm):
    """Normalise the last axes to mean 0 and variance 1, then apply a learnt weight and bias.

    `normalized_shape` has the sizes of those axes, and `eps` is added to the variance. Without
    `elementwise_affine`, there is no weight and no bias.
    """

    bias: Parameter | MaybeNone

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(normalized_shape, elementwise_affine, dtype)
        self.eps = eps
        zeros = np.zeros(self.normalized_shape, checks.float_dtype(dtype))
        self.bias = Parameter(zeros) if elementwise_affine and bias else None

    @composite
    def forward(self, x: TensorLike) -> Tensor:
        """Normalise `x`, whose shape ends in `normalized_shape`."""
        x = checks.layer_input(self, x, None if self.weight is None else self.weight.dtype)
        axes = self._last_axes(x)
        centred = x - x.mean(axes, keepdims=True)
        variance = (centred * centred).mean(axes, keepdims=True)
        y = centred * (1 / ops.sqrt(variance + self.eps))
        y = y if self.weight is None else y * self.weight
        return y if self.bias is None else y + self.bias


class RMSNorm(_Norm):
    """Scale the last axes to a mean square of 1, then by a learnt weight.

    `normalized_shape` has the sizes of those axes. `eps` is added to the mean square, and by
    default is the dtype's machine epsilon. Without `elementwise_affine`, there is no weight.
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(normalized_shape, elementwise_affine, dtype)
        self.eps = eps

    @composite
    def forward(self, x: TensorLike) -> Tensor:
        """Normalise `x`, whose shape ends in `normalized_shape`."""
        x = checks.layer_input(self, x, None if self.weight is None else self.weight.dtype)
        x = x if x.dtype.kind == "f" else x.astype(np.float32)
        mean_square = (x * x).mean(self._last_axes(x), keepdims=True)
        eps = float(np.finfo(x.dtype).eps) if self.eps is None else self.eps
        y = x * (1 / ops.sqrt(mean_square + eps))
        return y if self.weight is None else y * self.weight


class Dropout(Module):
    """In training, zero each value with probability `p`, and scale the rest by 1 / (1 - p)."""

    def __init__(self, p: float = 0.5) -> None:
        self.p = checks.probability("p", p)

    def forward(self, x: TensorLike) -> Tensor:
        """`x` times a random mask in training, and `x` itself after `eval()`."""
        x = checks.layer_input(self, x)
        return x * self._mask(x) if self.training and self.p else x

    def _mask(self, x: Tensor) -> Tensor:
        return dropout_mask(x, self.p)

    def extra_repr(self) -> str:
        """The probability `p`."""
        return str(self.p)


class LockedDropout(Dropout):
    """Dropout for use inside a cell or a step: all the steps of a sequence share one mask.

    Each use within the step has a mask of its own. A mask lasts for one `mg.scan`, across resets
    too, or for as long as a cell or a layer is called with the very state that it last returned.
    Any other state, even `mg.detach(state)`, starts a new sequence with new masks.
    """

    def _mask(self, x: Tensor) -> Tensor:
        if masks.current.masks is None:
            raise RuntimeError(
                "LockedDropout works inside an nn.Cell or the step of mg.scan; out here it cannot "
                "tell steps apart. For one mask along a whole (time, batch, features) sequence, "
                "write `x * drop(mg.ones(1, batch, features))` with an nn.Dropout."
            )
        user = (id(self), x.shape, x.dtype)
        return masks.current.masks.locked(user, lambda: dropout_mask(x, self.p))


class Tanh(Module):
    """`mg.tanh` as a layer."""

    def forward(self, x: TensorLike) -> Tensor:
        """The hyperbolic tangent of each element."""
        return ops.tanh(checks.layer_input(self, x))


class ReLU(Module):
    """`mg.relu` as a layer."""

    def forward(self, x: TensorLike) -> Tensor:
        """`max(x, 0)` for each element."""
        return ops.relu(checks.layer_input(self, x))
