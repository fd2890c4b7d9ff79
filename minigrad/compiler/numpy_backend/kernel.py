"""The work that has to go step by step, as generated Python that calls NumPy."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from ...autograd import ops
from ...autograd.core import Primitive
from ...autograd.shape_rules import ELEMENTWISE
from ...tracing.ir import Level, Loop, Var, Vars, constant, operation, operations_behind
from ...tracing.sizes import resolved
from ..executable import Arguments, Arrays
from ..simplify import merge_repeats

SMALL = 1 << 11  # with fewer elements, a NumPy call's overhead outweighs its arithmetic

# Two things save time at every step: a product calls `dot` directly, and weights and biases are
# made contiguous before the loop.
DOT = Primitive("matmul", np.ndarray.dot, shape_rule=ops.MATMUL.shape_rule)
CONTIGUOUS = Primitive("contiguous", np.ascontiguousarray, **ELEMENTWISE)


def suited_to_numpy(loop: Loop) -> Loop:
    """The pass that cuts the overhead of each NumPy call within the loop."""
    recurrent = {x for x in operations_behind(loop.next) if loop.levels[x] == Level.STATE}

    def rule(old: Var, inputs: Vars) -> Var | None:
        if old not in recurrent or not old.primitive:
            return None
        is_fixed = [loop.levels[x] == Level.FIXED for x in old.inputs]
        if old.primitive is ops.sigmoid:
            (x,) = inputs
            if x.primitive is ops.INDEX and len(x.inputs) == 1 and x.inputs[0].size <= 4 * SMALL:
                return replace(x, inputs=(_sigmoid(x.inputs[0]),))  # one sigmoid for all gates
            return _sigmoid(x)
        if old.primitive is ops.MATMUL and is_fixed[1] and len(old.shape) == 2:
            return operation(DOT, inputs[0], operation(CONTIGUOUS, inputs[1]))
        if old.primitive.elementwise:  # Broadcast a bias once, and not at every step.
            operands = [
                operation(CONTIGUOUS, operation(ops.BROADCAST_TO, x, shape=old.shape))
                if fixed and x.shape not in ((), old.shape)
                else x
                for x, fixed in zip(inputs, is_fixed)
            ]
            return replace(old, inputs=tuple(operands))
        return None

    return merge_repeats(loop.rewritten(rule))


def _sigmoid(x: Var) -> Var:
    one, exponential = constant(1, x.dtype), operation(ops.exp, operation(ops.negative, x))
    return operation(ops.divide, one, operation(ops.add, exponential, one))


def _buffers(loop: Loop) -> dict[Var, Var]:
    """For each result that is written to preallocated memory, the variable that owns it."""
    last_reader = {x: var for var in loop.operations for x in var.inputs}
    viewed = {x for var in loop.operations if not _takes_out(var) for x in var.inputs}
    # What the next step may still read, if only through a view, must not be written over.
    carried = set(loop.next)
    for var in reversed(loop.operations):
        if var in carried and not _takes_out(var):
            carried.update(var.inputs)

    buffers: dict[Var, Var] = {}
    for var in filter(_takes_out, loop.operations):
        if var in loop.stacked:
            buffers[var] = var
        elif var not in carried:
            # Write over an operand that nothing reads afterwards, if there is one.
            dead = [x for x in var.inputs if last_reader[x] is var and x.type == var.type]
            dead = [x for x in dead if x in buffers and x not in viewed and x not in loop.stacked]
            buffers[var] = buffers[dead[0]] if dead and var.primitive is not DOT else var
    return buffers


def _takes_out(var: Var) -> bool:
    """Whether its NumPy function accepts an `out` array by position."""
    forward = var.primitive and var.primitive.forward
    takes_only_a_keyword = forward in (np.maximum, np.minimum)
    return var.primitive is DOT or (isinstance(forward, np.ufunc) and not takes_only_a_keyword)


class NumpyKernel:
    """The generated loop. It gets its functions and their settings as numbered global variables."""

    def __init__(self, loop: Loop) -> None:
        names = {var: f"v{number}" for number, var in enumerate(loop.inputs + loop.operations)}
        buffers = _buffers(loop)
        self._scratch = tuple(x for x in dict.fromkeys(buffers.values()) if x not in loop.stacked)
        self._open = tuple(var for var in loop.operations if var.open_params)
        namespace: dict[str, Any] = {}
        body = []
        for var in loop.operations:
            assert var.primitive
            function, forward = f"f{len(namespace)}", var.primitive.forward
            namespace[function] = (
                functools.partial(forward, **var.params) if var.params else forward
            )
            operands = [names[each] for each in var.inputs]
            if var in buffers:
                operands.append(f"{names[buffers[var]]}_place")
            if var.open_params:
                operands.append(f"**{names[var]}_params")
            call = f"{function}({', '.join(operands)})"
            if var.primitive is ops.INDEX and len(operands) == 1:
                namespace[function], call = var.params["key"], f"{operands[0]}[{function}]"
            body.append(f"{names[var]} = {call}")
        body += [f"{names[x]}_place[...] = {names[x]}" for x in loop.stacked if x not in buffers]

        def listed(variables: Vars, suffix: str = "") -> str:
            return "".join(f"{names[var]}{suffix}, " for var in variables)

        extras = listed(self._scratch, "_place") + listed(self._open, "_params")
        lines = [
            f"def run({listed(loop.fixed + loop.state)}{extras}steps):",
            f"    for _, {listed(loop.sequences)}{listed(loop.stacked, '_place')}in steps:",
            *(f"        {line}" for line in body),
            f"        [{listed(loop.state)}] = {listed(loop.next) or '()'}",
            f"    return [{listed(loop.state)}]",
        ]
        self.source = "\n".join(lines) + "\n"
        exec(compile(self.source, "<compiled step>", "exec"), namespace)
        self._run = namespace["run"]

    def __call__(self, arguments: Arguments, stacked: Arrays) -> Arrays:
        """Fill `stacked`, and return the last state."""
        fixed, xs, state, steps, reverse, sizes, *_ = arguments
        order = slice(None, None, -1 if reverse else 1)
        rows = [x[order] for x in xs] + [_writable_rows(each[order]) for each in stacked]
        scratch = [np.empty(resolved(var.shape, sizes), var.dtype) for var in self._scratch]
        params = [var.params_for(sizes) for var in self._open]
        last = self._run(*fixed, *state, *scratch, *params, zip(range(steps), *rows))
        return [np.array(each) for each in last]  # A view would keep all the steps alive.


def _writable_rows(array: np.ndarray) -> Iterable[np.ndarray]:
    """A view of each row, even where the rows are scalars."""
    return array if array.ndim > 1 else (array[i, ...] for i in range(len(array)))
