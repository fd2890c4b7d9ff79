"""The graph: one node for each operation that ran, pointing back at its operands."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Final

from .primitive import Primitive
from .provenance import Scope

next_serial = itertools.count().__next__


@dataclass(eq=False, repr=False, slots=True)
class Node:
    """A value, and the operation that made it. A leaf has no primitive and no inputs.

    Nothing changes a node but for its name, and nothing writes to its value. So a graph can be
    differentiated or drawn at any later time. Nodes point only back in time, so dropping the last
    tensor frees the graph.
    """

    value: Final[Any]  # a NumPy array
    primitive: Final[Primitive | None] = None
    inputs: Final[tuple[Node, ...]] = ()
    params: Final[dict[str, Any]] = field(default_factory=dict)  # settings, such as an axis
    requires_grad: Final[bool] = False
    scope: Final[Scope] = field(default=Scope())  # where in the model it was made
    name: str | None = None
    serial: Final[int] = field(default_factory=next_serial, init=False)  # counts up with time

    def __repr__(self) -> str:
        kind = self.primitive.name if self.primitive else "leaf"
        return f"Node({kind}, shape={self.value.shape}, name={self.name!r})"


def topological(*roots: Node, after: int = -1) -> list[Node]:
    """The roots and all that they were computed from, in the order in which they were made.

    With `after`, it goes back no further than to the nodes made after that serial.
    """
    found, seen = list(dict.fromkeys(roots)), set(roots)
    for node in found:  # the list grows as it is read. Recursion would fail on deep graphs.
        for operand in node.inputs:
            if operand not in seen and operand.serial > after:
                seen.add(operand)
                found.append(operand)
    return sorted(found, key=attrgetter("serial"))
