"""The notes under a page of equations. Each symbol and sign that needs one is explained."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from ...autograd import ops
from ...autograd.ops.elementwise import ASTYPE
from ..terms.algebra import is_applied
from ..terms.terms import Add, Apply, During, Line, OneHot, Product, Term, Variable
from .wording import Wording, as_written


class Formula(str):
    """A part of a note that is in the notation, rather than in words."""


Note = list[str]


def notes(wording: Wording) -> list[Note]:
    terms = [term for line in wording.lines for term in as_written(line).term.walk()]
    return [*_on_symbols(wording, terms), *([each] for each in _on_signs(wording, terms))]


def _on_symbols(wording: Wording, terms: list[Term]) -> Iterator[Note]:
    derivation, sample, notation = wording.derivation, wording.sample, wording.notation

    def listed(variables: Iterable[Variable], step: str | None = "t") -> Note:
        names = [Formula(notation.name(each, step)) for each in dict.fromkeys(variables)]
        return [part for each in names for part in (", ", each)][1:]

    used = {x for line in wording.lines for x in (line.variable, *line.term.variables)}
    derived = [x for x, gradient in derivation.gradients.items() if x and gradient in used]
    states = [each for each in derived if each.kind == "state"]
    if states:
        gradient = derivation.gradients[states[0]]
        whose = "the loss of step s" if gradient.is_per_loss else "the loss"
        words = f" is the whole derivative of {whose} by "
        ends = ". Beyond the ends of the sequence, it is 0."
        yield [*listed([gradient]), words, *listed(states[:1]), ends]
    if sample:
        (outside,) = (x for x in derivation.given if x.piece.node is sample.output_grads)
        if outside in used:
            yield [*listed([outside]), " is the gradient that the cell's output gets from outside."]
        timeless = (x for x in derivation.given if not x.is_timed and x.kind != "initial")
        if fixed := [x for x in timeless if x in used and x.piece.node not in sample.parameters]:
            yield ["Fixed, and not among the parameters: ", *listed(fixed), "."]
    elif data := [each for each in derivation.given if each in used and each.kind != "weight"]:
        yield ["Given: ", *listed(data), "."]
    if decided := [x for x in derivation.given if x in used and x.is_decided]:
        yield ["Worked out from the model's own values, with no gradient: ", *listed(decided), "."]
    if any(line.variable.batch_axis is not None for line in wording.lines):
        letter = Formula(notation.batch_letter)
        yield ["Each line is for one sequence, and a sum over ", letter, " adds up the batch."]
    if arguments := [each for each in derivation.arguments if each in derived]:
        gate = derivation.arguments[arguments[0]]
        end = ", and so for the other gates." if arguments[1:] else "."
        words = " is the argument of the function that gives "
        yield [*listed(arguments[:1], None), words, *listed([gate], None), end]
    if ids := [x for term in terms if isinstance(term, OneHot) for x in term.variables]:
        yield ["Outside square brackets, an id stands for its one-hot vector: ", *listed(ids), "."]
    values = [x.variable for x in wording.lines if x.variable.kind in ("value", "state")]
    numbers = [x for x in values if not x.features and x.name and x.name.base != "L"]
    if numbers and any(each.features for each in values):
        yield ["Single numbers: ", *listed(numbers, None), "."]


def _on_signs(wording: Wording, terms: list[Term]) -> Iterator[str]:
    if any(isinstance(each, During) or is_applied(each, ASTYPE) for each in terms):
        yield "A condition in double brackets is 1 where it holds, and 0 elsewhere."
    if any(is_applied(each, ops.WHERE) for each in terms):
        yield "where(condition, a, b) is a where the condition holds, and b elsewhere."
    if any(is_applied(each, ops.detach) for each in terms):
        yield "No gradient passes detach."
    if any(len(line.variable.features) > 1 and _meets_a_vector(line) for line in wording.lines):
        yield "A column or a row that meets a matrix is repeated to fill it."
    if wording.derivation.has_padding:
        yield "Padding and resets are left out: each sequence has its own steps."
    if wording.sample and wording.sample.has_dropout:
        yield "Dropout is left out, as after eval()."


def _meets_a_vector(line: Line) -> bool:
    axes = set(line.variable.indices[-2:])
    elementwise = (x for x in line.term.walk() if isinstance(x, Add | Product | Apply))
    return any({len(axes & part.free) for part in each.parts} >= {1, 2} for each in elementwise)
