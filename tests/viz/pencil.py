"""Works out a printed formula from its text alone, as a reader with a pencil would.

It shares no code with minigrad. A formula is parsed into a function of the letters that are bound
around it, such as t and n. Every value is a matrix, and a vector is a column.
"""

import functools
import itertools
import re

import numpy as np

SYMBOL = (
    r"(?P<delta>∂L/∂|δ)?(?P<base>[^\W\d_²³ᵀ][^\W_²³ᵀ]*′*|[①-⑩]|#\d+)"
    r"(?:_\{(?P<long>[^}]*)\}|_(?P<short>[^\W²³ᵀ]+))?"
    r"(?:⁽(?P<digits>[^⁾]*)⁾|\^\((?P<layer>(?!\w+_)[\w,]*)\))?"
)
TOKEN = re.compile(rf"\s*(⟦t = [^⟧]*⟧|0_\{{?[\d×]+\}}?|{SYMBOL}|\d[\d.]*(?:e[+-]?\d+)?|\S)")
CONDITIONS = {
    "=": np.equal, "≠": np.not_equal, "<": np.less, "≤": np.less_equal, ">": np.greater,
    "≥": np.greater_equal, "∧": np.logical_and, "∨": np.logical_or,
}  # fmt: skip
ALONG = {
    **{how: getattr(np, how) for how in ("sum", "mean", "max", "min")},
    "logsumexp": lambda x, axis, keepdims: np.log(np.exp(x).sum(axis, keepdims=True)),
    "softmax": lambda x, axis, keepdims: np.exp(x) / np.exp(x).sum(axis, keepdims=True),
}
FUNCTIONS = (
    {
        prefix + name: lambda x, f=f, axis=axis: f(x, axis, keepdims=True)
        for name, f in ALONG.items()
        for prefix, axis in [("", None), ("col", 0), ("row", 1)]
    }
    | {
        "σ": lambda x: 1 / (1 + np.exp(-x)),
        "relu": lambda x: np.maximum(x, 0),
        "softplus": lambda x: np.log1p(np.exp(x)),
        "detach": lambda x: x,
        "invert": np.logical_not,
        "one_hot": lambda x: x,  # ids stand for their one-hot vectors already
        "max": lambda *x: np.maximum(*x) if x[1:] else np.max(*x, keepdims=True),
        "min": lambda *x: np.minimum(*x) if x[1:] else np.min(*x, keepdims=True),
    }
)


class Missing(Exception):
    """A step, a sequence or a position that does not exist."""


@functools.cache
def _arithmetic(text):
    return compile(re.sub(r"(\d)(?=[a-z])", r"\1*", text.replace("−", "-")), "<index>", "eval")


def integer(text, letters):
    return eval(_arithmetic(text), {}, letters)


def steps_in(text, letters):
    """The steps of "1, …, T − 1" or "0, 2, 4"."""
    parts = [each.strip() for each in text.split(",")]
    if "…" not in parts:
        return [integer(each, letters) for each in parts]
    first, *second, last = (integer(each, letters) for each in parts if each != "…")
    stride = second[0] - first if second else 1 if last > first else -1
    return list(range(first, last + stride, stride))


def matrix(array):
    return np.reshape(array, (-1, 1)) if np.ndim(array) < 2 else array


def _shape(text):
    return (*map(int, re.findall(r"\d+", text)), 1)[:2]


def times(a, b):
    return a * b if 1 in (a.size, b.size) else a @ b


class Formula:
    """`look_up(match, letters)` gives a symbol's array for one sequence, without axes of size 1."""

    def __init__(self, text, look_up):
        self.tokens, self.look_up = [*(x[1] for x in TOKEN.finditer(text)), ""], look_up
        self.summands = self.signed_terms()
        assert self.tokens == [""], text

    def __call__(self, letters, missing_is_zero=False):
        total = np.zeros((1, 1))
        for summand in self.summands:
            try:
                total = total + summand(letters)
            except (Missing, IndexError):
                assert missing_is_zero
        return total

    def takes(self, *options):
        return self.tokens.pop(0) if self.tokens[0] in options else None

    def chain(self, operand, operations):
        result = operand()
        while sign := self.takes(*operations):
            result = _combined(operations[sign], result, operand())
        return result

    def condition(self):
        return self.chain(self.sum, CONDITIONS)

    def signed_terms(self):
        terms, sign = [], self.takes("−") or "+"
        while sign:
            terms.append(_combined(np.negative if sign == "−" else lambda x: x, self.product()))
            sign = self.takes("+", "−")
        return terms

    def sum(self):
        return _combined(lambda first, *others: sum(others, first), *self.signed_terms())

    def product(self):
        return self.chain(self.side_by_side, {"⊙": np.multiply, "/": np.divide})

    def side_by_side(self):
        factors = [self.suffixed()]
        while self.tokens[0] and (self.tokens[0][0].isalnum() or self.tokens[0][0] in "([⟦#"):
            factors.append(self.suffixed())

        def multiplied(*values):  # Numbers come first, and scale the product of all the rest.
            result = values[0]
            for each in values[1:]:
                result = times(result, each)
            return result

        return _combined(multiplied, *factors)

    def suffixed(self):
        value = self.atom()
        while True:
            if sign := self.takes("ᵀ", "²", "³"):
                change = np.transpose if sign == "ᵀ" else lambda x, n=2 + (sign == "³"): x**n
                value = _combined(change, value)
            elif self.takes("^"):
                value = _combined(np.power, value, self.atom())
            else:
                return value

    def listed(self, end):
        values, separator = [self.condition()], None
        while not self.takes(end):
            separator = self.takes(",", ";")
            values.append(self.condition())
        return values, separator

    def atom(self):
        token = self.tokens.pop(0)
        if token.startswith("⟦t = "):
            return lambda x: np.full((1, 1), float(x["t"] in steps_in(token[5:-1], x)))
        if token in "(⟦":
            (inside,), _ = self.listed(")" if token == "(" else "⟧")
            return inside if token == "(" else _combined(lambda x: 1.0 * x, inside)
        if token == "[":
            parts, separator = self.listed("]")
            return _combined(lambda *each: np.concatenate(each, int(separator == ",")), *parts)
        if token.startswith("0_"):
            return lambda letters: np.zeros(_shape(token[2:]))
        if token == "repeat" and self.takes("("):
            value, end = self.condition(), self.tokens.index(")")
            shape = _shape("".join(self.tokens[:end]))
            del self.tokens[: end + 1]
            return _combined(lambda x: np.broadcast_to(x, shape), value)
        if token[0] in "0123456789":
            return lambda letters: np.full((1, 1), float(token))
        match = re.fullmatch(SYMBOL, token)
        name, lowered = match["base"], match["long"] or match["short"]
        if name == "Σ":
            return _over(lowered, self.product(), sum)
        if self.tokens[0] == "(" and not self.is_symbol(match):
            self.takes("(")
            arguments, _ = self.listed(")")
            return _called(name, lowered, arguments)
        return self.symbol(match)

    def is_symbol(self, match):
        """Whether a name before a bracket is a factor, rather than a function."""
        is_function = match["base"] in FUNCTIONS or hasattr(np, match["base"])
        return bool(match["delta"]) or not (is_function and match["base"] != "e")

    def symbol(self, match):
        key = None
        closing = self.tokens.index("]") if "]" in self.tokens else 0
        if self.tokens[0] == "[" and ";" not in self.tokens[:closing]:
            key = self.tokens[1:closing]
            del self.tokens[: closing + 1]

        def value(letters):
            if match[0] in letters:
                return np.full((1, 1), letters[match[0]])
            array = self.look_up(match, letters)
            if key:
                array = np.squeeze(array)[
                    tuple(self.position(x, letters) for x in "".join(key).split(","))
                ]
            if not array.size:
                raise Missing
            return matrix(array)

        return value

    def position(self, text, letters):
        if ":" in text:
            return slice(*(integer(x, letters) if x else None for x in text.split(":")))
        if "_" in text:  # an id
            return int(self.look_up(re.fullmatch(SYMBOL, text), letters | {"is_id": True}))
        return integer(text, letters)


def _combined(function, *operands):
    return lambda letters: function(*(each(letters) for each in operands))


def _called(name, lowered, arguments):
    if name == "concat":
        return _over(lowered, *arguments, np.concatenate)
    if lowered:
        return _over(lowered, *arguments, lambda x: ALONG[name](np.array(x), 0, keepdims=True)[0])
    return _combined(FUNCTIONS.get(name) or getattr(np, name), *arguments)


def _over(lowered, body, combine):
    """Letters without a range run for as long as there is something at their positions."""
    names, _, steps = lowered.partition("=")
    first, _, others = names.partition(",")
    body = _over(others, body, combine) if others else body

    def value(letters):
        found, length = [], letters.get("T", 12) if first in "ts" else 12
        for position in steps_in(steps, letters) if steps else range(length):
            try:
                found.append(body(letters | {first: position}))
            except (Missing, IndexError):
                assert not steps or "s" in steps
        if not found:
            raise Missing
        return combine(found)

    return value


def layer_of(match):
    return match["layer"] or (match["digits"] or "").translate(
        str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹", "0123456789")
    )


def at_steps(step, letters, array_at):
    """An array at one step, or those of "0…3" as the rows of a matrix."""
    if "…" not in step:
        return array_at(step if step == "init" else integer(step, letters))
    first, last = (integer(each, letters) for each in step.split("…"))
    stride = 1 if last > first else -1
    return np.array([array_at(t) for t in range(first, last + stride, stride)])


def of_one_sequence(array, batch_size, letters):
    array = np.squeeze(array)
    if batch_size > 1 and batch_size in array.shape:
        if letters.get("n", 0) >= batch_size:
            raise Missing
        array = array.take(letters["n"], array.shape.index(batch_size))
    return array


class Sheet:
    """The arrays of `equations.values`, by the symbols of the text."""

    def __init__(self, equations, batch_size, classes=None):
        self.text, self.values = str(equations), equations.values
        if batch := re.search(r"a sum over (\w) adds up", self.text):  # Here it is always n.
            self.text = re.sub(rf"(Σ_|Σ_\{{\w,){batch[1]}\b", r"\1n", self.text)
        self.batch_size, self.classes = batch_size, classes
        self.starts = {}  # the states before their first steps, by key, step and sequence
        length = re.search(r"T = (\d+)", self.text)
        self.letters = {"T": int(length[1])} if length else {}

    @staticmethod
    @functools.lru_cache(1000)
    def key(match, tag):
        layer = re.sub(r"^(?=\d)", "l", layer_of(match))
        word = "_".join(filter(None, [match["base"], tag, layer])).replace(",", "_")
        word = re.sub("′+", lambda primes: str(len(primes[0]) + 1), word)
        return ("d" if match["delta"] else "") + word.replace("lambda", "lambda_")

    def __call__(self, match, letters):
        lowered = match["long"] or match["short"] or ""
        key = "loss" if match[0] == "L" else self.key(match, lowered)
        if key in self.values:
            array = self.values[key]
            is_matrix = match["base"][0] == "W" and array.ndim == 2 and 1 in array.shape
            return array if is_matrix else self.of_one(array, letters)
        tag, _, step = lowered.rpartition(",")
        key = self.key(match, tag)

        def at(t):
            if (key, t, letters["n"]) in self.starts:
                return self.starts[key, t, letters["n"]]
            if not 0 <= t < len(self.values[key]) or np.isnan(self.values[key][t]).any():
                raise Missing
            return self.of_one(self.values[key][t], letters)

        return at_steps(step, letters, at)

    def of_one(self, array, letters):
        array = of_one_sequence(array, self.batch_size, letters)
        is_one_hot = array.dtype.kind == "i" and "is_id" not in letters
        return np.eye(self.classes)[array] if is_one_hot else array

    def rows(self):
        """Each left side with its right side, and the steps at which that is to hold."""
        for paragraph in self.text.split("\n\n")[1:]:
            heading, *rows = paragraph.splitlines()
            for row in rows if heading.startswith(("Forward", "Backward", "Gradients")) else ():
                right, _, own = row.strip().partition(",  for t = ")
                steps = steps_in(own or heading.partition("t = ")[2] or "0", self.letters)
                lefts = []
                while side := re.match(rf"({SYMBOL}(?:\[[\w, ]*\])?) += ", right):
                    lefts.append(side[1])
                    right = right[side.end() :]
                for left in lefts:
                    yield left, right, steps if re.search(r"[_,]t\b", left) else [None]

    def start(self, left, value, letters):
        match = re.fullmatch(SYMBOL, left)
        tag, _, step = (match["long"] or match["short"]).rpartition(",")
        key = self.key(match, tag)
        like = self.of_one(self.values[key][0], letters)
        value = np.broadcast_to(value, matrix(like).shape).reshape(like.shape)
        self.starts[key, integer(step, letters), letters["n"]] = value


def assert_lines_are_true(equations, batch_size, classes=None):
    """Each printed line, at each step, gives the numbers that `values` has for its left side.

    A line is the same for every sequence of the batch, so it is worked out for the first and last.
    """
    sheet, count = Sheet(equations, batch_size, classes), 0
    for left, right, steps in sheet.rows():
        formula, (symbol,) = Formula(right, sheet), Formula(left, sheet).summands
        for n, t, k in itertools.product(range(batch_size), steps, range(1 + ("[k]" in left))):
            letters = {"n": n, "k": k, **sheet.letters} | ({} if t is None else {"t": t})
            try:
                expected = symbol(letters)
            except Missing:
                sheet.start(left, formula(letters, missing_is_zero=left[0] in "δ∂"), letters)
                continue
            if 0 < n < batch_size - 1:
                continue
            got = formula(letters, missing_is_zero=left[0] in "δ∂")
            assert np.broadcast_shapes(got.shape, expected.shape) == expected.shape, right
            assert np.allclose(got, expected, rtol=1e-5, atol=1e-9), f"{left} = {right}"
            count += 1
    assert count
