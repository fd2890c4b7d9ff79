"""Many reverse sweeps at once, as a Jacobian needs: one for each of its rows.

One sweep is recorded, from a placeholder for the seed. Then its operations run again on all the
seeds together, which lie along a new first axis. So no rule has to know of that axis.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from . import ops
from .core import Node, Value, apply, mode, reaching, topological
from .ops.indexing import ALL, is_basic
from .setting import Setting
from .shape_rules import Shape
from .tensor import Tensor, as_tensor

MAX_ELEMENTS = 1 << 18  # Seeds go in groups, so that a group's largest value stays in the cache.


def placeholder(shape: Shape, dtype: np.dtype) -> Tensor:
    """A seed whose uses are recorded. A sweep is linear in its seed, so any values will do."""
    return Tensor.of(Node(np.ones(shape, dtype), requires_grad=True))


def unit_arrays(like: Value) -> np.ndarray:
    """The one-hot arrays of this shape, stacked: the identity matrix, as (size, *shape).

    To save memory, they are overlapping windows on a single row of zeros with a 1 in the middle.
    """
    line = np.eye(1, 2 * like.size, like.size, like.dtype)[0]
    windows = np.lib.stride_tricks.sliding_window_view(line, like.size)
    return windows[:0:-1].reshape(like.size, *like.shape)


def has_opaque_rules(nodes: Iterable[Node]) -> bool:
    """Whether a node comes from a compiled loop or from a user's primitive.

    Their rules cannot be given an axis of seeds, so they have to take one seed at a time.
    """
    return any(node.inputs and node.primitive and not node.primitive.shape_rule for node in nodes)


def for_each_seed(
    pull: Callable[[Value], Sequence[Value]], seeds: np.ndarray, one_by_one: bool, as_tensors: bool
) -> list[Value]:
    """Call `pull(seed)` for each seed, and stack each of its results over the seeds.

    Unless `one_by_one`, `pull` is called only once, on a placeholder tensor. It must then record
    its operations, which are replayed on whole groups of seeds.
    """
    wrap = Tensor if as_tensors else np.asarray
    if one_by_one and len(seeds):
        return [ops.stack(column) for column in zip(*(pull(wrap(seed)) for seed in seeds))]

    seed = placeholder(seeds.shape[1:], seeds.dtype)
    with Setting(mode, "recording", True):
        results = [as_tensor(each).node for each in pull(seed)]
    order = topological(*results, after=seed.node.serial)
    varying = reaching([seed.node], order)
    order = [node for node in order if node in varying]
    last_user = {x: node for node in order for x in node.inputs if x not in results}

    def fixed(node: Node) -> Value:
        return Tensor.of(node) if as_tensors else node.value

    def replay(group: np.ndarray) -> list[Value]:
        stacks = {seed.node: wrap(group)}
        for node in order:
            if not node.inputs:
                continue
            operands = [stacks[x] if x in varying else fixed(x) for x in node.inputs]
            stacks[node] = _batched(node, operands, len(group))
            for x in node.inputs:
                if last_user.get(x) is node:  # Free each value as soon as it is no longer needed.
                    stacks.pop(x, None)
        return [stacks[x] if x in varying else _repeated(fixed(x), len(group)) for x in results]

    largest = max(node.value.size or 1 for node in varying)
    count = max(MAX_ELEMENTS // largest, 1)  # of the seeds in a group
    groups = [replay(seeds[start : start + count]) for start in range(0, len(seeds) or 1, count)]
    return [ops.concatenate(column) for column in zip(*groups)]


def _batched(node: Node, operands: list[Value], count: int) -> Value:
    """A node's operation on new operands, some of which have a first axis of `count` seeds."""
    primitive, params, shape = node.primitive, node.params, (count, *node.value.shape)
    assert primitive
    has_seeds = [new.ndim > old.value.ndim for new, old in zip(operands, node.inputs)]
    if primitive.elementwise or primitive is ops.MATMUL or primitive is ops.BROADCAST_TO:
        # Broadcasting lines up the last axes, so the missing ones go after the new one.
        operands = [
            x[(ALL, *[None] * (len(shape) - x.ndim))] if has_them and x.ndim < len(shape) else x
            for x, has_them in zip(operands, has_seeds)
        ]
    elif has_index_arrays(params) and count:  # NumPy might put the arrays' axes before the new one.
        columns = [x if has_them else [x] * count for x, has_them in zip(operands, has_seeds)]
        return ops.stack([apply(primitive, *row, **params) for row in zip(*columns)])
    else:
        operands = [
            x if has_them else _repeated(x, count) for x, has_them in zip(operands, has_seeds)
        ]
    return apply(primitive, *operands, **with_first_axis(params, shape))


def _repeated(x: Value, count: int) -> Value:
    return ops.broadcast_to(x, (count, *x.shape))


def has_index_arrays(params: Mapping[str, Any]) -> bool:
    """Whether these are the settings of an index or a scatter that picks by arrays or booleans."""
    return not all(map(is_basic, params.get("keys", [params.get("key", ())])))


def with_first_axis(params: Mapping[str, Any], shape: Shape) -> dict[str, Any]:
    """An operation's settings, once its operands and its result of this `shape` have a new axis.

    The settings that speak of axes are recognised by name.
    """
    new = dict(params)
    if "axis" in params:
        axis = params["axis"]
        new["axis"] = tuple(each + 1 for each in axis) if isinstance(axis, tuple) else axis + 1
    if "axes" in params:
        new["axes"] = (0, *(each + 1 for each in params["axes"]))
    if "shape" in params:
        new["shape"] = shape
    if "key" in params:
        new["key"] = (ALL, *params["key"])
    if "keys" in params:
        new["keys"] = tuple((ALL, *key) for key in params["keys"])
    return new
