"""One operation at one step, as a term.

The reader goes from a result to its operands, and asks which of their elements each element is
made from. Operations that only move elements, such as slices and transposes, become subscripts.
Nothing is simplified here, so steps that do the same thing get terms of the same form.
"""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from ...autograd import ops
from ...autograd.core import Effect, Node, Primitive
from ...autograd.ops.elementwise import ASTYPE
from ...autograd.ops.indexing import ARRAY, Flag, picking
from ...runs.elements import has_effect, is_copy, is_number, operands, operation
from ..terms.algebra import add, total
from ..terms.indices import TIME, Index, Subscript, indices_in, new_indices
from ..terms.terms import Add, Apply, Block, Call, How, Join, OneHot, Reduce, Term, Unwritable
from .pieces import At, Piece, broadcast, everywhere, long_axes, reshaped, time_axis
from .variables import Variables

REDUCTIONS: dict[Primitive, How] = {ops.SUM: "sum", ops.MAX: "max", ops.MIN: "min"}
# Pictures write these functions by name, while equations expand them. "forward" is any module.
LONG_FUNCTIONS = {
    "forward", "elu", "gelu", "leaky_relu", "silu", "logsigmoid", "var", "std", "norm",
    "prod", "cumprod", "diag", "trace",
}  # fmt: skip

Groups = list[tuple[tuple[int, ...], Term]]  # some steps, with the term that they share


@dataclass(frozen=True)
class Unnamed(Term):
    """A symbol that has no variable yet: lines.py finds one when it has seen all the steps."""

    piece: Piece


class Reader:
    def __init__(
        self, variables: Variables, generalised: Callable[[dict[int, Term]], Groups], expands: bool
    ) -> None:
        self.variables, self.timeline = variables, variables.timeline
        self.generalised, self.expands = generalised, expands
        self._plain_sums: set[Node] = set()  # additions known not to be sums over steps
        self._stacked = cache(self._stack_of_steps)
        self._starts = cache(_starts)

    def definition(self, piece: Piece, is_timed: bool) -> Term:
        """How a piece is computed from other nodes."""
        node, at = piece
        try:
            if not self._is_called(node):
                return self._moved(node, at) or self._computed(node, at, is_timed)
        except (Unwritable, RecursionError):  # Hundreds of moves in a row recurse too deeply.
            pass
        return self.call(piece)

    def call(self, piece: Piece) -> Term:
        """Write an operation or a function as a call by name, without its formula."""
        node, function = piece.node, piece.node.scope.function
        name, arguments = node.primitive.name if node.primitive else "", list(operands(node))
        if function and self._is_called(node):
            name, arguments = function.name, _arguments(node)
        if name == "forward":  # A module's name implies its weights.
            module = node.scope.modules[-1]
            name = module.attribute or module.name
            arguments = [each for each in arguments if each not in self.variables.stages.weights]
        blocks = []
        for each in arguments[:4]:
            at = everywhere(each.value.shape, len(piece.shape) + 1)
            blocks.append(Block(binds=tuple(indices_in(at)), parts=(self.argument(each, at),)))
        shape = tuple(size for size in node.value.shape if size != 1)
        at = long_axes(piece.at, node.value.shape)
        return Call(name, shape, parts=tuple(blocks), subscripts=at)

    def argument(self, node: Node, at: At) -> Term:
        """Like `value`, but an operand that cannot be written becomes an `Unnamed` leaf."""
        try:
            return self.value(node, at)
        except (Unwritable, RecursionError):
            return _unnamed(node, at)

    def value(self, node: Node, at: At) -> Term:
        """A term for some elements of an operand."""
        node = self._joined_by_numpy.get(node, node)
        if not node.value.size:
            raise Unwritable("an empty array")
        if symbol := self.variables.symbol(node, at):
            return symbol
        if node in self.variables.places:
            raise Unwritable("a reshape that mixes the steps with other axes")
        is_data = self.variables.is_data(node) and node in self.timeline.readers
        if not is_data and not self._is_called(node) and (moved := self._moved(node, at)):
            return moved
        if self.variables.is_data(node) or np.ndim(self.timeline.when(node)):
            piece, axes = Piece.read_at(node, at)  # It may hold all the steps, and one is meant.
            return Unnamed(piece, subscripts=axes)
        return _unnamed(node, at)

    def _is_called(self, node: Node) -> bool:
        function = node.scope.function
        return bool(
            node.inputs and function and function.name in LONG_FUNCTIONS and not self.expands
        )

    @cached_property
    def _joined_by_numpy(self) -> dict[Node, Node]:
        """Map each leaf that NumPy joined to a concatenation node that stands in for it.

        At the first step, `np.vstack([h, x])` may have no tensor in it, so the graph has one leaf
        where later steps have a concatenation.
        """
        parts: dict[tuple[Node, int], dict[int, Node]] = {}
        for loop in self.timeline.loops:
            inputs = (each for series in loop.inputs.values() for each in series.values())
            for reading in (*loop.readings.values(), *inputs):
                for use in (each for each in reading.uses if each.part):
                    assert use.part
                    parts.setdefault((use.operand, use.axis), {})[use.part.start] = reading.node
        found = {}
        for (whole, axis), own in parts.items():
            joined = tuple(own[start] for start in sorted(own))
            if sum(each.value.shape[axis] for each in joined) == whole.value.shape[axis]:
                found[whole] = Node(whole.value, ops.CONCATENATE, joined, {"axis": axis})
        return found

    # Operations that compute

    def _computed(self, node: Node, at: At, is_timed: bool) -> Term:
        primitive, function = operation(node), node.scope.function
        if source := self.variables.detached_from(node):
            return Apply(ops.detach, parts=(self.value(source, at),))
        if primitive is ASTYPE and function and function.name == "one_hot":
            ids = node.inputs[0].inputs[0]
            one = self.value(ids, broadcast(at, ids.value.shape))
            return OneHot(node.value.shape[-1], parts=(one,), subscripts=at[-1:])
        is_sum = primitive in (ops.add, ops.subtract)
        if is_sum and not is_timed and (whole := self._total(node, at)):
            return whole
        if primitive and primitive.elementwise:
            parts = tuple(self.value(x, broadcast(at, x.value.shape)) for x in node.inputs)
            is_arithmetic = node.value.dtype.kind == "f" or not primitive.differentiable
            if primitive is ops.WHERE and function and _is_masking(node, self.variables):
                return Apply(ops.multiply, parts=parts[:2])
            if is_arithmetic and (node.value.dtype.kind in "fb" or primitive is ops.sign):
                return Apply(primitive, parts=parts)
        if primitive in REDUCTIONS:
            return self._reduction(node, at, is_timed)
        if primitive in (ops.MATMUL, ops.AFFINE):
            return self._product(node, at)
        raise Unwritable(primitive.name if primitive else "a value that the graph has let go of")

    def _product(self, node: Node, at: At) -> Term:
        a, b, *bias = node.inputs
        inner = everywhere(a.value.shape[-1:], new_indices(at, [1])[0].number)
        left = broadcast((*at[:-1], *inner), a.value.shape)
        right = (at[-1], *inner) if node.primitive is ops.AFFINE else (*at[:-2], *inner, at[-1])
        parts = self.value(a, left), self.value(b, broadcast(right, b.value.shape))
        product = _reduced("sum", indices_in(inner), Apply(ops.multiply, parts=parts))
        return Add(parts=(product, *(self.value(each, at[-1:]) for each in bias)))

    def _reduction(self, node: Node, at: At, is_timed: bool) -> Term:
        assert node.primitive
        (source,), axes, how = node.inputs, node.params["axis"], REDUCTIONS[node.primitive]
        shape = list(source.value.shape)
        time = None if is_timed or how != "sum" else time_axis(self.timeline, source)
        if time and time.axis in axes:
            shape[time.axis] = time.size
        first = new_indices(at, [1])[0].number
        inner = dict(zip(sorted(axes), everywhere(tuple(shape[x] for x in sorted(axes)), first)))
        outer = iter(
            x for axis, x in enumerate(at) if not node.params["keepdims"] or axis not in axes
        )
        own = [inner[axis] if axis in axes else next(outer) for axis in range(len(shape))]

        def reduced() -> Term:
            part = self.value(source, tuple(own))
            part = Apply(ASTYPE, parts=(part,)) if source.value.dtype == bool else part
            return _reduced(how, indices_in(inner.values()), part)

        if not time or time.axis not in axes:
            return reduced()
        (index,), terms = inner[time.axis].indices or [TIME], {}
        for step in time.rows:
            own[time.axis] = time.at(step, index)
            terms[step] = reduced()
        return self._over_steps(terms)

    def _total(self, node: Node, at: At) -> Term | None:
        """Write a chain of additions with a term from each step, as from `loss += …`, as Σ_t."""
        pending, links, terms = [(node, False)], set(), []
        while pending and node not in self._plain_sums:
            each, is_negative = pending.pop()
            is_sum = operation(each) in (ops.add, ops.subtract)
            is_link = (
                each not in self.variables.places and len(self.timeline.readers.get(each, ())) == 1
            )
            if each is node or (is_sum and is_link):
                first, second = each.inputs
                is_subtracted = each.primitive is ops.subtract
                pending += [(second, is_negative != is_subtracted), (first, is_negative)]
                links.add(each)
            else:
                place = self.variables.step_of(each) if each.inputs else None
                terms.append((each, is_negative, place))
        if len({place for *_, place in terms if place}) < 2:
            self._plain_sums |= links
            return None
        by_sequence: dict[object, dict[int, list[Term]]] = defaultdict(lambda: defaultdict(list))
        loose: list[Term] = []
        for each, is_negative, place in terms:
            term = self.value(each, broadcast(at, each.value.shape))
            parts = by_sequence[place[0]][place[1]] if place else loose
            parts.append(Apply(ops.negative, parts=(term,)) if is_negative else term)
        for by_step in by_sequence.values():
            loose.append(self._over_steps({t: Add(parts=(*x,)) for t, x in by_step.items()}))
        return Add(parts=tuple(loose))

    def _over_steps(self, terms: dict[int, Term]) -> Term:
        sums = []
        for steps, term in self.generalised(terms):
            index = Index(0, steps, is_time=True).fresh()
            sums.append(total([index], term.substituted({TIME: Subscript.of(index)})))
        return add(*sums)

    # Operations that only move elements

    def _moved(self, node: Node, at: At) -> Term | None:
        """The term for an operation that only moves elements, or None for any other."""
        if not node.inputs:
            return None
        source, primitive, plain = node.inputs[0], node.primitive, node.scope.plain_operand
        if plain is not None and primitive is not ASTYPE:
            return self.value(node.inputs[plain], broadcast(at, node.inputs[plain].value.shape))
        kinds = source.value.dtype.kind + node.value.dtype.kind
        if primitive is ASTYPE and kinds not in ("ff", "if", "ii"):
            return None  # This cast changes the values.
        if (is_copy(node) and primitive is not ops.detach) or primitive is ops.BROADCAST_TO:
            source = operands(node)[0]
            return self.value(source, broadcast(at, source.value.shape))
        if primitive is ops.TRANSPOSE:
            axes = node.params["axes"]
            return self.value(source, tuple(at[axes.index(axis)] for axis in range(len(at))))
        if primitive is ops.RESHAPE:
            own, flat, merged = reshaped(source.value.shape, node.value.shape, at)
            part = self.value(source, own)
            heads = Block(binds=tuple(merged), parts=(part,))
            return Join(parts=(heads,), subscripts=(flat,)) if flat else part
        if primitive is ops.INDEX:
            return self._indexed(node, at)
        return self._joined(node, at) if has_effect(node, Effect.JOINS) else None

    def _indexed(self, node: Node, at: At) -> Term:
        """Write an indexing operation. An array of ids becomes a sum: x[d] is Σ_j ⟦j = d⟧ x[j]."""
        source, *arrays = node.inputs
        key, shape = node.params["key"], source.value.shape
        if any(isinstance(part, Flag) for part in key) or any(x.value.min() < 0 for x in arrays):
            raise Unwritable("an index that is a boolean, or negative ids")
        _, parts, places, end = picking(shape, key, [each.value.shape for each in arrays])
        counting = [each for each in arrays if self.variables.is_data(each) and _counts(each.value)]
        is_diagonal = node.scope.function and node.scope.function.name in ("diag", "trace")
        if arrays and len(counting) == len(arrays) and not is_diagonal:
            counting.pop()  # Class ids that happen to count up are ids all the same.
        own, picks, remaining = [], [], iter(arrays)
        for axis, (part, size) in enumerate(zip(parts, shape)):
            if isinstance(part, slice):
                picked = range(size)[part]
                own.append(at[places[axis]].scaled(picked.step, picked.start))
            elif part is not ARRAY:
                own.append(Subscript(range(size)[part]))
            elif (ids := next(remaining)) in counting or size == 1:
                along = long_axes(broadcast(at[:end], ids.value.shape), ids.value.shape)
                own.append(along[0] if along and size > 1 else Subscript())
            else:
                own.append(Subscript.of(new_indices([*at, *own], [size])[0]))
                one = self.value(ids, broadcast(at[:end], ids.value.shape))
                picks.append(OneHot(size, parts=(one,), subscripts=(own[-1],)))
        term = self.value(source, tuple(own))
        for pick in picks:
            masked = Apply(ops.multiply, parts=(pick, term))
            term = _reduced("sum", pick.subscripts[0].indices, masked)
        return term

    def _joined(self, node: Node, at: At) -> Term:
        axis, starts = node.params["axis"], self._starts(node)

        def part(number: int, position: Subscript) -> Term:
            inside = (position,) if node.primitive is ops.CONCATENATE else ()
            return self.value(node.inputs[number], (*at[:axis], *inside, *at[axis + 1 :]))

        positions = at[axis].positions(at[axis].indices)
        first, last = (bisect.bisect(starts, x) - 1 for x in (positions.min(), positions.max()))
        if first == last:
            return part(first, at[axis].scaled(1, -starts[first]))
        if node.primitive is ops.STACK and (steps := self._stacked(node, at)):
            return steps
        blocks = []
        for number in (n for n in range(first, last + 1) if starts[n + 1] > starts[n]):
            size = starts[number + 1] - starts[number]
            own = everywhere((size,), new_indices(at, [1])[0].number)
            blocks.append(Block(binds=tuple(indices_in(own)), parts=(part(number, own[0]),)))
        return Join(parts=tuple(blocks), subscripts=(at[axis].scaled(1, -starts[first]),))

    def _stack_of_steps(self, node: Node, at: At) -> Term | None:
        """Write a stack of one value through time as that value, with an index for its step."""
        axis = node.params["axis"]
        rows = at[axis].positions(at[axis].indices)
        places = [self.variables.step_of(node.inputs[row]) for row in rows.ravel().tolist()]
        steps = [place[1] for place in places if place]
        if len(set(steps)) < rows.size:
            return None
        step = Subscript.fitting(np.reshape(steps, rows.shape), at[axis].indices)
        rest = (*at[:axis], *at[axis + 1 :])
        terms = {t: self.value(node.inputs[row], rest) for t, row in zip(steps, rows.flat)}
        groups = self.generalised(terms) if step else []
        return groups[0][1].substituted({TIME: step}) if step and len(groups) == 1 else None


def _unnamed(node: Node, at: At) -> Unnamed:
    return Unnamed(Piece.whole(node), subscripts=long_axes(at, node.value.shape))


def _reduced(how: How, indices: list[Index], term: Term) -> Term:
    for index in reversed(indices):
        term = Reduce(how, binds=(index,), parts=(term,))
    return term


def _starts(joined: Node) -> list[int]:
    """Where each part of a stack or a concatenation starts, and where the last ends."""
    axis, is_stack = joined.params["axis"], joined.primitive is ops.STACK
    sizes = (1 if is_stack else each.value.shape[axis] for each in joined.inputs)
    return list(itertools.accumulate(sizes, initial=0))


def _counts(array: np.ndarray) -> bool:
    """Whether an index array is `arange` along one axis, and so picks nothing."""
    return max(array.shape, default=1) == array.size and (array.ravel() == range(array.size)).all()


def _is_masking(node: Node, variables: Variables) -> bool:
    """Whether this is `where(mask, value, 0)`, with a mask that is given."""
    mask, _, otherwise = node.inputs
    return variables.is_data(mask) and is_number(otherwise) and not otherwise.value


def _arguments(result: Node) -> list[Node]:
    """The arguments of the composite function that gave this result, in order of first use."""
    inside, function = {result: None}, result.scope.function
    for node in (pending := [result]):
        found = [x for x in operands(node) if x.inputs and x.scope.function is function]
        pending += [each for each in found if each not in inside]
        inside |= dict.fromkeys(found)
    used = (each for node in sorted(inside, key=lambda x: x.serial) for each in operands(node))
    return [each for each in dict.fromkeys(used) if each not in inside and not is_number(each)]
