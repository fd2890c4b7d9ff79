"""`einsum` and its kin. Each is made of transposes, reshapes and matrix products."""

from __future__ import annotations

import itertools
import math
import re
import string
from collections.abc import Sequence
from typing import Any, NamedTuple, overload

import numpy as np

from ..arrays import plain_array
from ..core import Value
from ..promotion import promoted_tensors
from ..provenance import composite
from ..shape_rules import Shape
from .declaring import NoTensor, Tensor, TensorLike
from .elementwise import astype, identity, multiply
from .indexing import getitem
from .products import matmul
from .reductions import sum
from .shapes import STACK, Integers, axes_of, reshape, shape_of, squeeze, transpose

__all__ = ["dot", "einsum", "outer", "tensordot"]

Label = str | int  # a letter; the axes under "..." are numbered instead, and the last is -1
TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")


class Factor(NamedTuple):
    """An operand, or a product of some, with a label for each axis."""

    value: Value
    labels: list[Label]


@overload
def einsum(subscripts: str, *operands: NoTensor) -> np.ndarray: ...  # type: ignore[overload-overlap]
@overload
def einsum(subscripts: str, *operands: TensorLike) -> Tensor: ...
@composite
def einsum(subscripts: str, *operands: Value) -> Value:
    """A sum of products, as in NumPy: "bij,bj->bi" is a matrix times a vector for each b.

    Repeated letters, `...` and an implicit output work, and axes of size 1 are broadcast. It
    multiplies two operands at a time, starting with the pair whose product is smallest.
    """
    values = _of_one_dtype(operands)
    inputs, output = _parse(subscripts, [each.shape for each in values])
    sizes = _sizes(subscripts, inputs, [each.shape for each in values])
    factors = [_diagonal(_squeezed(Factor(*each), sizes)) for each in zip(values, inputs)]

    def needed_after(*taken: int) -> list[Label]:
        """The labels of these factors that the output or another factor has."""
        own = [label for place in taken for label in factors[place].labels]
        others = [each.labels for place, each in enumerate(factors) if place not in taken]
        return [each for each in dict.fromkeys(itertools.chain(output, *others)) if each in own]

    def size_of_product(pair: tuple[int, int]) -> int:
        return math.prod(sizes[label] for label in needed_after(*pair))

    factors = [_summed(each, needed_after(place)) for place, each in enumerate(factors)]
    while len(factors) > 1:  # Multiply next the pair whose product is smallest.
        first, second = min(itertools.combinations(range(len(factors)), 2), key=size_of_product)
        kept = needed_after(first, second)
        factors[first] = _product(factors[first], factors[second], kept, sizes)
        del factors[second]

    result = _ordered(factors[0], output)
    if result.dtype != values[0].dtype:  # `sum` widens booleans and small integers
        return astype(result, values[0].dtype)
    return identity(result) if result is values[0] else result


def _of_one_dtype(operands: Sequence[Value]) -> list[Value]:
    """The operands in one dtype, so that the order of the products cannot change the result's."""
    if not operands:
        raise TypeError('einsum takes subscripts and then operands, as in einsum("ij,j->i", W, x).')
    if any(isinstance(each, Tensor) for each in operands):
        values = promoted_tensors(STACK, operands)  # STACK, too, takes any number of operands
    else:
        values = [plain_array(each) for each in operands]
    dtype = np.result_type(*(each.dtype for each in values))
    return [each if each.dtype == dtype else each.astype(dtype) for each in values]


def _parse(subscripts: str, shapes: list[Shape]) -> tuple[list[list[Label]], list[Label]]:
    """The labels of each operand's axes, and of the output's."""
    if not isinstance(subscripts, str):
        raise TypeError('einsum takes a string first, as in einsum("ij,j->i", W, x).')
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    terms, where = left.split(","), f"einsum({subscripts!r})"
    for term in (*terms, right):
        if not TERM.fullmatch(term):
            raise ValueError(f"{where}: write {term!r} with letters and at most one '...'.")
    if len(terms) != len(shapes):
        raise ValueError(f"{where} names {len(terms)} operand(s) and got {len(shapes)}.")

    inputs, most_unnamed = [], 0
    for term, shape in zip(terms, shapes):
        unnamed = len(shape) - len(term.replace("...", ""))
        if unnamed < 0 or (unnamed and "..." not in term):
            raise ValueError(
                f"{where}: {term!r} does not fit shape {shape}. Give each axis one letter, or let "
                "'...' stand for some."
            )
        inputs.append(_labels(term, unnamed))
        most_unnamed = max(most_unnamed, unnamed)

    if not arrow:
        right = "..." + "".join(sorted(x for x in left if x.isalpha() and left.count(x) == 1))
    if most_unnamed and "..." not in right:
        raise ValueError(f"{where}: the axes under '...' need a '...' in the output too.")
    for letter in right.replace("...", ""):
        if letter not in left or right.count(letter) > 1:
            raise ValueError(f"{where}: the output's {letter!r} must occur once, and in an input.")
    return inputs, _labels(right, most_unnamed)


def _labels(term: str, unnamed: int) -> list[Label]:
    before, _, after = term.partition("...")
    return [*before, *range(-unnamed, 0), *after]


def _sizes(subscripts: str, inputs: list[list[Label]], shapes: list[Shape]) -> dict[Label, int]:
    """Each label's size. A size of 1 is broadcast to that in another operand."""
    sizes: dict[Label, int] = {}
    for labels, shape in zip(inputs, shapes):
        for label, size in zip(labels, shape):
            if sizes.get(label, 1) == 1:
                sizes[label] = size
            if size not in (1, sizes[label]) or size != shape[labels.index(label)]:
                name = label if isinstance(label, str) else "..."
                raise ValueError(
                    f"einsum({subscripts!r}): the axes called {name!r} need one size; got shapes "
                    f"{', '.join(map(str, shapes))}."
                )
    return sizes


def _squeezed(factor: Factor, sizes: dict[Label, int]) -> Factor:
    """Drop the axes that would be broadcast: the factor does not depend on their labels."""
    value, labels = factor
    axes = [axis for axis, label in enumerate(labels) if value.shape[axis] != sizes[label]]
    if not axes:
        return factor
    return Factor(squeeze(value, axes), [x for axis, x in enumerate(labels) if axis not in axes])


def _diagonal(factor: Factor) -> Factor:
    """Leave one axis for each label, as in "ii->i"."""
    value, labels = factor
    sizes = dict(zip(labels, value.shape))
    if len(sizes) == len(labels):
        return factor
    positions = dict(zip(sizes, np.indices(tuple(sizes.values()), sparse=True)))
    return Factor(getitem(value, tuple(positions[label] for label in labels)), list(sizes))


def _summed(factor: Factor, kept: list[Label]) -> Factor:
    value, labels = factor
    axes = [axis for axis, label in enumerate(labels) if label not in kept]
    return Factor(sum(value, axes), [x for x in labels if x in kept]) if axes else factor


def _product(a: Factor, b: Factor, kept: list[Label], sizes: dict[Label, int]) -> Factor:
    """Multiply two factors, and sum over the labels that are not kept."""
    inner = [label for label in a.labels if label not in kept]
    stacks = [label for label in kept if label in a.labels and label in b.labels]
    free = [label for label in kept if label not in stacks]
    if not inner or not free:
        # No matrix product is needed: the elementwise one is no larger than a factor or the result.
        labels = kept + inner
        left, right = (_grouped(each, [[label] for label in labels], sizes) for each in (a, b))
        return _summed(Factor(multiply(left, right), labels), kept)

    if free[0] in b.labels:  # so that "ij,bj->bi" is x @ W.T, which needs no transpose after it
        a, b = b, a
    rows, columns = ([label for label in free if label in each.labels] for each in (a, b))
    if stacks:
        left = _grouped(a, [*([label] for label in stacks), rows, inner], sizes)
        right = _grouped(b, [*([label] for label in stacks), inner, columns], sizes)
    else:  # the rows keep their axes, so that pictures can follow time and the batch along them
        left = _grouped(a, [*([label] for label in rows), inner], sizes)
        right = _grouped(b, [inner, columns], sizes)
    labels = stacks + rows + columns
    return Factor(_reshaped(matmul(left, right), [sizes[label] for label in labels]), labels)


def _grouped(factor: Factor, groups: list[list[Label]], sizes: dict[Label, int]) -> Value:
    """The factor with one axis for each group of labels, of size 1 if it has none of them."""
    own = [[label for label in group if label in factor.labels] for group in groups]
    value = _ordered(factor, [label for group in own for label in group])
    return _reshaped(value, [math.prod(sizes[label] for label in group) for group in own])


def _ordered(factor: Factor, labels: list[Label]) -> Value:
    if labels == factor.labels:
        return factor.value
    return transpose(factor.value, [factor.labels.index(label) for label in labels])


def _reshaped(value: Value, shape: list[int]) -> Value:
    return value if value.shape == tuple(shape) else reshape(value, shape)


@overload
def dot(a: NoTensor, b: NoTensor) -> np.ndarray: ...
@overload
def dot(a: Tensor, b: TensorLike) -> Tensor: ...
@overload
def dot(a: NoTensor, b: Tensor) -> Tensor: ...
def dot(a: Value, b: Value) -> Value:
    """NumPy's `dot`, which is `a @ b` for vectors and matrices.

    Unlike `@`, it takes scalars, and multiplies each matrix of one stack by each of another.
    """
    left, right = shape_of(a), shape_of(b)
    if not left or not right:
        return multiply(a, b)
    if len(left) == 1 or len(right) <= 2:
        return matmul(a, b)
    if left[-1] != right[-2]:
        raise ValueError(
            f"Cannot take the dot of shapes {left} and {right}: the last axis on the left must "
            "match the rows on the right."
        )
    stacks = string.ascii_uppercase[: len(right) - 2]
    return einsum(f"...i,{stacks}ij->...{stacks}j", a, b)


@overload
def outer(a: NoTensor, b: NoTensor) -> np.ndarray: ...
@overload
def outer(a: Tensor, b: TensorLike) -> Tensor: ...
@overload
def outer(a: NoTensor, b: Tensor) -> Tensor: ...
@composite
def outer(a: Value, b: Value) -> Value:
    """The matrix of each value of `a` times each of `b`. Both are flattened, a batch axis too."""
    return multiply(reshape(a, (-1, 1)), reshape(b, (1, -1)))


@overload
def tensordot(a: NoTensor, b: NoTensor, axes: int | Sequence[Integers] = 2) -> np.ndarray: ...
@overload
def tensordot(a: Tensor, b: TensorLike, axes: int | Sequence[Integers] = 2) -> Tensor: ...
@overload
def tensordot(a: NoTensor, b: Tensor, axes: int | Sequence[Integers] = 2) -> Tensor: ...
@composite
def tensordot(a: Value, b: Value, axes: Any = 2) -> Value:
    """Multiply `a` and `b`, and sum over pairs of their axes.

    If `axes` is a count, the last axes of `a` are paired with the first of `b`. It may also be two
    lists, with the axes of `a` and those of `b`.
    """
    left, right = shape_of(a), shape_of(b)
    if not isinstance(axes, Sequence) and axes < 0:
        raise ValueError(
            f"tensordot takes a count of at least 0, or two lists of axes; got {axes}."
        )
    of_a, of_b = axes if isinstance(axes, Sequence) else (range(-axes, 0), range(axes))
    of_a, of_b = axes_of(a, of_a), axes_of(b, of_b)
    if [left[axis] for axis in of_a] != [right[axis] for axis in of_b]:
        raise ValueError(
            f"tensordot needs axes {of_a} of shape {left} and axes {of_b} of shape {right} to be "
            "equally long, pair by pair."
        )
    first, second = string.ascii_uppercase[: len(left)], [*string.ascii_lowercase[: len(right)]]
    for own, other in zip(of_a, of_b):
        second[other] = first[own]
    # The implicit output has the letters that occur once, sorted, so the capitals of `a` go first.
    return einsum(f"{first},{''.join(second)}", a, b)
