"""Which dtype each operand gets. It is NumPy's choice, except that a float tensor's dtype wins."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .arrays import FLOAT32, FLOAT64, plain_array, shared_copy, to_floats
from .core import Node, Primitive, Value, hooks
from .writes import Writable


def promoted_arrays(primitive: Primitive, operands: Sequence[Value]) -> Sequence[Value]:
    """The operands of an operation that has no tensor among them."""
    for operand in operands:
        if primitive.needs_floats or type(operand) is not np.ndarray:
            break
    else:  # The usual case, as in a rule: plain arrays that need no cast.
        return operands
    # Python's numbers stay as they are, so that NumPy gives them the dtype of the arrays.
    arrays = [x if isinstance(x, int | float) else plain_array(x) for x in operands]
    return [*map(to_floats, arrays)] if primitive.needs_floats else arrays


def promoted_nodes(primitive: Primitive, operands: Sequence[Value]) -> tuple[Node, ...]:
    """A node for each operand, of which at least one is a tensor."""
    nodes = []
    for operand in operands:
        if not isinstance(operand, Writable) or operand._buffer is not None:
            break
        node = operand._node
        if not node.requires_grad and node.value.dtype.kind != "f":
            break
        nodes.append(node)
    else:  # The usual case: float tensors that no one is writing to.
        return tuple(nodes)

    nodes, common = [], _common_dtype(primitive, operands)
    for position, operand in enumerate(operands):
        # An operand without a rule is an index or a condition, and keeps its own dtype.
        keeps_dtype = not primitive.promotes or (primitive.rules and not primitive.rules[position])
        dtype = None if keeps_dtype else common
        if not isinstance(operand, Writable):
            nodes.append(Node(shared_copy(operand, dtype)))
        elif dtype is None or operand.dtype.kind == "f":
            nodes.append(operand.node)
        else:
            nodes.append(operands[position].astype(dtype).node)
    return tuple(nodes)


def promoted_tensors(primitive: Primitive, operands: Sequence[Value]) -> list[Value]:
    """`promoted_nodes` as tensors, for a function that is made of several primitives."""
    return [hooks.tensor(node) for node in promoted_nodes(primitive, operands)]


def _common_dtype(primitive: Primitive, operands: Sequence[Value]) -> np.dtype | None:
    """The dtype for numbers, arrays and integer tensors: that of the widest float tensor."""
    floats = [x.dtype for x in operands if isinstance(x, Writable) and x.dtype.kind == "f"]
    if floats:
        return max(floats)
    if primitive.needs_floats:
        return FLOAT64
    return FLOAT32 if float in map(type, operands) else None
