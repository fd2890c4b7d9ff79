"""A compiled function's call on the graph: a `LOOP` node, which can be expanded for pictures."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..autograd import bundles
from ..autograd.core import Node, Scope, Value, mode, next_serial, topological
from ..autograd.passive import passive_node
from ..autograd.provenance import Call
from ..autograd.setting import Setting
from ..autograd.tensor import Tensor
from ..tracing.functions import ON_ARRAYS
from ..tracing.ir import Var, Vars, operations_behind
from ..tracing.loops import LOOP, Expansion, LoopCall
from ..tracing.replay import ScopeMover, node_for
from .draws import Draws
from .executable import Arrays
from .function_program import FunctionProgram
from .tape import NO_TAPE

COMPILED = Call("compiled")


class ProgramRun:
    """One run of a program. The nodes that it puts on the graph share this."""

    def __init__(self, program: FunctionProgram, inputs: Arrays, saved: Arrays) -> None:
        self.program, self.inputs, self.saved, self.scope = program, inputs, saved, mode.scope
        self.programs = list(program.programs)  # `programs` tells calls apart by this list's id.
        self._explicit: _ExplicitGraph | None = None

    def on_graph(self, operands: list[Node], values: dict[Var, np.ndarray]) -> dict[Var, Tensor]:
        """Record these results on the graph, with one `LOOP` node for each level of them."""
        program, tensors = self.program, {}
        levels, requiring = program.levels or [()], program.trace.requiring
        passive = tuple(var for var in values if var not in requiring)
        for level, results in enumerate(levels):
            outputs = results + passive if level == len(levels) - 1 else results
            params = {"call": FunctionCall(self, level, outputs)}
            value = bundles.bundle([values[var] for var in outputs])
            if results:
                node = Node(value, LOOP, tuple(operands), params, True, self.scope)
            else:  # Within a module, a passive node keeps its operands for pictures.
                with Setting(mode, "scope", Scope((COMPILED,))):
                    node = passive_node(LOOP, tuple(operands), params, value)
            for number, var in enumerate(outputs):
                tensors[var] = bundles.output(
                    node, number, var in requiring, programs=self.programs
                )
                tensors[var].node.name = var.name
            operands = operands + [tensors[var].node for var in results]
        return tensors

    def explicit(self) -> _ExplicitGraph:
        self._explicit = self._explicit or _ExplicitGraph(self)
        return self._explicit


class FunctionCall(LoopCall):
    """The setting of the `LOOP` node for one level of results; see `function_program._levels`."""

    is_function = True

    def __init__(self, run: ProgramRun, level: int, results: Vars) -> None:
        self.run, self.level, self.results = run, level, results

    def backward(self, grads: Any, results: Any, operands: Sequence[np.ndarray]) -> list[Value]:
        run = self.run
        given = {var: grad for var, grad in zip(self.results, grads) if grad is not None}
        runner, places = run.program.backward(self.level, tuple(given))
        found: list[Value] = [None] * len(operands)
        for at, grad in zip(places, runner([*run.inputs, *run.saved, *given.values()])):
            found[at] = grad
        return found

    def expand(self, node: Node) -> Expansion:
        operands = dict(zip(self.run.program.operands(self.level), node.inputs))
        return self.run.explicit().up_to(self.results, operands)


class _ExplicitGraph:
    """The nodes that the plain call would have made, with the values that the program gave."""

    def __init__(self, run: ProgramRun) -> None:
        program = run.program
        self.trace, self.start = program.trace, next_serial()
        traced, runner = program.every_value
        with np.errstate(all="ignore"):
            self.known: dict[Var, Any] = dict(zip(traced, runner.run(run.inputs, NO_TAPE)[0]))
        self.inputs = dict(zip(program.inputs, run.inputs))
        self.new = program.new
        flags = {key: self.known[var] for key, var in self.trace.flags.items()}
        self.move = ScopeMover(self.trace.scope, run.scope, flags)
        # An input that is not on the graph is read only through `detach` or the like, so it is a
        # leaf.
        cut_off = set(program.interface.inputs) - set(program.interface.on_graph)
        self.nodes = {var: Node(self.inputs[var]) for var in cut_off}

    @np.errstate(all="ignore")
    def up_to(self, results: Vars, operands: dict[Var, Node]) -> Expansion:
        """Make the nodes from these operands to these results, reusing those of earlier levels."""
        nodes = self.nodes | operands
        arrays = [var for var in self.trace.variables if var.primitive is ON_ARRAYS]
        operations = operations_behind(results, [*nodes, *arrays])  # The arrays become leaves.
        needed = {*operations, *(x for var in operations for x in var.inputs)}
        for var in self.trace.variables:
            if var in needed and var not in nodes:
                nodes[var] = self.nodes[var] = self._node(var, nodes)
        serials = zip(self.trace.serials, self.trace.variables)
        self.move.renumber({old: nodes[var].serial for old, var in serials if var in nodes})
        outputs = [self.nodes[var] for var in results]
        return Expansion(topological(*outputs, after=self.start), outputs)

    def _node(self, var: Var, nodes: dict[Var, Node]) -> Node:
        if var in self.trace.constants:
            return replace(self.trace.constants[var])
        if var.primitive is ON_ARRAYS:
            return Node(self.known[var], name=var.name)
        scope = self.move(var.scope)
        if var.primitive is bundles.OUTPUT:
            with Setting(mode, "scope", scope), Setting(mode, "recording", var.is_recorded):
                requires_grad = var in self.trace.requiring
                node = bundles.output(
                    nodes[var.inputs[0]], var.params["number"], requires_grad
                ).node
            node.name = var.name
            return node
        if var.primitive is not LOOP:
            return node_for(var, nodes, scope, self.known.get(var))
        call, ran = var.params["call"], self.new[var]
        count, drawn = len(call.program.operands), len(call.trace.draws)
        draws = Draws.of([self.inputs[x] for x in ran.inputs[-drawn:]]) if drawn else None
        # If a pass changed the loop, it saved other values, so the loop as it was traced runs
        # again.
        value = bundles.bundle(self.known[var]) if ran.params["call"] is call else None
        params = {"call": replace(call, run=scope.run, draws=draws)}
        return node_for(replace(var, inputs=var.inputs[:count], params=params), nodes, scope, value)
