"""From a function's trace to its program: running the passes, and deriving the backward pass."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ..autograd.bundles import OUTPUT
from ..autograd.core import DISCRETE, Effect, Node
from ..autograd.creation import DRAW
from ..autograd.tensor import Tensor
from ..backends import Backend
from ..tracing.functions import ON_ARRAYS, FunctionTrace
from ..tracing.ir import Type, Var, Vars, cached_property, operations_behind, rewritten
from ..tracing.loops import LOOP
from . import derive
from .draws import Draws
from .executable import Arrays
from .lookups import with_lookups
from .regions import Facts, with_regions
from .rows import merge_axes
from .runner import Runner
from .scan_call import ScanCall
from .training import TrainingProgram


class Interface(NamedTuple):
    """The inputs and results of a trace, as the code around it sees them."""

    inputs: Vars  # the weights, then other tensors from outside, and then the arguments
    on_graph: Vars  # the inputs that the linked results lead back to
    immutable: int  # how many inputs come before the arguments; their arrays never change
    results: Vars
    linked: Vars  # the results that are tensors with a graph behind them
    weights: Mapping[Tensor, Var]
    tensors: Mapping[Var, weakref.ref[Any] | None]  # to tell which inputs are parameters
    trained: set[Tensor]  # the weights that require a gradient
    had_grad: Mapping[Tensor, bool]
    norms: list[int]  # the clipping events whose norms are returned


class Options(NamedTuple):
    """The options of a compiled function, which all its programs share."""

    backend: Backend
    runs_passes: bool  # Passes change the rounding. Without them, results match the plain call.
    shows_regions: bool  # whether `programs` lists the regions, if the function has no scan


class FunctionProgram:
    """A function's program for one set of shapes.

    The loops in it serve any shapes, so the program for another set needs no new C.
    """

    def __init__(self, trace: FunctionTrace, interface: Interface, options: Options) -> None:
        self.trace, self.interface = trace, interface
        self.constants = {var: node.value for var, node in trace.constants.items()}
        self.levels = _levels([var for var in interface.linked if var in trace.requiring])
        # Gradients must arrive at the results of the earlier levels, so no pass may optimise them
        # away. The passes call these the cuts.
        cuts = {var for level in self.levels[:-1] for var in level}

        roots = [var for event in trace.events if event.kind == "backward" for var in event.args]
        ends = [*interface.results, *roots, *trace.flags.values()]
        # What may raise an error must run even if nothing needs it.
        needed = set(operations_behind(ends))
        unused = [var for var in trace.variables if var not in needed and _may_raise(var)]
        self.draws: list[tuple[Var, Vars]] = []  # each draw or loop, with the inputs it fills
        self.new = self._with_draws_as_inputs()  # the program's variable for each of the trace's
        drawn = tuple(x for _, inputs in self.draws for x in inputs)
        self.inputs = interface.inputs + drawn

        if options.runs_passes:
            self._run_passes(ends + unused, cuts, options)

        self._forward = set(operations_behind(self.of(interface.results)))
        self._of_loops: dict[tuple[Var, int], Var] = {}  # what each loop saves, by its number
        self.training = None
        outputs, more_inputs = self.of(interface.results), tuple[Var, ...]()
        self.saved: Vars = ()
        # A function that trains saves nothing. A further backward pass through its results is rare,
        # and computes what it needs again.
        if trace.events:
            self.training = TrainingProgram(
                trace.events, self.new, interface.weights, interface.had_grad, interface.trained,
                options.backend,
            )  # fmt: skip
            norms = tuple(self.training.norms[number] for number in interface.norms)
            checks = tuple(self.training.norms.values()) + self.of(unused)
            outputs += norms + self.training.outputs + checks
            more_inputs = tuple(self.training.inputs)
        else:
            self.saved = self._read_by_backward()
            outputs += self.saved + self.of(unused)
        self.forward = self._runner(self.inputs + more_inputs, outputs)
        calls = [var.params["call"] for var in self.forward.operations if var.primitive is LOOP]
        scans = [x.params["call"].program for x in trace.variables if x.primitive is LOOP]
        others = [call.program for call in calls if isinstance(call, ScanCall)]
        self.programs = scans or (others if options.shows_regions else [])
        self._backwards: dict[Any, tuple[Runner, list[int]]] = {}

    def _run_passes(self, ends: list[Var], cuts: set[Var], options: Options) -> None:
        def operations() -> Vars:
            return operations_behind(self.of(ends))

        def facts() -> Facts:
            return Facts(options.backend, self._requiring(operations()), self.interface.tensors)

        def take(replacements: Mapping[Var, Var]) -> None:
            """Apply a pass's replacements. Values inside a region, or not needed, are dropped."""
            kept = {old: x for old, x in self.new.items() if x in replacements or not x.primitive}
            self.new = {old: replacements.get(x, x) for old, x in kept.items()}

        take(with_lookups(operations(), set(self.of(cuts)), facts()))
        take(merge_axes(operations(), self.constants, set(self.of(cuts))))
        if options.backend != "numpy":
            take(with_regions(operations(), set(self.of(ends)), set(self.of(cuts)), facts()))

    def of(self, traced: Iterable[Var]) -> Vars:
        """The program's variables for those of the trace."""
        return tuple(self.new.get(var, var) for var in traced)

    def _runner(self, inputs: Vars, outputs: Vars) -> Runner:
        return Runner(inputs, outputs, self.constants, self.interface.immutable)

    def _requiring(self, operations: Vars) -> set[Var]:
        """The values among these operations and the inputs that require a gradient."""
        found = {var for var in self.interface.inputs if var in self.trace.requiring}
        for var in operations:
            assert var.primitive
            has_rules = var.is_recorded and var.primitive.differentiable
            if has_rules and var.dtype.kind not in DISCRETE and not found.isdisjoint(var.inputs):
                found.add(var)
        return found

    # Random numbers are drawn before the program runs, in the order of the plain call.

    def _with_draws_as_inputs(self) -> dict[Var, Var]:
        def rule(old: Var, inputs: Vars) -> Var | None:
            if old.primitive is DRAW:
                drawn = Var(old.type)
                self.draws.append((old, (drawn,)))
                return drawn
            if old.primitive is LOOP and (count := len(old.params["call"].trace.draws)):
                steps = len(old.params["call"].steps)
                series = tuple(Var(Type((steps, *x.shape), x.dtype)) for x in inputs[-count:])
                self.draws.append((old, series))
                return replace(old, inputs=inputs[:-count] + series)
            return None

        return rewritten([var for var in self.trace.variables if var.primitive], rule)

    def draw(self, traced: Mapping[Var, Node] | None) -> Arrays:
        """The program's random inputs: newly drawn, or those of the `traced` call if given."""
        drawn: dict[Var, Arrays] = {}
        for var, inputs in self.draws:
            if var.primitive is DRAW:
                drawn[var] = [traced[var].value if traced else DRAW.forward(**var.params)]
                continue
            call = var.params["call"]
            if traced:
                draws = traced[var].params["call"].draws
            else:  # The loop's last operands are the draws of its first step.
                firsts = [drawn[x][0] for x in var.inputs[-len(inputs) :]]
                draws = Draws(
                    dict(zip(call.trace.draws, firsts)), len(call.steps), call.run.reverse
                )
            drawn[var] = draws.between(0, len(call.steps))
        return [array for arrays in drawn.values() for array in arrays]

    # The backward pass, for a caller who differentiates the results

    def operands(self, level: int) -> Vars:
        """The operands of a level's node: the inputs, and the results of the earlier levels."""
        return (*self.interface.on_graph, *(var for each in self.levels[:level] for var in each))

    def _gradients(self, level: int, given: Sequence[Var]) -> tuple[Vars, dict[Var, Var]]:
        """A variable for the gradient of each `given` result, and the gradients of the operands."""
        seeds = tuple(Var(var.type) for var in given)
        targets = self.of(var for var in self.operands(level) if var in self.trace.requiring)
        operations = operations_behind(self.of(given), targets)
        found = derive.gradients(operations, [*zip(self.of(given), seeds)], targets)

        def rule(old: Var, inputs: Vars) -> Var | None:
            """Every backward pass must read a loop's saved values through the same variables."""
            if old.primitive is OUTPUT and inputs[0] in self._forward:
                return self._of_loops.setdefault((inputs[0], old.params["number"]), old)
            return None

        new = rewritten(operations_behind(found.values(), self._forward), rule)
        return seeds, {var: new.get(grad, grad) for var, grad in found.items()}

    def _read_by_backward(self) -> Vars:
        """The values of the forward pass that some backward pass reads."""
        saved: dict[Var, None] = {}
        for level, results in enumerate(self.levels):
            gradients = self._gradients(level, results)[1].values()
            for var in operations_behind(gradients, [*self._forward, *self._of_loops.values()]):
                for x in var.inputs:
                    while x in self._forward and _is_view(x):
                        x = x.inputs[0]
                    if x in self._forward:
                        saved[x] = None
        return (*saved, *self._of_loops.values())

    def backward(self, level: int, given: Vars) -> tuple[Runner, list[int]]:
        """The runner for a backward pass, and the positions of the operands that get a gradient.

        The runner takes the inputs, the saved values and the gradients of the `given` results.
        """
        if (level, given) not in self._backwards:
            seeds, found = self._gradients(level, given)
            operands = self.of(self.operands(level))
            places = [at for at, var in enumerate(operands) if var in found]
            outputs = tuple(found[operands[at]] for at in places)
            runner = self._runner(self.inputs + self.saved + seeds, outputs)
            self._backwards[level, given] = runner, places
        return self._backwards[level, given]

    @cached_property
    def every_value(self) -> tuple[Vars, Runner]:
        """The trace's variables that survive the passes, and a runner that computes them all."""
        traced = tuple(var for var in self.new if var.primitive)
        return traced, self._runner(self.inputs, self.of(traced))


def _levels(results: list[Var]) -> list[Vars]:
    """The results that require a gradient, in groups that each depend on earlier groups only.

    Each group gets a node of its own, so that `mg.grad(loss, logits)` finds a path between them.
    """
    depth: dict[Var, int] = {}  # the most results on any path that leads to a value
    is_result = set(results).__contains__
    for var in operations_behind(results):
        depth[var] = max([depth.get(x, 0) + is_result(x) for x in var.inputs], default=0)
    levels = sorted({depth[var] for var in results})
    return [tuple(var for var in results if depth[var] == level) for level in levels]


def _may_raise(var: Var) -> bool:
    if var.primitive is None or var.primitive is DRAW:
        return False
    has_integers = len(var.inputs) > 1 and any(x.dtype.kind in "iu" for x in var.inputs)
    checks = var.primitive.effect in (Effect.CHECKS, Effect.DRAWS)
    return has_integers or checks or var.primitive in (ON_ARRAYS, LOOP)


def _is_view(var: Var) -> bool:
    """Whether it is only a view of its operand, in which case the operand is saved instead."""
    return (
        len(var.inputs) == 1 and var.primitive is not None and var.primitive.effect is Effect.VIEWS
    )
