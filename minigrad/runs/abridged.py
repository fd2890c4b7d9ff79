"""A recording in which each compiled scan is expanded for a few steps only.

Those steps show which runs there are, and what each has, just as the whole graph would. The numbers
for all the steps come from the compiler; see compiler/series.py.
"""

from __future__ import annotations

from collections import defaultdict
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from ..autograd.core import (
    Gradients,
    Node,
    add_contribution,
    pull_back,
    reaching,
    topological,
    unbroadcast,
)
from ..autograd.passive import PassiveNode
from ..autograd.tensor import Tensor
from ..tracing.loops import LOOP, Expansion, expanded, explicit_copy
from .loops import Loop, Reading
from .recording import Recording

# The compiler's object for one scan, and its name for a value within the step. Both are typed as
# Any because the library must work without the compiler, and so cannot import them.
Series: TypeAlias = Any
Place: TypeAlias = Any

SHORT = 32  # For runs of up to this many steps, building the whole graph is just as quick.


def for_history(tensor: Tensor) -> Recording:
    """An abridged recording if that is sure to give the same arrays, and else the whole one."""
    if not isinstance(tensor, Tensor):
        return Recording(tensor, "history")
    inlined = explicit_copy(tensor.node, _expanded_function)  # Now each scan is a node of its own.
    order = topological(inlined.get(tensor.node, tensor.node))
    loops = [node for node in order if node.primitive is LOOP]
    scans = {node: node.params["call"].through_time(node) for node in loops}
    if (
        all(scans.values())
        and any(len(scan.steps) > SHORT for scan in scans.values())
        and not any(isinstance(node, PassiveNode) and node.is_cut for node in order)
    ):
        recording = Abridged(tensor, inlined, order, scans)
        if all(map(recording.stands_for_all, recording.loops)):
            return recording
    return Recording(tensor, "history")


def _expanded_function(node: Node) -> Expansion | None:
    return expanded(node) if node.params["call"].is_function else None


class Abridged(Recording):
    """A recording whose nodes show the structure of each run, but hold no numbers."""

    def __init__(
        self,
        tensor: Tensor,
        inlined: dict[Node, Node],
        order: list[Node],
        scans: dict[Node, Series],
    ) -> None:
        """`order` is the `inlined` copy of the graph, with one node for each compiled scan."""
        self._original, self._recorded, self._scans = tensor.node, order, scans
        copies = explicit_copy(order[-1], lambda x: scans[x].abridged)
        copies |= {node: copies[copy] for node, copy in inlined.items() if copy in copies}
        super().__init__(Tensor.of(order[-1]), "history", copies=copies)
        by_run = {scan.run: scan for scan in self._scans.values()}
        self._scan_of = {x: by_run[x.pieces[0]] for x in self.loops if x.pieces[0] in by_run}
        self._places: dict[Node, Place] = {}
        for loop, scan in self._scan_of.items():
            self._places |= {x: at for n, at in scan.places.items() if (x := self.by_serial.get(n))}
            early = np.arange(scan.early.start, scan.early.stop, scan.early.step)
            loop.alike[scan.early[0]] = early
            if scan.run.mask is not None and scan.early[0] in loop.real:
                loop.real[scan.early[0]] = scan.run.mask[early]
        # A scan computes all its arrays at once. Each waits here until `through_time` takes it.
        self._ready: dict[tuple[Series, bool], dict[Place, list[np.ndarray]]] = defaultdict(dict)
        self._initial: dict[Node, np.ndarray] | None = None

    @cached_property
    def whole(self) -> Recording:
        return Recording(Tensor.of(self._original), "history")

    def stands_for_all(self, loop: Loop) -> bool:
        """Whether a run is one compiled scan, and its omitted steps are just like its first."""
        scan = self._scan_of.get(loop)
        if scan is None or len(loop.pieces) > 1 or loop.beside:
            return False
        places = [{*map(self._places.get, each.values())} for each in loop.tensors.values()]
        # The states that a step must hand on decide those that the step before must hand on. So
        # if two neighbouring steps agree, all the earlier ones do too.
        handed_on = {frozenset(name for name, at in loop.carries if at == t) for t in scan.kept[:2]}
        is_steady = len(handed_on) == 1 or len(scan.early) == 1
        return is_steady and all(len(each) == 1 and None not in each for each in places)

    def through_time(
        self, loop: Loop, name: str, series: dict[int, Reading], gradient: bool
    ) -> np.ndarray:
        scan, place = self._scan_of[loop], self._places[next(iter(series.values())).node]
        if not self._ready[scan, gradient].get(place):
            if gradient:
                self._sweep()
            else:
                places = self._places_in(loop)
                self._ready[scan, False] = _by_place(places, scan.values(places))
        array = self._ready[scan, gradient][place].pop()[: loop.length]
        is_missing = np.ones(len(array), bool)
        is_missing[loop.steps_of(series)] = False
        array[is_missing] = np.nan if array.dtype.kind == "f" and not gradient else 0
        return array

    def gradient(self, node: Node) -> np.ndarray:
        initial = self._sweep() if self._initial is None else self._initial
        return initial[node] if node in initial else np.zeros_like(node.value)

    def _places_in(self, loop: Loop) -> list[Place]:
        nodes = [next(iter(series.values())) for series in loop.tensors.values()]
        inputs = [self._scan_of[loop].trace.xs[number] for number in loop.inputs]
        return [*(self._places[node] for node in nodes), *inputs]

    @np.errstate(all="ignore")
    def _sweep(self) -> dict[Node, np.ndarray]:
        """Backpropagate through the recorded graph, and return the initial states' gradients.

        A scan's own backward rule gives only what training needs, so each scan is asked for its
        gradients at every step instead. Those are left in `_ready`.
        """
        root, initial = self._recorded[-1], dict[Node, np.ndarray]()
        totals: Gradients = {root: np.ones_like(root.value)}
        wanted = reaching(self._scans, self._recorded)
        loop_of = {scan: loop for loop, scan in self._scan_of.items()}
        for node in filter(wanted.__contains__, reversed(self._recorded)):
            grad = unbroadcast(totals.pop(node), node) if node in totals else None
            if scan := self._scans.get(node):
                loop, places = loop_of.get(scan), []
                if loop:
                    # `future_grads` takes one array for each state that is handed on. With
                    # padding, `grads` takes another.
                    places = self._places_in(loop) + [*loop.states] * (2 if loop.real else 1)
                grads = [None] * len(node.value) if grad is None else grad
                arrays, first, contributions = scan.gradients(places, grads, wanted)
                self._ready[scan, True] = _by_place(places, arrays)
                if loop:
                    initial |= {x: first[name] for name, x in loop.initial.items() if name in first}
                for operand, contribution in contributions:
                    add_contribution(totals, operand, contribution)
            elif grad is not None:
                pull_back(node, grad, wanted, totals)
        self._initial = initial
        return initial


def _by_place(places: list[Place], arrays: list[np.ndarray]) -> dict[Place, list[np.ndarray]]:
    grouped = defaultdict(list)
    for place, array in zip(places, arrays):
        grouped[place].append(array)
    return dict(grouped)
