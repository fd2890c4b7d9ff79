"""Laying a large weight out once for the product that NumPy's BLAS takes with it at every step.

BLAS copies a large operand into narrow panels before it multiplies, and would do so again at each
step. On AVX-512, OpenBLAS multiplies small operands as they lie. So there the weight is cut into
panels once, and one `matmul` call runs over all of them.
"""

from __future__ import annotations

import functools

import numpy as np

from ..autograd.graph import Node, topological
from ..autograd.primitive import Primitive
from ..autograd.tensor import Tensor
from . import memory
from .loop import Level, Loop, op
from .simplify import New

DIRECT = 1_000_000  # the most multiply-adds that OpenBLAS does without copying


def with_panels(loop: Loop) -> Loop:
    """The loop, with the weights laid out for the products that the next step waits for."""
    levels, urgent = loop.levels(), set(topological(*loop.next))

    def rule(node: Node, new: New) -> Tensor | None:
        if op(node) != "matmul" or node not in urgent or levels[node] != Level.STATE:
            return None
        x, weight = (new[each] for each in node.inputs)
        is_plain = x.ndim == weight.ndim == 2 and x.dtype == weight.dtype and x.dtype.kind == "f"
        if not is_plain or levels[node.inputs[1]] or weight.size < memory.WORTH_ALIGNING:
            return None
        if cuts := _has_direct_kernels() and _cuts(len(x), *weight.shape):
            height, depth, width = cuts
            return panel_product(x, panels(weight, depth=depth, width=width), height=height)
        return x @ aligned(weight)

    return loop.rewritten(rule)


def _cuts(rows: int, depth: int, columns: int) -> tuple[int, int, int] | None:
    """The sizes of a small product that tiles this one, if it is large and they divide it."""
    if rows * depth * columns <= DIRECT or rows == 1:
        return None
    width, slab = _divisor(columns, 32, 64), _divisor(depth, min(depth, 128), 512)
    height = width and slab and _divisor(rows, min(rows, 8), DIRECT // (width * slab))
    return (height, slab, width) if height else None


def _divisor(number: int, least: int, most: int) -> int:
    return next((size for size in range(most, least - 1, -1) if number % size == 0), 0)


def _panels(weight: np.ndarray, depth: int, width: int) -> np.ndarray:
    """A stack of (depth, width) matrices, on the axes (slab of the rows, panel, 1)."""
    cut = weight.reshape(len(weight) // depth, 1, depth, -1, width)
    return memory.copy(cut.transpose(0, 3, 1, 2, 4))


def _product(
    x: np.ndarray, stack: np.ndarray, out: np.ndarray | None = None, *, height: int
) -> np.ndarray:
    """`x @ weight`, as each band of `height` rows times each panel, summed over the slabs."""
    slabs, count, _, depth, width = stack.shape
    out = np.empty((len(x), count * width), x.dtype) if out is None else out
    parts = memory.empty((slabs, *out.shape), x.dtype) if slabs > 1 else out
    bands = x.reshape(1, -1, height, slabs, depth).transpose(3, 0, 1, 2, 4)
    np.matmul(bands, stack, parts.reshape(slabs, -1, height, count, width).transpose(0, 3, 1, 2, 4))
    return np.add.reduce(parts, 0, out=out) if slabs > 1 else out


@functools.cache
def _has_direct_kernels() -> bool:
    build = np.show_config("dicts")
    features = build.get("SIMD Extensions", {}).get("found", [])
    blas = build.get("Build Dependencies", {}).get("blas", {}).get("name", "")
    return "openblas" in blas and not {"AVX512_SKX", "X86_V4"}.isdisjoint(features)


aligned = Primitive("aligned", memory.copy)
panels = Primitive("panels", _panels)
panel_product = Primitive("panel_product", _product)
