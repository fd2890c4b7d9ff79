"""The compiler outside a scan. A function that treats each row alike is a step with no state.

This is for minigrad's own functions, which read nothing but their arguments, so one trace lasts.
It starts a C compiler only where the user's model has done so.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..autograd import several
from ..autograd.backward import sweep
from ..autograd.graph import Node, next_serial, topological
from ..autograd.mode import mode
from ..autograd.nested import leaves
from ..autograd.primitive import Primitive, Shape, Value
from ..autograd.provenance import Run, Scope, here
from ..autograd.setting import Setting
from ..autograd.tensor import Tensor, record
from ..autograd.unrolling import Tensors
from . import native, running
from .executable import Arguments, Arrays
from .program import Program, program_for
from .sizes import Sizes
from .tracing import Trace

NEAR = 64  # nodes; a head and a loss are no further than this from the scan before them
LARGE = 1 << 14  # numbers; NumPy is as quick for fewer

Kind = tuple[Shape, np.dtype, bool]  # of a step's operand; the last says if it needs a gradient


class _Compiled(NamedTuple):
    program: Program
    sizes: Sizes
    constants: dict[int, np.ndarray]  # by their positions in the trace
    positions: list[int]  # of the function's operands

    def arguments(self, operands: Arrays) -> Arguments:
        values = self.constants | dict(zip(self.positions, operands))
        fixed = [values[position] for position in self.program.fixed_positions]
        rows = operands[: len(self.program.step.sequences)]
        return Arguments(fixed, rows, [], len(rows[0]), False, self.sizes)


@functools.lru_cache(256)
def _compiled(
    function: Callable[..., Any], rows: tuple[Kind, ...], weights: tuple[Kind, ...] = ()
) -> _Compiled | None:
    def blank(shape: Shape, dtype: np.dtype, needs_grad: bool) -> Node:
        return Node(np.broadcast_to(np.zeros((), dtype), shape), requires_grad=needs_grad)

    def body(x: Tensors, state: Tensors) -> tuple[Tensors, Tensors]:
        return leaves(function(*x, *map(Tensor.of, shared))), []

    xs, shared = [blank((1, *x[0]), *x[1:]) for x in rows], [blank(*x) for x in weights]
    with Setting(mode, "recording", True):
        trace = Trace(body, xs, [], Run("rows", Scope()), 0)
    program, sizes = program_for(trace, "auto", any(x.requires_grad for x in xs + shared))
    constants = {position: trace.nodes[position].value for position in trace.constants}
    positions = [*range(len(xs)), *map(trace.nodes.index, shared)]
    return _Compiled(program, sizes, constants, positions) if program.backend == "native" else None


def elementwise(function: Callable[..., Any], arrays: Arrays, numbers: Sequence[float]) -> Any:
    """`function(*arrays, *numbers)`, in one pass if C is in use. The bits are the same either way,
    if it has only arithmetic and square roots."""
    size, dtype = arrays[0].size, arrays[0].dtype
    if size >= LARGE and native.is_in_use() and all(x.dtype == dtype for x in arrays):
        rows = [x.reshape(math.gcd(size, 16), -1) for x in arrays]  # for threads to share out
        settings = [np.array(number, dtype) for number in numbers]
        row, setting = (rows[0].shape[1:], dtype, False), ((), dtype, False)
        if compiled := _compiled(function, (row,) * len(rows), (setting,) * len(settings)):
            results = compiled.program.forward.run(compiled.arguments(rows + settings)).stacked
            return [each.reshape(arrays[0].shape) for each in results]
    return function(*arrays, *numbers)


def by_rows(
    function: Callable[..., Tensor], tensors: Tensors, axes: int, weights: Sequence[Tensor] = ()
) -> Tensor:
    """`function(*tensors, *weights)`, whose rows along the first `axes` axes never mix.

    If the first tensor comes from a scan that ran in C, this does too, as one node. Under `no_grad`
    no graph can tell, so it does if the tensor is large and C is in use.
    """
    if native.is_in_use() and not here.scope.run and _is_for_c(tensors[0].node):
        inputs = tuple([each.node for each in (*tensors, *weights)])
        values, count = [x.value for x in inputs], len(tensors)
        steps = (1, -1) if weights else (-1,)  # a product needs many rows at once
        values[:count] = [x.reshape(*steps, *x.shape[axes:]) for x in values[:count]]
        kinds = [
            (x.shape[1:] if at < count else x.shape, x.dtype, mode.recording and node.requires_grad)
            for at, (x, node) in enumerate(zip(values, inputs))
        ]
        if compiled := _compiled(function, tuple(kinds[:count]), tuple(kinds[count:])):
            call = compiled.arguments(values)
            result, *saved = running.forward(compiled.program, call)
            ran = (compiled, call, result.shape, saved) if mode.recording else None
            value = result.reshape(tensors[0].shape[:axes] + result.shape[len(steps) :])
            return Tensor.of(record(FUSED, inputs, {"function": function, "ran": ran}, value))
    return function(*tensors, *weights)


def _is_for_c(node: Node) -> bool:
    if not mode.recording:
        return bool(node.value.size >= LARGE)
    found = [node] if node.requires_grad and node.value.size else []
    for each in found:  # the list grows as it is read
        if each.primitive is several.OUTPUT:
            return bool(each.params["program"].backend == "native")
        found += each.inputs if len(found) < NEAR else ()
    return False


def spelled_out(
    function: Callable[..., Tensor], inputs: Sequence[Node], scope: Scope
) -> list[Node]:
    """The nodes that the function makes when it is not compiled. The last is its result."""
    start = next_serial()
    with Setting(mode, "recording", True), Setting(here, "scope", scope):
        return topological(function(*map(Tensor.of, inputs)).node, after=start)


def _rule(g: Value, y: Value, *xs: Value, function: Any, ran: Any) -> list[Value]:
    if isinstance(y, Tensor):  # the gradient needs a graph, so it takes the explicit one
        inputs = [x.node for x in xs]
        nodes = spelled_out(function, inputs, y.node.scope)
        found = sweep(nodes, {nodes[-1]: g}, {x for x in inputs if x.requires_grad}, True)
        return [found.pop(node, None) for node in inputs]
    (program, _, _, positions), call, shape, saved = ran
    by_var = running.backward(program, call, saved, [g.reshape(shape)])
    shares = {program.positions[var]: share for var, share in by_var.items()}
    return [shares[at].reshape(x.shape) if at in shares else None for at, x in zip(positions, xs)]


FUSED = Primitive("fused", lambda *xs, function, ran: function(*xs), joint_rule=_rule)
