"""What a primitive's shape rule gives.

`primitive.shape_rule(*shapes, **params)` tells the shape of the result, and how its axes come from
those of the operands. It is asked only about operations that NumPy has accepted, so it need not
check them. A primitive without one is opaque: nothing is assumed of it, and it is not compiled.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

Shape = tuple[Any, ...]  # integers; in a compiled program, also sizes that are not known yet
Axis = tuple[int, int]  # (an operand's position or RESULT, one of that value's axes)
RESULT = -1


class ShapeInfo(NamedTuple):
    shape: Shape  # of the result

    # For each operand, {its axis: the result's axis} for the axes along which the operation mixes
    # nothing, such as a batch axis. Pictures follow time along them.
    kept_axes: Sequence[dict[int, int]]

    # The two fields below let one compiled program serve many sizes. An axis that is in neither,
    # nor in `kept_axes`, has its length built into the program, which is always safe.

    # Groups of axes that may have any length, if it is the same within the group.
    any_length: Sequence[Sequence[Axis]] = ()
    # Pairs of (old axes, new axes) that are split or merged, such as 128 into 4 and 32.
    regrouped: Sequence[tuple[Sequence[Axis], Sequence[Axis]]] = ()


def broadcast(*shapes: Shape, **params: Any) -> ShapeInfo:
    """NumPy's broadcasting: the last axes line up, and a size of 1 is repeated."""
    rank = max(map(len, shapes))
    result = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            if result[axis] == 1:
                result[axis] = size
    kept = [{axis: axis + rank - len(shape) for axis in range(len(shape))} for shape in shapes]
    return ShapeInfo(tuple(result), kept)


ELEMENTWISE: dict[str, Any] = {"shape_rule": broadcast, "elementwise": True}
