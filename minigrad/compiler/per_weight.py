"""The same arithmetic for each of a model's weights, as clipping and an optimiser do, in C."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

from ..autograd import ops
from ..autograd.tensor import Tensor
from ..backends import Backend
from ..tracing.ir import Type, Var, operation, operations_behind
from . import derive
from .regions import Facts, as_loop, loop_operation

TOGETHER = 8  # Small weights share a loop, since a call takes longer than their arithmetic.
LARGE, PARTS = 1 << 16, 16  # A large one has its own, whose steps are parts for threads to share.

Function = Callable[..., Iterable[Tensor]]
Operands = tuple[list[Var], list[Var]]  # arrays in the weight's shape, and then settings


def for_each(function: Function, weights: Sequence[Operands], backend: Backend) -> list[list[Var]]:
    """For each weight, the results of `function(*arrays, *settings)`.

    The function gets the arrays flat, so that one program serves every shape. A result is in the
    weight's shape again; or if the function gives one number, that is a number for each part.
    """
    sizes = [arrays[0].size for arrays, _ in weights]
    large = [n for n, size in enumerate(sizes) if size >= LARGE and size % PARTS == 0]
    small = [n for n in range(len(weights)) if n not in large]
    groups = [([n], PARTS) for n in large]
    groups += [(small[start : start + TOGETHER], 1) for start in range(0, len(small), TOGETHER)]

    results: dict[int, list[Var]] = {}
    for group, parts in groups:
        operands = [weights[n] for n in group]
        found = None if backend == "numpy" else _in_c(function, operands, parts, backend)
        found = found or [derive.traced(function, [*a, *b]) for a, b in operands]
        results.update(zip(group, found))
    return [results[n] for n in range(len(weights))]


def _in_c(
    function: Function, weights: list[Operands], parts: int, backend: Backend
) -> list[list[Var]] | None:
    whole, sequences, outputs = [], [], []
    shared = {x: Var(x.type) for _, settings in weights for x in settings}
    for arrays, settings in weights:
        length = math.prod(arrays[0].shape) // parts
        flat = [Var(Type((length,), x.dtype)) for x in arrays]
        whole += [operation(ops.RESHAPE, x, shape=(parts, length)) for x in arrays]
        sequences += flat
        outputs.append(derive.traced(function, [*flat, *map(shared.__getitem__, settings)]))

    ends = [var for each in outputs for var in each]
    facts = Facts(backend, set(), {})
    call, _ = as_loop(operations_behind(ends), sequences, [*shared.values()], ends, facts, parts)
    if call.program.backend != "native":
        return None
    types = [Type((parts, *var.shape), var.dtype) for var in ends]
    stacked = iter(loop_operation(call, [*whole, *shared], types))

    def result(var: Var, like: Var) -> Var:
        return operation(ops.RESHAPE, next(stacked), shape=like.shape if var.shape else (parts,))

    return [[result(x, arrays[0]) for x in each] for each, (arrays, _) in zip(outputs, weights)]
