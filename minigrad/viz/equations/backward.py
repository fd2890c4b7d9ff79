"""The chain rule on a model's forward lines: backpropagation through time.

Each use of a variable contributes to its gradient. If step t reads h_{t−1}, then δh_t gets a term
from step t + 1, and that is all that is special about time.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ...autograd import ops
from ..formulas.inlining import needed, written_out
from ..terms.algebra import (
    ONE,
    add,
    apply,
    expanded,
    factored,
    has_divisor,
    multiply,
    summands,
    tidy,
    truth,
)
from ..terms.derivatives import Contribution, pull_back
from ..terms.indices import LOSS_STEP, TIME, Subscript
from ..terms.terms import During, Line, Name, Number, Position, Reduce, Term, Variable, find_batch
from .forward import Forward
from .schedule import by_steps

Steps = tuple[int, ...]


def backward_lines(
    forward: Forward, is_target: Callable[[Variable], bool], is_truncated: bool, of_starts: bool
) -> list[Line]:
    """A line for the gradient of each target, and of each variable on the way to one."""
    defining: dict[Variable, list[Line]] = defaultdict(list)
    for line in forward.lines:
        defining[line.variable].append(line)
    wanted = _reaching(forward.lines, is_target)
    per_loss = _before_states(forward.lines) if is_truncated else set()

    # From the loss backwards, each line sends a contribution to each variable that it reads.
    gradients: dict[Variable, Variable] = {}
    sent: dict[Line, list[Contribution]] = {}
    for variable in (pending := [forward.loss]):
        for line in defining.get(variable, ()):
            gradient = gradients[variable].symbol if variable in gradients else ONE
            sent[line] = list(pull_back(line, gradient, wanted))
            for used in (each.variable for each in sent[line]):
                if used not in gradients:
                    gradients[used] = replace(used, kind="gradient", of=used, sums_to_one=None)
                    gradients[used].is_per_loss = used in per_loss
                    pending.append(used)
    received: dict[Variable, list[Contribution]] = defaultdict(list)
    for line in forward.lines:
        for contribution in sent.get(line, ()):
            received[contribution.variable].append(contribution)

    # A variable's gradient is the sum of the contributions that it received.
    lines = []
    given = sorted(received.keys() - defining.keys(), key=_place_among_weights)
    for variable in filter(received.__contains__, [*reversed(defining), *given]):
        # An initial state has a gradient only if it passes it further back, or with `of_starts`.
        starts = [
            x for x in defining.get(variable, ()) if x.is_start and (of_starts or sent.get(x))
        ]
        for steps in (variable.steps, *(line.steps for line in starts)):
            lines.append(_gradient_line(gradients[variable], steps, received[variable]))
    shown = [x for x in (*forward.variables.all, *given) if x in gradients and x.name != Name("L")]
    lines = needed(_simplified(lines), [gradients[each] for each in shown])
    find_batch(lines)
    return lines


def _reaching(lines: list[Line], is_target: Callable[[Variable], bool]) -> set[Variable]:
    """The targets, and all that is computed from them."""
    wanted = {x for line in lines for x in (line.variable, *line.term.variables) if is_target(x)}
    count = 0
    while count < len(wanted):
        count = len(wanted)
        wanted |= {x.variable for x in lines if not wanted.isdisjoint(x.term.variables)}
    return wanted


def _before_states(lines: list[Line]) -> set[Variable]:
    """The variables whose gradients truncation changes: the states, and what they are made from."""
    before = needed(lines, [line.variable for line in lines if line.variable.kind == "state"])
    return {x for line in before for x in (line.variable, *line.term.variables) if x.is_timed}


def _place_among_weights(variable: Variable) -> tuple[int, list[int]]:
    return variable.piece.node.serial, [each.start for each in variable.piece.at]


def _gradient_line(gradient: Variable, steps: Steps, contributions: list[Contribution]) -> Line:
    """Add up the contributions to a gradient. One that skips some steps gets a condition."""
    groups: dict[tuple[Steps, bool], list[Term]] = defaultdict(list)
    for own, term in _at_steps(contributions, steps):
        groups[own, any(each.is_per_loss for each in term.variables)].append(term)
    terms = []
    for (own, is_per_loss), group in groups.items():
        conditions: list[Term] = [During(own)] if own != steps else []
        parts = summands(factored(add(*group)))
        if gradient.is_per_loss and not is_per_loss:
            # With truncation, the error of step s enters the recurrence only at t = s.
            conditions.append(_is_loss_step(gradient, steps))
        elif is_per_loss and not gradient.is_per_loss:
            # Where the errors leave the recurrence, they are summed over all s.
            parts = tuple(Reduce("sum", binds=(LOSS_STEP,), parts=(each,)) for each in parts)
        terms += [multiply(*conditions, each) for each in parts]
    return Line(gradient, steps, add(*terms))


def _at_steps(contributions: list[Contribution], steps: Steps) -> list[tuple[Steps, Term]]:
    """The contributions that apply at any of these steps. Equal terms are merged across steps."""
    found: list[tuple[set[int], Term]] = []
    for each in sorted(contributions, key=lambda each: _comes_from_another_step(each.term)):
        if own := set(each.steps).intersection(steps):
            same = next((x for x, term in found if term == each.term and x.isdisjoint(own)), None)
            if same:
                same.update(own)
            else:
                found.append((own, each.term))
    return [(tuple(sorted(own)), term) for own, term in found]


def _comes_from_another_step(term: Term) -> bool:
    steps = (each.step for each in term.symbols() if each.variable.kind == "gradient")
    return any(step.start and TIME in step.indices for step in steps)


def _is_loss_step(gradient: Variable, steps: Steps) -> Term:
    """The condition ⟦t = s⟧. An initial state counts as part of the first step."""
    step = Subscript.of(TIME)
    if steps != gradient.steps:
        step = Subscript(int(np.clip(steps[0], gradient.steps[0], gradient.steps[-1])))
    sides = (Position(True, subscripts=(each,)) for each in (step, Subscript.of(LOSS_STEP)))
    return truth(apply(ops.equal, *sides))


def _simplified(lines: list[Line]) -> list[Line]:
    """Substitute the gradients that are constants, and the quotients whose divisors then cancel.

    That is how δy = −d / y and the rule of a softmax or a sigmoid simplify to δv = y − d.
    """
    constants = {line.variable: [line] for line in lines if isinstance(line.term, Number)}
    lines = [_put_in(line, constants) for line in lines]
    quotients = {
        line.variable: [line]
        for line in lines
        if has_divisor(line.term) and not any(isinstance(x, During) for x in line.term.walk())
    }
    for number, line in enumerate(lines):
        longer = _put_in(line, {x: own for x, own in quotients.items() if x is not line.variable})
        if longer is not line and not has_divisor(term := tidy(longer.term, expanded)):
            cancelled = replace(line, term=term)
            lines[number] = _summand_by_summand(cancelled, lambda x: factored(x.term))
    return lines


def _put_in(line: Line, definitions: dict[Variable, list[Line]]) -> Line:
    usable = {x: definitions[x] for x in line.term.variables if x in definitions}
    is_truncated = any(each.is_per_loss for each in (line.variable, *line.term.variables))
    if not usable or (is_truncated and any(map(has_divisor, (x.term for (x,) in usable.values())))):
        return line
    return _summand_by_summand(line, lambda each: written_out(each, usable).term)


def _summand_by_summand(line: Line, change: Callable[[Line], Term]) -> Line:
    """Apply `change` to each group of summands that apply at the same steps, as its own line."""
    groups: dict[Steps, list[Term]] = defaultdict(list)
    for steps, term in by_steps(line):
        groups[steps].append(term)
    terms = []
    for steps, group in groups.items():
        term = change(Line(line.variable, steps, add(*group)))
        during = [During(steps)] if steps != line.steps else []
        terms += [multiply(*during, each) for each in summands(term)]
    return replace(line, term=add(*terms))
