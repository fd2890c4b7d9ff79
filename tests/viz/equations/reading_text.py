"""Works out the gradients from the printed equations alone, as a reader with a pencil would."""

import re

import numpy as np

TOKEN = re.compile(
    r"\s*(δ?[^\W\d_²³ᵀ][^\W_²³ᵀ]*(?:_\{[^}]*\}|_[^\W²³ᵀ]+)?|\d[\d.]*(?:e[+-]?\d+)?|\S)"
)
CONDITIONS = {
    "=": np.equal, "≠": np.not_equal, "<": np.less, "≤": np.less_equal, ">": np.greater,
    "≥": np.greater_equal, "∧": np.logical_and, "∨": np.logical_or,
}  # fmt: skip
FUNCTIONS = {
    "σ": lambda x: 1 / (1 + np.exp(-x)),
    "relu": lambda x: np.maximum(x, 0),
    "softplus": lambda x: np.log1p(np.exp(x)),
    "softmax": lambda x: np.exp(x) / np.exp(x).sum(),
    "log_softmax": lambda x: x - np.log(np.exp(x).sum()),
    "logsumexp": lambda x: np.log(np.exp(x).sum(keepdims=True)),
    "detach": lambda x: x,
    "max": lambda *x: np.maximum(*x) if x[1:] else np.max(*x, keepdims=True),
    "min": lambda *x: np.minimum(*x) if x[1:] else np.min(*x, keepdims=True),
    **{
        prefix + how: lambda x, how=how, axis=axis: getattr(np, how)(x, axis, keepdims=True)
        for how in ("sum", "mean", "max", "min")
        for prefix, axis in [("", None), ("col", 0), ("row", 1)]
        if prefix or how in ("sum", "mean")
    },
}


def matrix(array):
    array = np.squeeze(array)
    return array.reshape(-1, 1) if array.ndim < 2 else array


class Reader:
    """Every value has two axes. Side by side is a matrix product, unless one is a number."""

    def __init__(self, text, look_up):
        self.tokens, self.look_up = [*TOKEN.findall(text), ""], look_up
        self.value = self.condition()
        assert self.tokens == [""], text

    def takes(self, *options):
        return self.tokens.pop(0) if self.tokens[0] in options else None

    def condition(self):
        value = self.sum()
        while sign := self.takes(*CONDITIONS):
            value = CONDITIONS[sign](value, self.sum())
        return value

    def sum(self):
        value = -self.product() if self.takes("−") else self.product()
        while sign := self.takes("+", "−"):
            value = value + self.product() if sign == "+" else value - self.product()
        return value

    def product(self):
        value = self.side_by_side()
        while sign := self.takes("⊙", "/"):
            value = value * self.side_by_side() if sign == "⊙" else value / self.side_by_side()
        return value

    def side_by_side(self):
        value = self.suffixed()
        while self.tokens[0] and (self.tokens[0][0].isalnum() or self.tokens[0] in "([⟦"):
            other = self.suffixed()
            value = value * other if 1 in (value.size, other.size) else value @ other
        return value

    def suffixed(self):
        value = self.atom()
        while True:
            if sign := self.takes("ᵀ", "²", "³"):
                value = value.T if sign == "ᵀ" else value ** (2 + (sign == "³"))
            elif self.takes("^"):
                value = value ** self.atom()
            elif self.tokens[0] == "[" and ":" in self.tokens[1:3]:
                key = "".join(self.tokens[: self.tokens.index("]") + 1])
                del self.tokens[: self.tokens.index("]") + 1]
                value = eval(f"value{key}")
            else:
                return value

    def listed(self, end):
        values, separator = [self.condition()], None
        while not self.takes(end):
            separator = self.takes(",", ";")
            values.append(self.condition())
        return values, separator

    def shape(self, end):
        sizes = [int(each) for each in self.tokens[: self.tokens.index(end)] if each.isdigit()]
        del self.tokens[: self.tokens.index(end) + 1]
        return (*sizes, 1)[:2]

    def atom(self):
        token = self.tokens.pop(0)
        if token in "(⟦":
            return self.listed(")" if token == "(" else "⟧")[0][0] * (1 if token == "(" else 1.0)
        if token == "[":
            parts, separator = self.listed("]")
            return np.concatenate(parts, int(separator == ","))
        if token == "repeat" and self.takes("("):
            value = self.condition()
            return np.broadcast_to(value, self.shape(")"))
        if token == "0" and self.takes("_"):
            return np.zeros(
                self.shape("}") if self.tokens[0] == "{" else (int(self.tokens.pop(0)), 1)
            )
        if token[0].isdigit():
            return np.full((1, 1), float(token))
        if self.tokens[0] == "(" and (
            token in FUNCTIONS or (len(token) > 2 and hasattr(np, token))
        ):
            self.takes("(")
            return FUNCTIONS.get(token, getattr(np, token, None))(*self.listed(")")[0])
        return self.look_up(token)


def gradients_as_printed(text, weights, xs, state, output_grads, shapes):
    """`weights`, `state` and the gradients' `shapes` are by their symbols, as is the result."""
    sections = {each.split()[0].rstrip(","): each.splitlines()[1:] for each in text.split("\n\n")}
    known = {symbol: matrix(value) for symbol, value in weights.items()}
    known |= {(name, -1): matrix(value) for name, value in state.items()}
    for t in range(len(xs)):
        known["x", t], known["e", t] = matrix(xs[t]), matrix(output_grads[t])

    def key(token, t):
        found = re.fullmatch(r"(.+?)(?:_t|_\{(?:(.*),)?t([+−]1)?\})", token)
        if not found:
            return re.sub("[{}]", "", token)
        name = "_".join(filter(None, found.group(1, 2)))
        return name, t + int((found[3] or "0").replace("−", "-"))

    def value(formula, t):
        def look_up(token):
            wanted = key(token, t)
            if wanted[1:] != (len(xs),):
                return known[wanted]
            like = known[wanted[0], t]  # what is after the last step is 0
            return np.zeros_like(like) if token[0] == "δ" else like

        return Reader(formula, look_up).value

    def work_out(section, steps):
        for t in steps:
            for symbol, formula in (line.split(" = ", 1) for line in sections[section]):
                known[key(symbol.strip(), t)] = value(formula, t)

    work_out("Forward", range(len(xs)))
    for line in sections["Backward"]:  # to know the shapes of those zeros
        name, t = key(line.split(" = ")[0].strip(), len(xs) - 1)
        known[name, t] = matrix(np.zeros(shapes["d" + name[1:]]))
    work_out("Backward", range(len(xs))[::-1])
    grads = {}
    for symbols, formula in (line.split("= Σ_t ") for line in sections["Gradients"]):
        for symbol in re.findall(r"∂L/∂(\S+)", symbols):
            grads[key(symbol, 0)] = sum(value(formula, t) for t in range(len(xs)))
    return grads
