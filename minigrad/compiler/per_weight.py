"""Running the same arithmetic on each of a model's weights in C, for clipping and optimisers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ..autograd.tensor import Tensor
from ..backends import Backend
from ..tracing.ir import Type, Var, operations_behind
from . import derive, native
from .regions import Facts, as_loop, loop_operation
from .scan_call import ScanCall
from .simplify import reshaped

# Small weights share a loop in groups of this many, since a call costs more than their arithmetic.
TOGETHER = 8
# A large weight gets a loop of its own. It is cut into parts, which threads can share as steps.
LARGE, PARTS = 1 << 16, 16

Function = Callable[..., Iterable[Tensor]]
Types = tuple[Type, ...]
Operands = tuple[list[Var], list[Var]]  # arrays in the weight's shape, and then settings


def for_each(function: Function, weights: Sequence[Operands], backend: Backend) -> list[list[Var]]:
    """For each weight, the results of `function(*arrays, *settings)`.

    In C the function gets the arrays flattened, so that one program serves every shape. Its results
    get the weight's shape again, except that a scalar result becomes one number for each part.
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
    types = tuple((_types(arrays), _types(settings)) for arrays, settings in weights)
    call, results = _loop(function, types, parts, backend, native.settings())
    if call.program.backend != "native":
        return None
    operands = [reshaped(x, (parts, x.size // parts)) for arrays, _ in weights for x in arrays]
    operands += [x for _, settings in weights for x in settings]
    stacked = [Type((parts, *var.shape), var.dtype) for each in results for var in each]
    outputs = iter(loop_operation(call, operands, stacked))
    return [
        [reshaped(next(outputs), arrays[0].shape if var.shape else (parts,)) for var in each]
        for each, (arrays, _) in zip(results, weights)
    ]


@functools.lru_cache(256)
def _loop(
    function: Function, types: tuple[tuple[Types, Types], ...], parts: int, backend: Backend, _: Any
) -> tuple[ScanCall, list[list[Var]]]:
    """The loop, and each weight's results in it.

    The last argument, the C compiler's settings, only serves as a part of the cache's key.
    """
    sequences, shared, results = [], [], []
    for array_types, setting_types in types:
        arrays = [Var(Type((each.size // parts,), each.dtype)) for each in array_types]
        settings = [Var(each) for each in setting_types]
        sequences += arrays
        shared += settings
        results.append(derive.traced(function, arrays + settings))
    ends = [var for each in results for var in each]
    facts = Facts(backend, set(), {})
    return as_loop(operations_behind(ends), sequences, shared, ends, facts, parts)[0], results


def _types(variables: list[Var]) -> Types:
    return tuple(var.type for var in variables)
