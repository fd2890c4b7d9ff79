"""The same arithmetic for each of a model's weights, as clipping and an optimiser do, in C."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ..autograd import ops
from ..autograd.tensor import Tensor
from ..backends import Backend
from ..tracing.ir import Type, Var, operations_behind
from . import derive, native
from .regions import Facts, as_loop, loop_operation
from .scan_call import ScanCall

TOGETHER = 8  # Small weights share a loop, since a call takes longer than their arithmetic.
LARGE, PARTS = 1 << 16, 16  # A large one has its own, whose steps are parts for threads to share.

Function = Callable[..., Iterable[Tensor]]
Types = tuple[Type, ...]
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
    types = tuple((_types(arrays), _types(settings)) for arrays, settings in weights)
    call, results = _loop(function, types, parts, backend, native.settings())
    if call.program.backend != "native":
        return None
    operands = [_reshaped(x, (parts, x.size // parts)) for arrays, _ in weights for x in arrays]
    operands += [x for _, settings in weights for x in settings]
    stacked = [Type((parts, *var.shape), var.dtype) for each in results for var in each]
    outputs = iter(loop_operation(call, operands, stacked))
    return [
        [_reshaped(next(outputs), arrays[0].shape if var.shape else (parts,)) for var in each]
        for each, (arrays, _) in zip(results, weights)
    ]


@functools.lru_cache(256)
def _loop(
    function: Function, types: tuple[tuple[Types, Types], ...], parts: int, backend: Backend, _: Any
) -> tuple[ScanCall, list[list[Var]]]:
    """The loop, and each weight's results in it. The last argument stands for the C compiler."""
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


def _reshaped(x: Var, shape: tuple[int, ...]) -> Var:
    return Var(Type(shape, x.dtype), ops.RESHAPE, (x,), {"shape": shape})
