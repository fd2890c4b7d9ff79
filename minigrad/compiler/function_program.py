"""From a function's trace to its program: the passes, and what runs forward and backward."""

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
from .training import Training


class Interface(NamedTuple):
    """How a trace meets the code around it."""

    inputs: Vars  # the weights, then other tensors from outside, and then the arguments
    on_graph: Vars  # those of them that the linked results lead back to
    immutable: int  # how many of them come before the arguments
    results: Vars
    linked: Vars  # the results that are tensors with a graph behind them
    weights: Mapping[Tensor, Var]
    tensors: Mapping[Var, weakref.ref[Any] | None]  # to tell which inputs are parameters
    trained: set[Tensor]  # the weights that require a gradient
    had_grad: Mapping[Tensor, bool]
    norms: list[int]  # the clipping events whose norms are returned


class Options(NamedTuple):
    """Those of a compiled function. All its programs share them."""

    backend: Backend
    runs_passes: bool  # They change the rounding. Without them it has the plain call's very bits.
    shows_regions: bool  # in `programs`, if it has no scan


class FunctionProgram:
    """It is for one set of shapes. The loops in it are for any, so another set builds no C."""

    def __init__(self, trace: FunctionTrace, interface: Interface, options: Options) -> None:
        self.trace, self.interface = trace, interface
        self.constants = {var: node.value for var, node in trace.constants.items()}
        self.levels = _levels([var for var in interface.linked if var in trace.requiring])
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
        if trace.events:  # It saves nothing: a later backward pass is rare, and computes it again.
            self.training = Training(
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
            """A value that is inside a region, or is not needed, gets no replacement."""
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
                self.draws.append((old, (Var(old.type),)))
                return self.draws[-1][1][0]
            if old.primitive is LOOP and (count := len(old.params["call"].trace.draws)):
                steps = len(old.params["call"].steps)
                series = tuple(Var(Type((steps, *x.shape), x.dtype)) for x in inputs[-count:])
                self.draws.append((old, series))
                return replace(old, inputs=inputs[:-count] + series)
            return None

        return rewritten([var for var in self.trace.variables if var.primitive], rule)

    def draw(self, traced: Mapping[Var, Node] | None) -> Arrays:
        """The values of the inputs that follow those of the interface: new, or as `traced`."""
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
        """Those of a level's node: the inputs, and the results of the levels before it."""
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
        saved: dict[Var, None] = {}
        for level, results in enumerate(self.levels):
            gradients = self._gradients(level, results)[1].values()
            for var in operations_behind(gradients, [*self._forward, *self._of_loops.values()]):
                for x in var.inputs:
                    while x in self._forward and _is_free(x):
                        x = x.inputs[0]
                    if x in self._forward:
                        saved[x] = None
        return (*saved, *self._of_loops.values())

    def backward(self, level: int, given: Vars) -> tuple[Runner, list[int]]:
        """What takes the inputs, the saved values and the gradients of the `given` results.

        The list says of which of the level's operands its outputs are the gradients.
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
        """The trace's variables that the program has, and what computes them from the inputs."""
        traced = tuple(var for var in self.new if var.primitive)
        return traced, self._runner(self.inputs, self.of(traced))


def _levels(results: list[Var]) -> list[Vars]:
    """The results that require a gradient, in groups that each depend on earlier groups only.

    Each group gets a node of its own, so that `mg.grad(loss, logits)` finds a path between them.
    """
    depth: dict[Var, int] = {}  # the most results on a path to a value, without itself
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


def _is_free(var: Var) -> bool:
    """Whether it is only a view of its operand, which is better saved in its place."""
    return (
        len(var.inputs) == 1 and var.primitive is not None and var.primitive.effect is Effect.VIEWS
    )
