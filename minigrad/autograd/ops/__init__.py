"""The operations. Each primitive stands beside its derivative rules."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..primitive import PRIMITIVES
from .elementwise import (
    abs,
    add,
    astype,
    bitwise_and,
    bitwise_or,
    carry,
    clip,
    cos,
    detach,
    divide,
    equal,
    exp,
    greater,
    greater_equal,
    identity,
    invert,
    less,
    less_equal,
    log,
    log1p,
    maximum,
    minimum,
    multiply,
    negative,
    not_equal,
    overwritten,
    power,
    relu,
    sigmoid,
    sign,
    sin,
    softplus,
    sqrt,
    subtract,
    tanh,
    where,
)
from .indexing import getitem
from .products import matmul
from .reductions import argmax, cumsum, log_softmax, logsumexp, max, mean, min, softmax, sum, var
from .shapes import (
    broadcast_to,
    concatenate,
    expand_dims,
    flip,
    reshape,
    split,
    squeeze,
    stack,
    swapaxes,
    transpose,
)

# What a NumPy ufunc does when it meets a tensor.
UFUNCS: dict[Any, Callable[..., Any]] = {
    **{each.forward: each for each in PRIMITIVES.values() if isinstance(each.forward, np.ufunc)},
    np.matmul: matmul,
    np.positive: identity,
    np.square: lambda x: x * x,
    np.reciprocal: lambda x: 1 / x,
}
