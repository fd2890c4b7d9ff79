"""What `draw` and `history` both start from: an explicit graph, its runs and its gradients."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property

import numpy as np

from ..autograd.graph import Node, expansions, topological
from ..autograd.sweep import sweep
from ..autograd.tensor import Tensor
from .loops import Loop, find_loops


class Recording:
    """The graph behind a tensor. Reading it changes neither the graph nor any `.grad`."""

    def __init__(self, tensor: Tensor, caller: str, gradients: bool = True) -> None:
        if not isinstance(tensor, Tensor):
            raise TypeError(
                f"{caller} takes one Tensor, such as a loss or a layer's outputs; got "
                f"{type(tensor).__name__}. Run the model, and pass a tensor that it gave."
            )
        self.copies = _explicit(tensor.node)
        self.root = self.copies.get(tensor.node, tensor.node)
        self.order = topological(self.root)
        self.has_gradients = bool(gradients) and tensor.size == 1 and tensor.dtype.kind == "f"
        self._is_wanted: Callable[[Node], bool] = lambda node: node.value.dtype.kind == "f"

    def focus_on(self, nodes: Iterable[Node]) -> None:
        """Save time and memory: keep only the gradients of these nodes, and of the states."""
        wanted = set(nodes)
        for loop in self.loops:
            wanted.update(loop.initial.values(), loop.carries.values())
            wanted.update(*(series.values() for series in loop.states.values()))
        self._is_wanted = {node for node in wanted if node.value.dtype.kind == "f"}.__contains__

    @cached_property
    def loops(self) -> list[Loop]:
        return find_loops(self.order)

    @cached_property
    def _gradients(self) -> dict[Node, np.ndarray]:
        seeds = {self.root: np.ones_like(self.root.value)}
        with np.errstate(all="ignore"):  # an overflow is something to show, not to warn of
            return dict(sweep(seeds, self._is_wanted))

    def gradient(self, node: Node) -> np.ndarray:
        """The derivative of the root by a node, whether or not training would work it out."""
        found = self._gradients.get(node)
        return np.zeros_like(node.value) if found is None else found

    def state_gradient(self, loop: Loop, name: str, step: int) -> np.ndarray:
        """The total derivative by a state after a step. A padded row only hands it on."""
        gradient = self.gradient(loop.states[name][step])
        carry = loop.carries.get((name, step))
        return loop.where_real(step, gradient, self.gradient(carry) if carry else 0)

    def shows_gradient(self, node: Node) -> bool:
        return self.has_gradients and node.value.dtype.kind == "f"


def _explicit(root: Node) -> dict[Node, Node]:
    """The nodes to use in place of compiled scans, and of everything computed from them."""
    stand_ins = expansions(root)
    if not stand_ins:
        return {}
    names = {explicit: node.name for node, explicit in stand_ins.items() if node.name}
    copies: dict[Node, Node] = {}

    def current(node: Node) -> Node:
        node = stand_ins.get(node, node)
        return copies.get(node, node)

    for node in topological(root, *stand_ins.values()):
        inputs = tuple(map(current, node.inputs))
        if node not in stand_ins and (inputs != node.inputs or node in names):
            copies[node] = replace(node, inputs=inputs, name=names.get(node, node.name))
    return copies | {node: current(node) for node in stand_ins}


def norm(array: np.ndarray) -> float:
    """The Euclidean norm. Scaling comes first, because the square of 1e-200 is 0."""
    sizes = np.abs(np.asarray(array, np.float64))
    largest = float(sizes.max(initial=0))
    if largest == 0 or not np.isfinite(largest):
        return largest
    return largest * float(np.linalg.norm((sizes / largest).ravel()))
