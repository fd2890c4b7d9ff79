"""What `draw` and `history` both start from: an explicit graph, its runs and its gradients."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from ..autograd.core import Gradients, Node, pull_back, sweep, topological, unbroadcast
from ..autograd.passive import MAX_BYTES, MAX_OPERATIONS, PassiveNode
from ..autograd.provenance import Call
from ..autograd.tensor import Seed, Tensor
from ..tracing.loops import explicit_copy
from .elements import is_plain
from .joining import find_loops
from .loops import Loop, Reading


class Recording:
    """The graph behind a tensor. Reading it changes neither the graph nor any `.grad`."""

    def __init__(
        self,
        tensor: Tensor,
        caller: str,
        gradients: bool = True,
        copies: dict[Node, Node] | None = None,
    ) -> None:
        if not isinstance(tensor, Tensor):
            raise TypeError(
                f"{caller} takes one Tensor, such as a loss or a layer's outputs; got "
                f"{type(tensor).__name__}. Run the model, and pass a tensor that it gave."
            )
        self.copies = copies or explicit_copy(tensor.node)
        self.root = self.copies.get(tensor.node, tensor.node)
        self.order = topological(self.root)
        self.has_gradients = bool(gradients) and tensor.size == 1 and tensor.dtype.kind == "f"
        self._wanted: set[Node] | None = None
        self._refuse_cuts(caller)

    def _refuse_cuts(self, caller: str) -> None:
        """Raise if the graph was cut short where a run needs it.

        A long chain that requires no gradient is cut to bound its memory; see autograd/passive.py.
        That does no harm if every run began after the last cut.
        """
        cuts = [node for node in self.order if isinstance(node, PassiveNode) and node.is_cut]
        if cuts and not (self.loops and cuts[-1].serial < next(iter(self.loops[0].step_of)).serial):
            raise RuntimeError(
                f"{caller} needs the whole graph, and this one was cut. Where nothing requires a "
                f"gradient, a chain is recorded for up to {MAX_OPERATIONS:,} operations outside "
                f"scans, or {MAX_BYTES >> 20:,} MB. Have the input require a gradient, or "
                "start from a state that went through mg.detach."
            )

    @property
    def whole(self) -> Recording:
        """The recording that has every step; see abridged.py."""
        return self

    def focus_on(self, nodes: Iterable[Node]) -> None:
        """Save time and memory: keep only the gradients of states, weights and these nodes."""
        wanted = {*nodes, *(self._wanted or ())}
        wanted.update(self.trained)
        for loop in self.loops:
            wanted.update(loop.carries.values())
            for reading in loop.readings.values():
                wanted.update([reading.node], reading.readers)
            wanted.update(*(series.values() for series in loop.states.values()))
        if wanted != self._wanted:
            self._wanted = wanted
            vars(self).pop("gradients", None)

    @cached_property
    def by_serial(self) -> dict[int, Node]:
        """The nodes, by the serials that they had when they were recorded."""
        originals = self.copies or {node: node for node in self.order}
        return {old.serial: new for old, new in originals.items()}

    def came_from(self, leaf: Node) -> Node | None:
        """The node that a leaf such as an `argmax` came from, though no edge leads back to it."""
        serials = leaf.came_from if isinstance(leaf, PassiveNode) else ()
        return next((self.by_serial[each] for each in serials if each in self.by_serial), None)

    @cached_property
    def loops(self) -> list[Loop]:
        return find_loops(self.order, self.by_serial)

    @cached_property
    def trained(self) -> list[Node]:
        return [node for node in self.order if node.requires_grad and not node.inputs]

    @cached_property
    def constants(self) -> set[Node]:
        """The leaves that composite functions made after their first operation, and `grad`'s 1."""
        began: dict[Call, int] = {}
        younger: list[Node] = [node for node in self.order if isinstance(node, Seed)]
        for node in self.order:
            if call := node.scope.function:
                start = began.setdefault(call, node.serial)
                younger += [each for each in node.inputs if each.serial >= start]
        return set(filter(is_plain, younger))

    @cached_property
    def gradients(self) -> dict[Node, np.ndarray]:
        """The derivative of the root by each float node that a gradient reaches."""
        seeds = {self.root: np.ones_like(self.root.value)}
        targets = {node for node in self._wanted or self.order if node.value.dtype.kind == "f"}
        with np.errstate(all="ignore"):  # an overflow is something to show, not to warn of
            return sweep(self.order, seeds, targets)

    def gradient(self, node: Node) -> np.ndarray:
        """The derivative of the root by a node, whether or not training would work it out."""
        found = self.gradients.get(node)
        return np.zeros_like(node.value) if found is None else found

    def through(self, reading: Reading) -> np.ndarray:
        """The part of a tensor's gradient that comes by way of one reading of it."""
        if not reading.uses:
            return self.gradient(reading.node)
        return gradient_through(reading, self.gradients)

    def future_gradient(self, loop: Loop, name: str, step: int) -> np.ndarray:
        """The part of a state's gradient that comes back from the run's later steps."""
        reading = loop.readings.get((name, step))
        return self.through(reading) if reading else np.zeros_like(loop.states[name][step].value)

    def state_gradient(self, loop: Loop, name: str, step: int) -> np.ndarray:
        """The total derivative by a state after a step. A padded row only hands it on."""
        gradient = self.gradient(loop.states[name][step])
        carry = loop.carries.get((name, step))
        return loop.where_real(step, gradient, self.gradient(carry) if carry else 0)

    def through_time(
        self, loop: Loop, name: str, series: dict[int, Reading], gradient: bool
    ) -> np.ndarray:
        """Stack a tensor's values or gradients. A missing step has value NaN and gradient 0."""
        rows = {t: self.through(x) if gradient else x.node.value for t, x in series.items()}
        shapes = {row.shape for row in rows.values()}
        if len(shapes) > 1:
            raise ValueError(
                f"{name!r} changes shape from step to step, {sorted(shapes)[:2]}, so it cannot be "
                "one array. Pad it to one shape, or leave it without a name."
            )
        first = next(iter(rows.values()))
        filler = np.full_like(first, np.nan if first.dtype.kind == "f" and not gradient else 0)
        return np.stack([rows.get(step, filler) for step in range(loop.length)])

    def shows_gradient(self, node: Node) -> bool:
        return self.has_gradients and node.value.dtype.kind == "f"


@np.errstate(all="ignore")
def gradient_through(reading: Reading, gradients: Gradients) -> np.ndarray:
    """The sum of the contributions that a reading's uses make to the tensor's gradient."""
    total = np.zeros_like(reading.node.value)
    for use in reading.uses:
        reader, stand_in = use.reader, Node(use.operand.value)
        if reader in gradients and total.dtype.kind == "f":
            # The reader may take the tensor twice. A stand-in gets only this use's contribution.
            inputs = list(reader.inputs)
            inputs[use.position] = stand_in
            alone = Node(reader.value, reader.primitive, tuple(inputs), reader.params)
            contributions: Gradients = {}
            pull_back(alone, gradients[reader], [stand_in], contributions)
            if contributions:
                total += use.part_of(unbroadcast(contributions[stand_in], stand_in))
    return total


def norm(array: np.ndarray) -> float:
    return float(norms(np.asarray(array)[None])[0])


@np.errstate(all="ignore")
def norms(arrays: np.ndarray) -> np.ndarray:
    """The Euclidean norm of each row. Rows are scaled first, since 1e-200 squared would be 0."""
    sizes = np.abs(arrays.reshape(len(arrays), -1), dtype=np.float64)
    largest = sizes.max(1, initial=0)
    sizes /= largest[:, None]
    scaled = largest * np.sqrt(np.einsum("ij,ij->i", sizes, sizes))
    return np.where((largest == 0) | ~np.isfinite(largest), largest, scaled)
