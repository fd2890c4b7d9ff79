"""Rebuilding what a traced call returned from the outputs of its program."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ..autograd.core import Node
from ..autograd.passive import PassiveNode
from ..autograd.tensor import Tensor
from ..recurrence.masks import carries_masks
from ..tracing.arrays import TracedArray, replaced
from ..tracing.functions import READS, FunctionTracer
from ..tracing.ir import Var, Vars
from .declining import Obstacle
from .executable import Arrays
from .function_call import ProgramRun
from .guard import Guard
from .introspection import IMMUTABLE


class _Place(int):
    """An index into a list of the call's argument leaves, followed by its computed results."""


class ResultTemplate:
    """The structure of a function's return value, and how to make each tensor or number in it."""

    def __init__(
        self, returned: Any, leaves: list[Any], tracer: FunctionTracer, guard: Guard
    ) -> None:
        """`leaves` are the tensors and arrays that the function got. This may raise `Obstacle`."""
        self.nodes: list[Node] = []  # the nodes whose values the program must give
        self.norms: list[int] = []  # the clipping events whose norms it must give after those
        # For each result: whether it is a norm, its number among the norms or the nodes, and the
        # function that makes it from its array. That is None for a tensor with a graph behind it.
        self._makers: list[tuple[bool, int, Callable[[Any, ProgramRun], Any] | None]] = []
        self._losses: list[int] = []  # the results whose `backward` has run
        places = {id(leaf): _Place(at) for at, leaf in enumerate(leaves)}
        numbers = {id(number): source for number, source in tracer.numbers}

        def placed(value: Any) -> Any:
            is_constant = type(value) in IMMUTABLE or guard.has_seen(value)
            if id(value) not in places and (id(value) in numbers or not is_constant):
                places[id(value)] = _Place(len(leaves) + len(self._makers))
                self._add(value, numbers.get(id(value)), tracer)
            return places.get(id(value), value)

        self._template = replaced(returned, placed)
        # A float that seemed to be returned but is missing went into a built-in, such as
        # `math.exp`.
        if not places.keys() >= numbers.keys():
            raise Obstacle(READS)

    def _add(self, value: Any, source: Node | int | None, tracer: FunctionTracer) -> None:
        if isinstance(source, int):
            self._makers.append((True, len(self.norms), _as_float))
            self.norms.append(source)
            return
        maker: Callable[[Any, ProgramRun], Any] | None
        if source:
            node, maker = source, _as_float
        elif type(value) is TracedArray:
            node, maker = value.node, _as_array if type(value.array) is np.ndarray else _as_scalar
        elif type(value) is np.ndarray and not value.dtype.hasobject:
            node, maker = Node(value.copy()), _as_array
        elif type(value) is Tensor:
            node = value.node
            if carries_masks(value):
                raise Obstacle(
                    "returns a state that carries dropout masks. Return mg.detach(state)"
                )
            if node.requires_grad and not tracer.has_made(node):
                raise Obstacle("returns a new tensor that requires a gradient")
            if value._differentiated is node:
                self._losses.append(len(self._makers))
            has_past = node.inputs or (isinstance(node, PassiveNode) and node.is_cut)
            is_on_graph = has_past and tracer.has_made(node)
            maker = None if is_on_graph else _like(node, tracer.has_recorded(node))
        else:
            raise Obstacle(
                f"returns a {type(value).__name__}. Return tensors, in tuples, lists or dicts"
            )
        self._makers.append((False, len(self.nodes), maker))
        self.nodes.append(node)

    def bind(self, variables: dict[Node, Var]) -> None:
        """Let go of the nodes, now that the trace has a variable for each."""
        self.variables: Vars = tuple(variables[node] for node in self.nodes)
        # The tensors that lead back to the function's operands, on the graph.
        self._linked = [number for _, number, maker in self._makers if maker is None]
        self.linked: Vars = tuple(dict.fromkeys(self.variables[at] for at in self._linked))
        self.nodes = []

    def rebuilt(
        self, leaves: list[Any], outputs: Arrays, run: ProgramRun, nodes: list[Node]
    ) -> Any:
        """The return value, made from a program's `outputs`. Its graph leads back to `nodes`."""
        variables, made, linked = self.variables, list[Any](), dict[Var, Tensor]()
        if self._linked:
            linked = run.on_graph(nodes, {variables[at]: outputs[at] for at in self._linked})
        for is_norm, number, maker in self._makers:
            value = outputs[len(variables) + number if is_norm else number]
            made.append(maker(value, run) if maker else linked[variables[number]])
        for at in self._losses:
            made[at]._differentiated = made[at]._node
        return _filled(self._template, leaves + made)


def _filled(template: Any, values: list[Any]) -> Any:
    """The template with `values` in its places. The first two cases are only there for speed."""
    if type(template) is _Place:
        return values[template]
    if type(template) is tuple:
        return tuple([_filled(each, values) for each in template])
    return replaced(template, lambda each: values[each] if type(each) is _Place else each)


def _as_float(value: np.ndarray, run: ProgramRun) -> float:
    return value.item()


def _as_array(value: np.ndarray, run: ProgramRun) -> np.ndarray:
    return value.copy()


def _as_scalar(value: np.ndarray, run: ProgramRun) -> Any:
    return value[()]


def _like(node: Node, is_recorded: bool) -> Callable[[np.ndarray, ProgramRun], Tensor]:
    """A function that makes a tensor like this node's, with no graph behind it."""
    blank: Any = replace(node, value=None, inputs=())
    kind, primitive, name = type(blank), node.primitive, node.name

    def leaf(value: np.ndarray, run: ProgramRun) -> Tensor:
        return Tensor.of(kind(value, primitive, (), blank.params, False, blank.scope, name))

    def passive(value: np.ndarray, run: ProgramRun) -> Tensor:
        params = blank.params if is_recorded else {**blank.params, "programs": run.programs}
        fields = value, primitive, (), params, False, run.scope, name, None, blank.is_unrecorded
        return Tensor.of(kind(*fields))

    return passive if isinstance(node, PassiveNode) else leaf
