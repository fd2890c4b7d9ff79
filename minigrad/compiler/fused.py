"""The compiler outside a scan. A function that treats each row alike is a step with no state.

This is for minigrad's own functions, which read nothing but their arguments, so one trace lasts.
It starts a C compiler only where the user's model has done so.
"""

from __future__ import annotations

import functools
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
from . import native, running
from .executable import Arguments, Arrays
from .program import Program, program_for
from .sizes import Sizes
from .tracing import Trace

NEAR = 64  # nodes; a head and a loss are no further than this from the scan before them
LARGE = 1 << 14  # numbers; NumPy is as quick for fewer


class _Compiled(NamedTuple):
    program: Program
    constants: Arrays
    sizes: Sizes

    def arguments(self, rows: Arrays) -> Arguments:
        return Arguments(self.constants, rows, [], len(rows[0]), False, self.sizes)


@functools.lru_cache(256)
def _compiled(
    function: Callable[..., Any], *rows: tuple[Shape, np.dtype, bool]
) -> _Compiled | None:
    """For a row of each operand, by its shape, its dtype and whether it needs a gradient."""
    xs = [
        Node(np.broadcast_to(np.zeros((), dtype), (1, *shape)), requires_grad=needs_grad)
        for shape, dtype, needs_grad in rows
    ]
    with Setting(mode, "recording", True):
        trace = Trace(lambda x, _: (leaves(function(*x)), []), xs, [], Run("rows", Scope()), 0)
    program, sizes = program_for(trace, "auto", any(x.requires_grad for x in xs))
    constants = [trace.nodes[position].value for position in program.fixed_positions]
    return _Compiled(program, constants, sizes) if program.backend == "native" else None


def elementwise(function: Callable[..., Any], arrays: Arrays, numbers: Sequence[float]) -> Any:
    """`function(*arrays, *numbers)`, in one pass if C is in use. The bits are the same either way,
    if it has only arithmetic and square roots."""
    first = arrays[0]
    if first.size >= LARGE and native.is_in_use() and all(x.dtype == first.dtype for x in arrays):
        rows = [x.reshape(1, -1) for x in arrays] + list(np.array(numbers, first.dtype)[:, None])
        if compiled := _compiled(function, *((x.shape[1:], x.dtype, False) for x in rows)):
            results = compiled.program.forward.run(compiled.arguments(rows)).stacked
            return [each.reshape(first.shape) for each in results]
    return function(*arrays, *numbers)


def by_rows(function: Callable[..., Tensor], *tensors: Tensor, axes: int) -> Tensor:
    """`function(*tensors)`, whose rows along the first `axes` axes do not affect each other.

    If the first tensor comes from a scan that ran in C, this does too, as one node. Under `no_grad`
    no graph can tell, so it does if the tensor is large and C is in use.
    """
    inputs = tuple([each.node for each in tensors])
    if native.is_in_use() and not mode.tracer and _is_for_c(inputs[0]):
        rows = [x.value.reshape(-1, *x.value.shape[axes:]) for x in inputs]
        needs_grad = [mode.recording and node.requires_grad for node in inputs]
        kinds = [(x.shape[1:], x.dtype, needs) for x, needs in zip(rows, needs_grad)]
        if compiled := _compiled(function, *kinds):
            call = compiled.arguments(rows)
            result, *saved = running.forward(compiled.program, call)
            value = result.reshape(inputs[0].value.shape[:axes] + result.shape[1:])
            params = {
                "function": function,
                "ran": mode.recording and (compiled.program, call, saved),
            }
            return Tensor.of(record(FUSED, inputs, params, value))
    return function(*tensors)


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
    program, call, saved = ran
    rows = g.reshape(call.steps, *g.shape[g.ndim - len(program.step.stacked[0].shape) :])
    shares = running.backward(program, call, saved, [rows])
    operands = zip(program.step.sequences, xs)
    return [shares[var].reshape(x.shape) if var in shares else None for var, x in operands]


FUSED = Primitive("fused", lambda *xs, function, ran: function(*xs), joint_rule=_rule)
