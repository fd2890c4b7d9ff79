"""The compiler outside a scan. A function that treats each row alike is a step with no state.

This is for minigrad's own functions, which read nothing but their arguments, so one trace lasts.
It starts a C compiler only where the user's model has done so.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..autograd import bundles
from ..autograd.core import Node, Scope, Value, mode, next_serial, record, topological
from ..autograd.nested import leaves
from ..autograd.provenance import Run
from ..autograd.setting import Setting
from ..autograd.shape_rules import Shape
from ..autograd.tensor import Tensor
from ..tracing.ir import Var
from ..tracing.loops import LOOP, Expansion, LoopCall
from ..tracing.sizes import Sizes
from ..tracing.tracer import Tracer
from . import native, running
from .executable import Arguments, Arrays
from .native.threads import thread_limit
from .program import Program, program_for

NEAR = 64  # nodes; a head and a loss are no further than this from the scan before them
LARGE = 1 << 14  # numbers; NumPy is as quick for fewer
WORTH_THREADS = 1 << 21  # multiply-adds; a smaller product is left to NumPy

Kind = tuple[Shape, np.dtype, bool]  # of a step's operand; the last says if it needs a gradient


class _Compiled(NamedTuple):
    program: Program
    sizes: Sizes
    constants: dict[Var, np.ndarray]
    operands: list[Var]  # of the function

    def arguments(self, operands: Sequence[np.ndarray]) -> Arguments:
        values = self.constants | dict(zip(self.operands, operands))
        fixed = [values[var] for var in self.program.step.fixed]
        rows = list(operands[: len(self.program.step.sequences)])
        return Arguments(fixed, rows, [], len(rows[0]), False, self.sizes)


@functools.lru_cache(256)
def _compiled(
    function: Callable[..., Any], rows: tuple[Kind, ...], weights: tuple[Kind, ...] = ()
) -> _Compiled | None:
    def zeros(shape: Shape, dtype: np.dtype, needs_grad: bool) -> Tensor:
        values = np.broadcast_to(np.zeros((), dtype), shape)
        return Tensor.of(Node(values, requires_grad=needs_grad))

    xs, shared = [zeros(*kind) for kind in rows], [zeros(*kind) for kind in weights]
    tracer = Tracer(lambda x, state: (leaves(function(*x, *shared)), []))
    scope = Scope(run=Run("rows", Scope()))
    with Setting(mode, "recording", True), Setting(mode, "scope", scope):
        tracer.step(xs, [])
    trace, needs_grad = tracer.trace(), any(x.requires_grad for x in xs + shared)
    program, sizes = program_for(trace, tracer.nodes, "auto", needs_grad)
    if program.backend != "native":
        return None
    own = {tracer.nodes[var]: each for var, each in zip(trace.variables, program.pattern.variables)}
    constants = {own[node]: node.value for node in map(tracer.nodes.__getitem__, trace.constants)}
    return _Compiled(program, sizes, constants, [own[x.node] for x in xs + shared])


def elementwise(
    function: Callable[..., Any], arrays: Sequence[np.ndarray], numbers: Sequence[float]
) -> Any:
    """`function(*arrays, *numbers)`, in one pass if C is in use. The bits are the same either way,
    if it has only arithmetic and square roots."""
    size, dtype = arrays[0].size, arrays[0].dtype
    if (
        size >= LARGE
        and native.is_in_use()
        and not mode.tracer
        and all(x.dtype == dtype for x in arrays)
    ):
        rows = [x.reshape(math.gcd(size, 16), -1) for x in arrays]  # for threads to share out
        settings = [np.array(number, dtype) for number in numbers]
        row, setting = (rows[0].shape[1:], dtype, False), ((), dtype, False)
        if compiled := _compiled(function, (row,) * len(rows), (setting,) * len(settings)):
            results = compiled.program.forward.run(compiled.arguments(rows + settings)).stacked
            return [each.reshape(arrays[0].shape) for each in results]
    return function(*arrays, *numbers)


def by_rows(
    function: Callable[..., Tensor],
    tensors: Sequence[Tensor],
    axes: int,
    weights: Sequence[Tensor] = (),
) -> Tensor:
    """`function(*tensors, *weights)`, whose rows along the first `axes` axes never mix.

    If the first tensor comes from a scan that ran in C, this does too, as one node. Under `no_grad`
    no graph can tell, so it does if the tensor is large and C is in use.
    """
    if mode.scope.run or not _is_for_c(tensors[0].node, weights):
        return function(*tensors, *weights)
    inputs, count = tuple([each.node for each in (*tensors, *weights)]), len(tensors)
    call = _RowsCall(function, count, axes, (1, -1) if weights else (-1,))
    values = call.as_steps([node.value for node in inputs])
    kinds = [
        (x.shape[1:] if at < count else x.shape, x.dtype, mode.recording and node.requires_grad)
        for at, (x, node) in enumerate(zip(values, inputs))
    ]
    if not (compiled := _compiled(function, tuple(kinds[:count]), tuple(kinds[count:]))):
        return function(*tensors, *weights)
    call.compiled = compiled
    results = bundles.bundle(call.forward([node.value for node in inputs]))
    node = record(LOOP, inputs, {"call": call}, results)
    return bundles.output(node, 0, node.requires_grad)


def _is_for_c(node: Node, weights: Sequence[Tensor]) -> bool:
    if not native.is_in_use():
        return False
    if weights:
        # BLAS is as fast at a product. But its threads would spin on afterwards, and take a core
        # from those of the next compiled loop.
        is_large = node.value.size * len(weights[0]) >= WORTH_THREADS
        if not (is_large and all(isinstance(x, Tensor) for x in weights) and thread_limit() > 1):
            return False
    if not mode.recording:
        return bool(node.value.size >= LARGE)
    found = [node] if node.requires_grad and node.value.size else []
    for each in found:  # The list grows as it is read.
        if each.primitive is bundles.OUTPUT and "program" in each.params:
            return bool(each.params["program"].backend == "native")
        found += each.inputs if len(found) < NEAR else ()
    return False


@dataclass
class _RowsCall(LoopCall):
    """A function of rows as a loop with no state. Its first `count` operands have the rows."""

    function: Callable[..., Tensor]
    count: int
    axes: int
    steps: tuple[int, ...]  # what those axes become: a step for each row, or one step of them all
    compiled: _Compiled = field(init=False)

    def as_steps(self, arrays: Sequence[np.ndarray]) -> Arrays:
        rows = [x.reshape(*self.steps, *x.shape[self.axes :]) for x in arrays[: self.count]]
        return [*rows, *arrays[self.count :]]

    def forward(self, operands: Sequence[np.ndarray]) -> Arrays:
        arguments = self.compiled.arguments(self.as_steps(operands))
        result, *saved = running.forward(self.compiled.program, arguments)
        shape = operands[0].shape[: self.axes] + result.shape[len(self.steps) :]
        return [result.reshape(shape), *saved]

    def backward(self, grads: Any, results: Any, operands: Sequence[np.ndarray]) -> list[Value]:
        program, _, _, variables = self.compiled
        arguments = self.compiled.arguments(self.as_steps(operands))
        found = running.backward(program, arguments, list(results[1:]), self.as_steps([grads[0]]))
        return [
            found[v].reshape(x.shape) if v in found else None for v, x in zip(variables, operands)
        ]

    def expand(self, node: Node) -> Expansion:
        start = next_serial()
        with Setting(mode, "recording", True), Setting(mode, "scope", node.scope):
            result = self.function(*map(Tensor.of, node.inputs)).node
        return Expansion(topological(result, after=start), [result])
