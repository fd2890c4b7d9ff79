"""Lines in an order in which they can be worked out, gathered into loops over t."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from ..terms.algebra import factors_of, product, summands
from ..terms.indices import TIME
from ..terms.terms import During, Line, Term, Unwritable

Lags = set[int | None]  # how many steps ahead one line reads another; None if that varies


@dataclass
class Section:
    """Lines in a loop over t. `direction` is 1 to count up, −1 to count down, 0 for no loop."""

    direction: int
    lines: list[Line]
    is_recurrent: bool = False

    @property
    def steps(self) -> list[int]:
        """The loop's steps, in the order in which it takes them."""
        return sorted({t for line in self.lines for t in line.steps}, reverse=self.direction < 0)


def by_steps(line: Line) -> list[tuple[tuple[int, ...], Term]]:
    """A line's summands without their `During` factors, each with the steps at which it counts."""
    found = []
    for summand in summands(line.term):
        coefficient, factors = factors_of(summand)
        during = next((each for each in factors if isinstance(each, During)), None)
        rest = product(coefficient, factors | {during: 0}) if during else summand
        found.append((during.steps if during else line.steps, rest))
    return found


def scheduled(lines: list[Line], direction: int) -> list[Section]:
    """Gather lines into sections, keeping their order and this direction wherever possible."""
    needs = _needs(lines)
    reach = {line: _reached(line, needs) for line in lines}
    # A line that is in no loop and depends on none, such as an initial state, goes first.
    is_ready = {line: all(len(x.steps) == 1 for x in (line, *reach[line])) for line in lines}
    sections: list[Section] = []
    done: set[Line] = set()
    for line in _needs_first(sorted(lines, key=lambda x: not is_ready[x]), needs, reach):
        if line in done:
            continue
        # Lines that depend on each other are a recurrence, and must share one loop.
        if cycle := [each for each in lines if each in reach[line] and line in reach[each]]:
            section = _loop(cycle, needs)
        else:
            section = Section(direction if len(line.steps) > 1 else 0, [line])
        done.update(section.lines)
        if sections and _can_join(sections[-1], section, needs):
            sections[-1].lines += section.lines
            sections[-1].is_recurrent |= section.is_recurrent
        else:
            sections.append(section)
    return sections


def _needs(lines: list[Line]) -> dict[Line, dict[Line, Lags]]:
    """For each line, the lines that it reads, each with the lags at which it reads them."""
    by_variable, needs = defaultdict(list), {line: dict[Line, Lags]() for line in lines}
    for line in lines:
        by_variable[line.variable].append(line)
    for line in lines:
        for steps, term in by_steps(line):
            for symbol in term.symbols():
                read = {step for t in steps for step in symbol.steps_at(t)}
                lag = symbol.step.start if symbol.step.strides == ((TIME, 1),) else None
                for other in by_variable[symbol.variable]:
                    if not read.isdisjoint(other.steps):
                        needs[line].setdefault(other, set()).add(lag)
    return needs


def _reached(line: Line, needs: dict[Line, dict[Line, Lags]]) -> set[Line]:
    found = set(needs[line])
    for each in (pending := list(found)):
        pending += needs[each].keys() - found
        found.update(needs[each])
    return found


def _needs_first(
    lines: list[Line], needs: dict[Line, dict[Line, Lags]], reach: dict[Line, set[Line]]
) -> list[Line]:
    """Put each line after all that it depends on, except those that also depend on it."""
    order: dict[Line, None] = {}
    for line in lines:
        before = [each for each in lines if each in reach[line] and each not in order]
        order |= dict.fromkeys(
            sorted([*before, line], key=lambda x: len(reach[x] | {x})) if before else [line]
        )
    return list(order)


def _loop(cycle: list[Line], needs: dict[Line, dict[Line, Lags]]) -> Section:
    """Make a loop of lines that depend on each other, ordered so that a step can be computed."""
    lags = {lag for line in cycle for other in cycle for lag in needs[line].get(other, ())}
    directions = {None if lag is None else -lag // abs(lag) for lag in lags - {0}}
    if len(directions) != 1 or None in directions:
        raise Unwritable("its steps read each other in no fixed pattern, as a growing memory does")
    order: dict[Line, None] = {}
    while waiting := [line for line in cycle if line not in order]:
        ready = (x for x in waiting if not any(0 in needs[x].get(y, ()) for y in waiting))
        if not (line := next(ready, None)):
            raise Unwritable("its steps do their work in different orders")
        order[line] = None
    return Section(directions.pop() or 0, list(order), is_recurrent=True)


def _can_join(last: Section, section: Section, needs: dict[Line, dict[Line, Lags]]) -> bool:
    """Whether a section can run in the previous loop, without reading a step yet to come."""
    if last.direction != section.direction:
        return False
    own = (needs[line].get(other, ()) for line in section.lines for other in last.lines)
    lags = {lag for each in own for lag in each}
    is_known = all(lag is not None and lag * last.direction <= 0 for lag in lags)
    return not last.direction or is_known
