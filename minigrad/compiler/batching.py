"""Running one step's operation for many steps in one call, with time as a new first axis."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ..autograd.graph import Node
from ..autograd.ops.indexing import ARRAY
from .loop import is_basic, op

Function = Callable[..., np.ndarray]


def batched(node: Node, timed: list[bool]) -> Function | None:
    """The node's operation as a function of many steps, or None if it must go step by step.

    `timed` says which operands have the time axis; the others are the same at every step.
    """
    assert node.primitive
    forward, name, params, shape = node.primitive.forward, op(node), node.params, node.value.shape

    def with_params(**changed: Any) -> Function:
        return functools.partial(forward, **(params | changed))

    if name == "matmul" and node.inputs[0].value.ndim == 1 and timed[1]:
        return None
    if node.primitive.elementwise or name in ("matmul", "row_dot"):
        return _aligned(with_params(), node, timed)
    if name in ("sum", "max", "min"):
        return with_params(axis=tuple(axis + 1 for axis in params["axis"]))
    if name in ("cumsum", "argmax") and params["axis"] is not None:
        return with_params(axis=params["axis"] % node.inputs[0].value.ndim + 1)
    if name == "transpose":
        return with_params(axes=(0, *(axis + 1 for axis in params["axes"])))
    if name == "reshape":
        return lambda x: x.reshape(len(x), *shape)
    if name == "broadcast_to":
        return _aligned(lambda x: np.broadcast_to(x, (len(x), *shape)), node, timed)
    if name in ("concatenate", "stack"):
        join = with_params(axis=params["axis"] + 1)
        return lambda *parts: join(*_all_timed(parts, timed))
    if name == "index" and params["key"] == (ARRAY,) and not timed[0]:  # rows of a fixed table
        return with_params()
    if name == "index" and is_basic(params["key"]):
        return with_params(key=(slice(None), *params["key"]))
    if name == "scatter" and all(map(is_basic, params["keys"])):
        keys = [(slice(None), *key) for key in params["keys"]]
        return lambda *parts: forward(*parts, keys=keys, shape=(len(parts[0]), *shape))
    return None


def _aligned(function: Function, node: Node, timed: list[bool]) -> Function:
    """Broadcasting lines up the last axes, so put the missing ones after the time axis."""
    missing = [
        has_time * (node.value.ndim - x.value.ndim) for x, has_time in zip(node.inputs, timed)
    ]
    if not any(missing):
        return function
    keys = [(slice(None), *[None] * count) if count else ... for count in missing]
    return lambda *operands, **out: function(*(x[key] for x, key in zip(operands, keys)), **out)


def _all_timed(parts: tuple[np.ndarray, ...], timed: list[bool]) -> list[np.ndarray]:
    steps = len(parts[timed.index(True)])
    return [x if has else np.broadcast_to(x, (steps, *x.shape)) for x, has in zip(parts, timed)]
