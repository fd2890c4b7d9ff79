"""What a compiled function keeps of one traced call, and how it repeats that call."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping
from typing import Any, cast

from ..autograd.core import Node
from ..autograd.creation import generator
from ..autograd.tensor import Tensor
from ..autograd.versions import Version
from ..nn.recurrent import observed
from ..tracing.functions import Deviation, FunctionTracer
from ..tracing.ir import Type, Var, cached_property
from .declining import FAILURES, Obstacle
from .function_call import ProgramRun
from .function_program import FunctionProgram, Interface, Options
from .guard import Guard
from .results import ResultTemplate
from .training import is_built_in


class Entry:
    """A trace, the conditions under which it holds, and its program.

    It keeps no tensor argument and no weight's values, so it keeps no graph alive.
    """

    def __init__(
        self,
        tracer: FunctionTracer,
        guard: Guard,
        leaves: list[Any],
        results: ResultTemplate,
        options: Options,
    ) -> None:
        """`leaves` are the tensors and arrays among the arguments. This may raise `Obstacle`."""
        self.guard, self.results = guard, results
        self.layer_calls: list[Any] = []  # for `mg.truncated`, which checks how layers were called
        self.objects: list[Any] = []  # Arguments that are known by their ids must stay alive.
        self._options = options
        self.trace = trace = tracer.function_trace(results.nodes)
        nodes, self._had_grad = tracer.nodes, tracer.had_grad
        variables = {node: var for var, node in nodes.items()}
        results.bind(variables)

        # An argument is pinned if the function trains it, or also reaches it in another way. Later
        # calls must pass that same tensor. The other arguments are inputs of the program.
        weights, given = dict(guard.weights), [*zip(leaves, tracer.arguments)]
        if trace.events:
            weights |= {leaf: node for leaf, node in given if isinstance(node, Version)}
        known = {node: tensor for tensor, node in (guard.tensors | weights).items()}
        self._pinned = [(at, known[node]) for at, (_, node) in enumerate(given) if node in known]
        places = {node: at for at, (_, node) in enumerate(given) if node not in known}
        self._places = list(places.values())
        # Names that the function may read must stay the same, and those that it gives are repeated.
        self._read_names = [
            (at, tracer.first_names[tracer.arguments[at]])
            for at in self._places
            if guard.may_read_names and isinstance(leaves[at], Tensor)
        ]
        self._names = [(at, node.name) for node, at in places.items() if tracer.has_named(node)]

        for node, var in variables.items():
            is_new_weight = isinstance(node, Version) and tracer.is_new(node)
            if is_new_weight and (var.primitive or node not in known):
                raise Obstacle(
                    "uses a weight after stepping it. Compile one update at a time"
                    if cast(Version, node).updates
                    else "makes a tensor that requires a gradient. Make it outside"
                )

        # Any weight that the guard reached may affect what the function does, so all are checked at
        # each call. Only those that the trace uses are inputs of the program.
        used = {x: variables[node] for x, node in weights.items() if node in variables}
        for tensor in filter(weights.__contains__, self._had_grad):
            used.setdefault(tensor, Var(Type(tensor.shape, tensor.dtype)))
        self._weights = [*used, *(tensor for tensor in weights if tensor not in used)]
        self._kinds = _kinds([weights[tensor] for tensor in self._weights])
        self._captured = [node for node in set(guard.tensors.values()) if node in variables]

        others = [variables[node] for node in (*self._captured, *places)]
        inputs = (*used.values(), *others)
        # As in the plain call, no graph is kept alive that `detach` or `no_grad` has cut off.
        on_graph = {var for var, node in nodes.items() if node.inputs or not var.primitive}
        reached = _leaves_behind(results.linked, on_graph)
        self._on_graph = [at for at, var in enumerate(inputs) if var in reached]
        self.interface = Interface(
            inputs=inputs,
            on_graph=tuple(inputs[at] for at in self._on_graph),
            immutable=len(used) + len(self._captured),
            results=results.variables,
            linked=results.linked,
            weights=used,
            tensors={var: node.tensor for var, node in nodes.items() if not var.primitive},
            trained={tensor for tensor in used if weights[tensor].requires_grad},
            had_grad=self._had_grad,
            norms=results.norms,
        )
        # Each optimiser with its update formula. A new learning rate leaves the formula as it is,
        # but turning on weight decay changes it.
        self._formulas: list[Any] = []
        self._check_training(guard)
        leaves_of_trace = {var for var in trace.variables if not var.primitive}
        is_all_found = leaves_of_trace <= {*self.interface.inputs, *trace.constants}
        are_tied_for_now = len(set(weights.values())) < len(weights)  # as under `functional_call`
        if are_tied_for_now or not is_all_found:
            raise Obstacle

    def _check_training(self, guard: Guard) -> None:
        """Raise `Obstacle` unless a program can repeat each of the training events."""
        weights, stepped = self.interface.weights, set[Tensor]()
        for kind, args in self.trace.events:
            if kind == "backward":
                reached = _leaves_behind(args[:1], self.trace.requiring)
                if not reached <= {*weights.values(), *self.trace.constants}:
                    raise Obstacle(
                        "takes a gradient that goes on into the graph of a tensor from outside. "
                        "If that is a state, pass mg.detach(state)"
                    )
            elif kind == "step":
                if not is_built_in(args[0]):
                    raise Obstacle(f"steps {args[0].__class__.__name__}, an optimiser of your own")
                if not stepped.isdisjoint(args[0].params):
                    raise Obstacle("steps a weight twice. Compile one update at a time")
                stepped.update(args[0].params)
                self._formulas.append((args[0], args[0]._formula()))
            elif kind == "clear" and not (guard.has_seen(args[0]) or args[0] in weights):
                raise Obstacle
        if not weights.keys() >= self._had_grad.keys():
            raise Obstacle

    @cached_property
    def program(self) -> FunctionProgram:
        return FunctionProgram(self.trace, self.interface, self._options)

    def holds(self, leaves: list[Any]) -> bool:
        """Whether the function would do with these arguments what it did when it was traced."""
        if self.guard.change() or _kinds([x.node for x in self._weights]) != self._kinds:
            return False
        for at, name in self._read_names:
            if leaves[at].name != name:
                return False
        for at, tensor in self._pinned:
            if leaves[at].node is not tensor.node:
                return False
        for tensor, had_grad in self._had_grad.items():
            if (tensor._grad is not None) != had_grad:
                return False
        return all(is_built_in(x) and x._formula() == formula for x, formula in self._formulas)

    def call(self, leaves: list[Any], traced: Mapping[Var, Node] | None = None) -> Any:
        """Do what the function would do. If this raises `Deviation`, it has changed nothing.

        Given the nodes of the `traced` call, it reuses that call's random numbers.
        """
        program, training = self.program, self.program.training
        operands = [x._node for x in self._weights[: len(self.interface.weights)]] + self._captured
        for at in self._places:  # An array is copied, since its owner may refill it.
            leaf = leaves[at]
            operands.append(leaf._node if isinstance(leaf, Tensor) else Node(leaf.copy()))
        inputs = [node.value for node in operands]

        random = generator().bit_generator if program.draws else None
        random_state: Any = random.state if random else None
        try:
            if random:
                inputs += program.draw(traced)
            more_inputs, next_states = training.arrays() if training else ([], [])
            outputs = program.forward(inputs + more_inputs)
        except FAILURES:
            if random:
                random.state = random_state
            raise Deviation from None

        count = len(self.interface.results) + len(self.interface.norms)
        saved = outputs[count : count + len(program.saved)]
        run = ProgramRun(program, inputs, saved)
        on_graph = [operands[at] for at in self._on_graph]
        returned = self.results.rebuilt(leaves, outputs, run, on_graph)
        if training:
            training.commit(more_inputs, next_states, outputs[count:])
        for at, name in self._names:
            leaves[at].node.name = name
        if (log := observed.get()) is not None:
            log += [(layer(), shape) for layer, shape in self.layer_calls]
        return returned


def _leaves_behind(outputs: Iterable[Var], among: Container[Var]) -> set[Var]:
    """The inputs that are reached from these outputs, by way of these variables alone."""
    pending = [var for var in outputs if var in among]
    seen = set(pending)
    while pending:
        new = {x for x in pending.pop().inputs if x in among} - seen
        seen |= new
        pending += new
    return {var for var in seen if not var.primitive}


def _kinds(nodes: list[Node]) -> list[Any]:
    """What a trace assumes about each of these nodes: everything but its numbers."""
    return [(type(x), x.value.shape, x.value.dtype, x.requires_grad) for x in nodes]
