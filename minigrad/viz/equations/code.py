"""A derivation as NumPy source. A vector is an array with one axis."""

from __future__ import annotations

import builtins
import itertools
import keyword
import re
import unicodedata

from ...autograd import ops
from .derivation import Derivation
from .terms import SCALAR, Name, Shape, Term, factors_of, negative, product

CONDITION, SUM, PRODUCT, POWER, ATOM = range(5)
OPERATORS = {"=": "==", "≠": "!=", "≤": "<=", "≥": ">=", "∧": "&", "∨": "|"}
RESERVED = {
    "np",
    "t",
    "bptt",
    "parameters",
    "xs",
    "state",
    "output_grads",
    "grads",
    "name",
    "value",
}
RESERVED |= {*keyword.kwlist, *dir(builtins)}

HEAD = '''def bptt(parameters, xs, state, output_grads):
    """The gradient of each parameter, by name, for one sequence.

    `parameters` is the cell's state_dict(), `xs` is (T, inputs), and `state` is a tuple of arrays
    to start from. `output_grads[t]` is the loss's derivative by the output at step t.
    """'''


class Code:
    def __init__(self, derivation: Derivation) -> None:
        self.derivation = derivation
        self.identifiers: dict[object, str] = {}
        self.functions: dict[str, str] = {}  # their definitions, by name

    def source(self) -> str:
        body = [
            *self._setting_up(),
            "",
            *self._forward(),
            "",
            *self._backward(),
            "",
            *self._results(),
        ]
        function = "\n".join([HEAD, *(f"    {line}".rstrip() for line in body)])
        return "\n\n\n".join(["import numpy as np", *self.functions.values(), function]) + "\n"

    # The parts of the function

    def _setting_up(self) -> list[str]:
        columns, symbols, lines = self.derivation.columns, self.derivation.symbols, []
        for node, symbol in symbols.items():
            if node in columns.pieces:
                weight, ranges = columns.pieces[node]
                whole = f"parameters[{_quoted(columns.step.weights[weight][0])}]"
                lines.append(
                    f"{self.write(symbol)} = {whole}{index_text(ranges, weight.value.shape)}"
                )
            elif node in columns.constants:
                array = columns.constants[node].value.squeeze()
                listed = re.sub(r"(inf|nan)", r"np.\1", repr(array.tolist()))
                lines.append(f"{self.write(symbol)} = np.array({listed})")
        fixed = [line for line in self.derivation.forward if line.symbol.detail.time is None]
        return lines + [f"{self.write(symbol)} = {self.write(term)}" for symbol, term in fixed]

    def _forward(self) -> list[str]:
        derivation, step = self.derivation, self.derivation.step
        columns, symbols = derivation.columns, derivation.symbols
        x = self._identifier(symbols[columns.inputs["x"]].detail)
        lines = ["# Forward. Each value is kept for each step; the states start at step -1."]
        lines.append(f"{x} = xs{_squeezed_steps(step.inputs['x'].value.shape[1:])}")
        for number, (name, node) in enumerate(columns.before.items()):
            start = f"state[{number}]{_squeezed(step.before[name].value.shape[1:])}"
            lines.append(f"{self._identifier(symbols[node].detail)} = {{-1: {start}}}")
        varying = [line for line in derivation.forward if line.symbol.detail.time is not None]
        states = {symbols[node] for node in columns.after.values()}
        if others := [self._identifier(x.detail) for x, _ in varying if x not in states]:
            lines.append(f"{', '.join(others)} = {', '.join(['{}'] * len(others))}")
        lines.append("for t in range(len(xs)):")
        return lines + [
            f"    {self.write(symbol)} = {self.write(term)}" for symbol, term in varying
        ]

    def _backward(self) -> list[str]:
        derivation = self.derivation
        lines = ["# Backward. Nothing comes from beyond the last step."]
        for symbol, _ in derivation.handed_back:
            lines.append(f"{self.write(symbol)} = {_zeros(symbol.shape)}")
        lines += [
            f"{self._total(weight)} = {_zeros(weight.shape)}" for weight, _ in derivation.shares
        ]
        outside = derivation.symbols[derivation.from_outside]
        assert derivation.step.output
        output = derivation.step.output.value.shape[1:]
        given = "output_grads" + _squeezed_steps(output)
        lines += [
            f"{self._identifier(outside.detail)} = {given}",
            "for t in reversed(range(len(xs))):",
        ]
        lines += [
            f"    {self.write(symbol)} = {self.write(term)}" for symbol, term in derivation.backward
        ]
        lines += [
            f"    {self._total(weight)} += {self.write(term)}" for weight, term in derivation.shares
        ]
        return lines + [
            f"    {self.write(x)} = {self.write(term)}" for x, term in derivation.handed_back
        ]

    def _results(self) -> list[str]:
        columns, symbols = self.derivation.columns, self.derivation.symbols
        names = ", ".join(_quoted(name) for each in columns.step.weights.values() for name in each)
        lines = [f"grads = {{name: np.zeros(parameters[name].shape) for name in [{names}]}}"]
        reached = {weight for weight, _ in self.derivation.shares}
        for node in (x for x in symbols if x in columns.pieces and symbols[x] in reached):
            weight, ranges = columns.pieces[node]
            for name in columns.step.weights[weight]:  # several, if it is tied
                key = index_text(ranges, weight.value.shape) or "[...]"
                lines.append(f"grads[{_quoted(name)}]{key} = {self._total(symbols[node])}")
        return [*lines, "return grads"]

    # Names

    def _total(self, weight: Term) -> str:
        return self._identifier(weight.detail._replace(is_gradient=True))

    def _identifier(self, name: Name) -> str:
        """Users' names may hold anything, so only their letters and digits get into the code."""
        key = name._replace(time=None)
        if key not in self.identifiers:
            word = ("d" if name.is_gradient else "") + "_".join(filter(None, name[:2]))
            word = unicodedata.normalize("NFKC", word)
            word = "".join(c if f"a{c}".isidentifier() else "_" for c in word)
            word = word if word.isidentifier() else f"v{word}"
            options = (word + "_" * count for count in itertools.count())
            taken = RESERVED | {*self.identifiers.values()}
            self.identifiers[key] = next(each for each in options if each not in taken)
        return self.identifiers[key]

    def _define(self, name: str, body: str) -> str:
        called = self._identifier(
            Name(name, time=None)
            if self.functions.get(name, body).endswith(body)
            else Name(name, str(len(self.functions)))
        )
        self.functions[called] = f"def {called}(x):\n    return {body}"
        return called

    # Terms

    def write(self, term: Term, strength: int = CONDITION, within: Shape = SCALAR) -> str:
        """`within` is the shape that the term is to be broadcast to."""
        written, own = self._written(term)
        if term.shape[1] == 1 < term.shape[0] and within[1] > 1:
            return f"{written if own == ATOM else f'({written})'}[:, None]"
        return written if own >= strength else f"({written})"

    def _written(self, term: Term) -> tuple[str, int]:
        kind, shape, parts, detail = term
        if kind == "symbol":
            if detail == Name("x", "?"):
                return "x", ATOM
            is_kept = detail.time is not None and not detail.is_gradient
            return self._identifier(detail) + (
                f"[t{' - 1' if detail.time else ''}]" if is_kept else ""
            ), ATOM
        if kind == "number":
            written = re.sub("inf|nan", r"np.\g<0>", repr(detail).removesuffix(".0"))
            return written, SUM if detail < 0 else ATOM
        if kind == "sum":
            written = self.write(parts[0], SUM, shape)
            for each in parts[1:]:
                is_negative = factors_of(each)[0] < 0
                written += " - " if is_negative else " + "
                written += self.write(negative(each) if is_negative else each, PRODUCT, shape)
            return written, SUM
        if kind == "product":
            return self._product(term)
        if kind == "dot":
            if parts[0].shape[1] == 1:
                return f"np.outer({self.write(parts[0])}, {self.write(parts[1])})", ATOM
            return f"{self.write(parts[0], POWER)} @ {self.write(parts[1], POWER)}", PRODUCT
        if kind == "transpose":
            return (
                self._written(parts[0]) if 1 in shape else (f"{self.write(parts[0], ATOM)}.T", ATOM)
            )
        if kind == "apply":
            return self._applied(term)
        if kind == "function":
            return f"{self._define(detail[0], self.write(detail[1]))}({self.write(parts[0])})", ATOM
        if kind == "reduce":
            axis = "" if detail[1] is None else f", axis={detail[1]}"
            return f"np.{detail[0]}({self.write(parts[0])}{axis})", ATOM
        if kind == "slice":
            axis, start, stop = detail
            key = f"{start}:{stop}" if stop - start > 1 else start
            before = ":, " if axis and parts[0].shape[0] > 1 else ""
            return f"{self.write(parts[0], ATOM)}[{before}{key}]", ATOM
        if kind == "concat":
            join = "hstack" if 1 in shape else "column_stack" if detail else "vstack"
            return f"np.{join}([{', '.join(map(self.write, parts))}])", ATOM
        if kind == "repeat":
            return (
                f"np.full({_array_shape(shape)}, {self.write(parts[0], within=shape)}, float)",
                ATOM,
            )
        return f"np.where({self.write(parts[0])}, 1.0, 0.0)", ATOM

    def _product(self, term: Term) -> tuple[str, int]:
        coefficient, factors = factors_of(term)

        def factor(each: Term, power: float) -> str:
            if each.kind == "truth" and each is not term.parts[0] and term.parts[0].kind != "truth":
                each = each.parts[0]  # a float times a boolean is a float
            written = self.write(each, ATOM if abs(power) != 1 else POWER, term.shape)
            return written if abs(power) == 1 else f"{written} ** {abs(power):.17g}"

        above = [self.write(product(abs(coefficient), {}))] if abs(coefficient) != 1 else []
        above += [factor(*each) for each in factors.items() if each[1] > 0]
        below = [f" / {factor(*each)}" for each in factors.items() if each[1] < 0]
        written = (" * ".join(above) or "1") + "".join(below)
        return (f"-{written}", SUM) if coefficient < 0 else (written, PRODUCT)

    def _applied(self, term: Term) -> tuple[str, int]:
        primitive = term.detail
        if primitive is ops.detach:
            return self._written(term.parts[0])
        if primitive.binding == 0:
            sign = OPERATORS.get(primitive.symbol, primitive.symbol)
            return f" {sign} ".join(self.write(x, SUM, term.shape) for x in term.parts), CONDITION
        name = f"np.{primitive.forward.__name__}"
        if primitive.python:
            name = self._define(primitive.name, primitive.python.format("x"))
        return f"{name}({', '.join(self.write(x, within=term.shape) for x in term.parts)})", ATOM


def _quoted(name: str) -> str:
    return f'"{name}"' if re.fullmatch(r"[\w.]+", name) else repr(name)


def _array_shape(shape: Shape) -> str:
    sizes = tuple(size for size in shape if size > 1)
    return str(sizes[0] if len(sizes) == 1 else sizes)


def _zeros(shape: Shape) -> str:
    return "0.0" if shape == SCALAR else f"np.zeros({_array_shape(shape)})"


def index_text(ranges: tuple[range, ...], shape: tuple[int, ...]) -> str:
    """The index for a block of an array, which drops the axes of size 1."""
    parts = [
        str(each.start)
        if len(each) == 1
        else ":"
        if len(each) == size
        else f"{each.start}:{each.stop}"
        for each, size in zip(ranges, shape)
    ]
    while parts[-1:] == [":"]:
        parts.pop()
    return f"[{', '.join(parts)}]" if parts else ""


def _squeezed(shape: tuple[int, ...]) -> str:
    return index_text(tuple(map(range, shape)), shape)


def _squeezed_steps(shape: tuple[int, ...]) -> str:
    """The same for a sequence of such arrays."""
    return _squeezed(shape).replace("[", "[:, ")
