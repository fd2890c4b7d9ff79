"""Compiling minigrad's own functions, in the same way as a user's.

A recurrent layer is compiled if it has a backend. These three are compiled only once the process
has run some C, so a program that never asks for "auto" or "native" never starts a C compiler:

- `cross_entropy`, if the logits come from C, or are many and under `no_grad`;
- the step of a built-in optimiser, whose result has the same bits as NumPy's;
- a large `Linear` on the outputs of a compiled model, if there are several threads.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ..autograd import bundles
from ..autograd.core import Node, Value, mode, record
from ..autograd.tensor import Tensor
from ..backends import Backend
from ..nn.functional import _affine
from ..optim import Optimizer
from ..tracing.loops import LOOP, Expansion, LoopCall
from . import native
from .function_program import Options
from .functions import CompiledFunction
from .native.threads import thread_limit
from .training import is_built_in

NEAR = 64  # how many nodes to search back from a head or a loss, for a compiled scan
LARGE = 1 << 15  # elements; a smaller loss is as fast in NumPy calls replayed from a tape
WORTH_THREADS = 1 << 21  # multiply-adds; a smaller product is left to NumPy


@functools.cache
def _compiled(
    function: Callable[..., Any], backend: Backend, runs_passes: bool
) -> CompiledFunction:
    return CompiledFunction(function, Options(backend, runs_passes, shows_regions=False))


def layer(function: Callable[..., Any], backend: Backend, model: Any, x: Tensor, *args: Any) -> Any:
    """Call a recurrent layer. It does too little outside its scans to need the passes."""
    if model.bidirectional and x.node.requires_grad and mode.recording and not mode.tracer:
        node = record(LOOP, (x.node,), {"call": _Junction()}, bundles.bundle([x.node.value]))
        x = bundles.output(node, 0, requires_grad=True)
        x.node.name = node.inputs[0].name
    return _compiled(function, backend, False)(model, x, *args)


class _Junction(LoopCall):
    """A node that only passes its operand on, and that no picture shows.

    It makes the gradients of a layer's two directions add up with each other before any other
    gradient, as they do in a program. So a call that runs as written gives exactly the same bits.
    """

    is_function = True

    def backward(self, grads: Any, results: Any, operands: Any) -> list[Value]:
        return list(grads)

    def expand(self, node: Node) -> Expansion:
        return Expansion([], list(node.inputs))


def shortcut(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, compiled if that is likely to be faster."""
    if native.is_in_use() and not mode.tracer and _pays(function, *args):
        runs_passes = function is _affine or getattr(args[0], "size", 0) >= LARGE
        return _compiled(function, "auto", runs_passes)(*args)
    return function(*args)


def _pays(function: Callable[..., Any], first: Any, *others: Any) -> bool:
    if isinstance(first, Optimizer):
        # C would not raise the errors that `np.errstate` may ask for.
        return is_built_in(first) and "raise" not in np.geterr().values()
    if not isinstance(first, Tensor):
        return False
    # BLAS is as fast at a product. But its threads would spin on afterwards, and take a core from
    # those of the next compiled loop.
    if function is _affine and (first.size * len(others[0]) < WORTH_THREADS or thread_limit() == 1):
        return False
    # Under `no_grad` there is no graph to tell where a tensor came from.
    return _comes_from_c(first.node) if mode.recording else first.size >= LARGE


def _comes_from_c(node: Node) -> bool:
    """Whether the nearest compiled scan behind this node ran in C."""
    found = [node] if node.requires_grad else []
    for each in found:  # The list grows as it is read.
        if programs := each.params.get("programs"):
            return bool(programs[0].backend == "native")
        if len(found) < NEAR:
            found += each.inputs
    return False
