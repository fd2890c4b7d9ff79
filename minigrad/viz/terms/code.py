"""Terms as NumPy. Running this source is also how a term is evaluated.

A term becomes an array with an axis for each index that it depends on, in a given order. A variable
with steps is a dict of such arrays, and an index that counts steps is a Python integer.
"""

from __future__ import annotations

import itertools
import keyword
import re
import unicodedata
from collections.abc import Sequence
from fractions import Fraction
from functools import cached_property

from ...autograd import ops
from ...autograd.core import Primitive
from ...autograd.ops import PRIMITIVES
from ...autograd.ops.elementwise import ASTYPE
from .algebra import Factors, factors_of, is_negative, negative, product, ratio
from .counting import Counting
from .frames import is_batch
from .indices import LOSS_STEP, TIME, Index, Subscript
from .naming import Written
from .terms import (
    Add,
    Apply,
    Block,
    Call,
    During,
    Join,
    Number,
    OneHot,
    Position,
    Product,
    Reduce,
    Softmax,
    Symbol,
    Term,
    Unwritable,
    Variable,
)

CONDITION, SUM, PRODUCT, POWER, ATOM = range(5)
Order = Sequence[Index]

OPERATORS = {"=": "==", "≠": "!=", "≤": "<=", "≥": ">="}
LOGICAL: dict[Primitive, str] = {
    ops.bitwise_and: "logical_and",
    ops.bitwise_or: "logical_or",
    ops.invert: "logical_not",
}
FUNCTIONS = {
    "one_hot": "def one_hot(ids, size):\n    return 1.0 * np.equal.outer(ids, np.arange(size))",
    "logsumexp": "def logsumexp(x, axis):\n    return np.logaddexp.reduce(x, axis)",
    "softmax": "def softmax(x):\n    e = np.exp(x - x.max(-1, keepdims=True))\n"
    "    return e / e.sum(-1, keepdims=True)",
}
# No variable may take a name that the generated code defines, or a built-in that it calls.
OWN_NAMES = "np t T bptt parameters xs state output_grads grads given name window defaultdict"
BUILTINS = "float len locals max min range reversed sum"
RESERVED = {*OWN_NAMES.split(), *BUILTINS.split(), *FUNCTIONS, *keyword.kwlist}


class Code:
    """Writes terms as NumPy. `write` calls the method named after a term's class, as `_add` is."""

    def __init__(self, rows: bool = False, length: int | None = None) -> None:
        self.rows, self.counting = rows, Counting(0, length)
        self.identifiers: dict[Variable, str] = {}
        self.functions: dict[str, str] = {}  # the source of each function that the code calls
        self._taken = RESERVED | {name for name, each in PRIMITIVES.items() if each.python}
        self._letters = {TIME: "t"}

    def name(self, variable: Variable) -> str:
        """A variable's identifier. Only the letters and digits of a user's name are kept."""
        if variable not in self.identifiers:
            if variable.kind == "gradient" and variable.of:
                word = f"d{self.name(variable.of)}" + ("_s" if variable.is_per_loss else "")
            else:
                base, tag, layer = variable.name or ("value", "", "")
                word = "_".join(filter(None, [base, tag, re.sub(r"^(?=\d)", "l", layer)]))
                word = re.sub("′+", lambda primes: str(len(primes[0]) + 1), word)
                word = "loss" if word == "L" and not variable.is_timed else word
            word = unicodedata.normalize("NFKC", word)
            word = "".join(c if f"a{c}".isidentifier() else "_" for c in word)
            word = word if word[:1].isalpha() else f"v{word}"
            self.identifiers[variable] = self._unused(word)
        return self.identifiers[variable]

    def _unused(self, word: str) -> str:
        while word in self._taken:
            word += "_"
        self._taken.add(word)
        return word

    @cached_property
    def other_step(self) -> str:
        """The name of a step other than t. It is s, unless a tensor is called that."""
        return self._letters.setdefault(LOSS_STEP, self._unused("s"))

    def whole(self, term: Term, indices: Order) -> str:
        """An array with all these axes, even if the term does not depend on some."""
        if term.free.issuperset(indices):
            return self.write(term, indices)
        if term == Number(0):
            return f"np.zeros({shape_text([index.size for index in indices])})"
        shape = shape_text([index.size for index in indices])
        return f"np.full({shape}, {self._aligned(term, indices)}, float)"

    def write(self, term: Term, order: Order, strength: int = CONDITION) -> str:
        order = [index for index in order if index in term.free]
        written, own = getattr(self, f"_{type(term).__name__.lower()}")(term, order)
        return written if own >= strength else f"({written})"

    def _aligned(self, term: Term, order: Order, strength: int = CONDITION) -> str:
        """Write a term with axes of size 1 for the indices that it lacks, so that it broadcasts."""
        key = [":" if index in term.free else "None" for index in order]
        key = list(itertools.dropwhile("None".__eq__, key))
        if "None" not in key:
            return self.write(term, order, strength)
        return f"{self.write(term, order, ATOM)}[{', '.join(key)}]"

    # Steps

    def step(self, step: int, shift: int = 0) -> str:
        return _ascii(self.counting.step(step, shift))

    def steps(self, steps: Sequence[int]) -> str:
        """Write ascending steps as a `range` or a list to loop over."""
        distances = {b - a for a, b in itertools.pairwise(steps)}
        if len(distances) != 1:
            return f"[{', '.join(map(self.step, steps))}]"
        start, stop, stride = self.step(steps[0]), self.step(steps[-1], 1), distances.pop()
        if stride != 1:
            return f"range({start}, {stop}, {stride})"
        return f"range({stop})" if start == "0" else f"range({start}, {stop})"

    def _integer(self, at: Subscript, is_step: bool = False) -> str:
        return _ascii(self.counting.subscript(at, self._letters, is_step))

    # Numbers and symbols

    def _number(self, term: Number, order: Order) -> Written:
        if isinstance(term.value, Fraction) and term.value.denominator > 1:
            return f"{term.value.numerator} / {term.value.denominator}", SUM
        written = re.sub("inf|nan", r"np.\g<0>", repr(float(term.value)).removesuffix(".0"))
        return written, SUM if term.value < 0 else ATOM

    def _during(self, term: During, order: Order) -> Written:
        if len(term.steps) == 1:
            return f"t == {self.step(term.steps[0])}", CONDITION
        return f"t in {self.steps(term.steps)}", CONDITION

    def _position(self, term: Position, order: Order) -> Written:
        (at,) = term.subscripts
        parts = [self._integer(at.substituted(dict.fromkeys(order, Subscript())))]
        for index, stride in (pair for pair in at.strides if pair[0] in order):
            key = ", None" * (len(order) - order.index(index) - 1)
            parts.append(f"{stride} * np.arange({index.size})" + (f"[:{key}]" if key else ""))
        return " + ".join(parts).removeprefix("0 + "), SUM

    def _symbol(self, term: Symbol, order: Order) -> Written:
        array, axes, shape = self.name(term.variable), term.axes, term.variable.shape
        if stacked := [index for index in term.step.indices if not index.is_time]:
            letters = {index: f"_{number}" for number, index in enumerate(stacked)}
            step = _ascii(self.counting.subscript(term.step, self._letters | letters, True))
            array = f"{array}[{step}]"
            for index in reversed(stacked):
                array = f"np.stack([{array} for {letters[index]} in range({index.size})])"
            axes = (*map(Subscript.of, stacked), *axes)
            shape = (*(index.size for index in stacked), *shape)
        elif term.variable.is_timed:
            array += f"[{self._integer(term.step, is_step=True)}]"
        return self._element(array, axes, shape, order), ATOM

    def _element(
        self, array: str, subscripts: Sequence[Subscript], shape: Sequence[int], order: Order
    ) -> str:
        """An array at some subscripts: by slices if they can do it, and else by index arrays."""
        own = [[index for index in each.indices if index in order] for each in subscripts]
        found = [index for each in own for index in each]
        if any(len(each) > 1 for each in own) or len(set(found)) < len(found):
            keys = [self._aligned(Position(subscripts=(at,)), order) for at in subscripts]
            return f"{array}[{', '.join(keys)}]"
        keys = [
            self._slice(at, indices[0], size) if indices else self._integer(at)
            for at, indices, size in zip(subscripts, own, shape)
        ]
        while keys[-1:] == [":"]:
            keys.pop()
        array += f"[{', '.join(keys)}]" if keys else ""
        if found == list(order):
            return array
        permutation = tuple(found.index(index) for index in order)
        return f"{array}.T" if len(found) == 2 else f"{array}.transpose{permutation}"

    def _slice(self, at: Subscript, index: Index, size: int) -> str:
        if at.plain(size):
            return ":"
        first, stop, stride = at.as_slice(index)
        key = f"{self._integer(first)}:{self._integer(stop) if stop else ''}"
        return key if stride == 1 else f"{key}:{stride}"

    def _along_last(self, array: str, term: Term, size: int, order: Order) -> Written:
        """Index the last axis of `array`, which the term computes, with the term's subscript."""
        others = _inside(term, order)
        subscripts, shape = [*map(Subscript.of, others), *term.subscripts], [x.size for x in others]
        return self._element(array, subscripts, [*shape, size], order), ATOM

    def _onehot(self, term: OneHot, order: Order) -> Written:
        array = self._calling("one_hot", self.write(term.parts[0], order), str(term.size))
        return self._along_last(array, term, term.size, order)

    def _softmax(self, term: Softmax, order: Order) -> Written:
        argument = self.whole(term.parts[0], [*_inside(term, order), *term.binds])
        return self._along_last(self._calling("softmax", argument), term, term.binds[0].size, order)

    def _join(self, term: Join, order: Order) -> Written:
        others, blocks = _inside(term, order), []
        for block in (each for each in term.parts if isinstance(each, Block)):
            written = self.whole(block.parts[0], [*others, *block.binds])
            shape = shape_text([*(index.size for index in others), block.size])
            blocks.append(written if len(block.binds) == 1 else f"np.reshape({written}, {shape})")
        array = f"np.concatenate([{', '.join(blocks)}], -1)" if len(blocks) > 1 else blocks[0]
        return self._along_last(array, term, term.size, order)

    def _call(self, term: Call, order: Order) -> Written:
        raise Unwritable(f"{term.name} has no formula")

    # Arithmetic

    def _add(self, term: Add, order: Order) -> Written:
        first, *others = term.parts
        written = self._aligned(first, order, SUM)
        for each in others:
            written += " - " if is_negative(each) else " + "
            written += self._aligned(negative(each) if is_negative(each) else each, order, PRODUCT)
        return written, SUM

    def _product(self, term: Product, order: Order) -> Written:
        def raised(factor: Term, n: Fraction | float) -> str:
            if n == 1:
                return self._aligned(factor, order, POWER)
            return f"{self._aligned(factor, order, ATOM)} ** {self.write(Number(n), [], ATOM)}"

        size, divisor = ratio(term.coefficient)
        above = [self.write(Number(size), [])] if size != 1 else []
        above += [raised(x, n) for x, n in zip(term.parts, term.powers) if n > 0]
        below = [raised(x, -n) for x, n in zip(term.parts, term.powers) if n < 0]
        below += [str(divisor)] if divisor > 1 else []
        written = " / ".join([" * ".join(above) or "1", *below])
        return (f"-{written}", SUM) if term.coefficient < 0 else (written, PRODUCT)

    def _apply(self, term: Apply, order: Order) -> Written:
        primitive = term.primitive
        parts = [self._aligned(each, order, SUM) for each in term.parts]
        if primitive is ops.detach:
            return self.write(term.parts[0], order, ATOM), ATOM
        if primitive is ASTYPE:
            return f"1.0 * {self.write(term.parts[0], order, ATOM)}", PRODUCT
        if primitive.binding == 0 and primitive.symbol and primitive not in LOGICAL:
            return f" {OPERATORS.get(primitive.symbol, primitive.symbol)} ".join(parts), CONDITION
        if not primitive.python:
            name = LOGICAL.get(primitive, primitive.forward.__name__)
            return f"np.{name}({', '.join(parts)})", ATOM
        body = primitive.python.format("x")
        self.functions[primitive.name] = f"def {primitive.name}(x):\n    return {body}"
        return f"{primitive.name}({parts[0]})", ATOM

    def _calling(self, name: str, *arguments: str) -> str:
        self.functions[name] = FUNCTIONS[name]
        return f"{name}({', '.join(arguments)})"

    def _reduce(self, term: Reduce, order: Order) -> Written:
        (index,), (body,) = term.binds, term.parts
        if index.is_time:
            return self._over_steps(index, body, order), ATOM
        groups: dict[frozenset[Index], Factors] = {}  # the factors that have the same axes
        for factor, n in factors_of(body)[1].items():
            groups.setdefault(factor.free.intersection([*order, index]), {})[factor] = n
        if term.how == "sum" and len(groups) > 1:
            return self._contraction([product(1, each) for each in groups.values()], index, order)
        if order and term.how != "logsumexp" and is_batch(index, [body]):
            return f"np.{term.how}({self.whole(body, [index, *order])}, 0)", ATOM
        array = self.whole(body, [*order, index])
        if term.how == "logsumexp":
            return self._calling("logsumexp", array, "-1"), ATOM
        return f"np.{term.how}({array}{', -1' if order else ''})", ATOM

    def _over_steps(self, index: Index, body: Term, order: Order) -> str:
        taken = [self._letters[each] for each in body.free if each.is_time and each != index]
        is_truncated = any(x.variable.is_per_loss for x in body.symbols())
        letters = ["t"] if is_truncated else ["t", self.other_step]
        options = itertools.chain(letters, (f"_t{count}" for count in itertools.count()))
        letter = self._letters[index] = next(each for each in options if each not in taken)
        loop = f"for {letter} in {self.steps(index.positions)}"
        loop += f" if {letter} in window" if is_truncated else ""
        return f"sum({self.write(body, order)} {loop})"

    def _contraction(self, factors: list[Term], index: Index, order: Order) -> Written:
        """A matrix product if it is one, and else an einsum."""
        axes = [[each for each in order if each in factor.free] for factor in factors]
        if len(factors) == 2 and max(map(len, axes)) == 1 and axes[0] != axes[1]:
            is_first = axes[0] == list(order[:1])
            a, b = factors[::-1] if is_first == (self.rows and len(order) == 1) else factors
            left = self.write(a, [*order, index], POWER)
            right = self.write(b, [index, *order], POWER)
            return f"{left} @ {right}", PRODUCT
        letters = dict(zip([*order, index], "ijklmnopqrstuvwxyz"))
        given = ",".join("".join(letters[each] for each in [*own, index]) for own in axes)
        arrays = ", ".join(self.write(factor, [*order, index]) for factor in factors)
        result = "".join(letters[each] for each in order)
        return f'np.einsum("{given}->{result}", {arrays})', ATOM


def _inside(term: Term, order: Order) -> list[Index]:
    return [index for index in order if any(index in part.free for part in term.parts)]


def _ascii(subscript: str) -> str:
    """A subscript of the text as Python: 2t−1 is 2 * t - 1."""
    subscript = re.sub(r"(?<![\w])(\d+)(?=[a-z_])", r"\1 * ", subscript)
    return re.sub("(?<=.)([-+])", r" \1 ", subscript.replace("−", "-"))


def shape_text(shape: Sequence[int]) -> str:
    return str(shape[0] if len(shape) == 1 else tuple(shape))
