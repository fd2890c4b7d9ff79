"""The states and inputs of a loop that is written by hand, where only the steps are marked."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict

import numpy as np

from ..autograd import ops
from ..autograd.core import Node
from ..autograd.provenance import Run
from ..autograd.versions import Version
from ..recurrence.masks import Mask
from .elements import is_move, is_number, operands, operation, underlying
from .loops import INITIAL, Loop, Reading, UniqueNames, modules_of

Readers = dict[Node, list[Node]]


def marked_loop(blocks: list[Run], steps: dict[int, list[Node]], cells: list[Loop]) -> list[Loop]:
    """The run of these blocks; or none, if all its memory is in cells that are runs themselves."""
    theirs = {node for cell in cells for node in (*cell.step_of, *cell.initial.values())}
    for node in itertools.chain(*steps.values()) if cells else ():
        if not node.name and is_move(node) and theirs.issuperset(operands(node)):
            theirs.add(node)  # a layer packs its state
    own = {step: [x for x in nodes if x not in theirs] for step, nodes in steps.items()}
    own = {step: nodes for step, nodes in own.items() if nodes}
    loop = Loop("loop", blocks, own, next(iter(steps)) > next(reversed(steps)), marks=blocks[0])
    loop.is_nested = blocks[0].outer.run is not None

    readers: Readers = defaultdict(list)
    for node in loop.step_of:
        for operand in dict.fromkeys(node.inputs):
            readers[operand].append(node)
    passed_on = _passed_on(loop, readers)
    if cells and not _remembers(loop, passed_on):
        for cell in cells:
            cell.beside = own
        return []
    _name_states(loop, passed_on)
    weights = (node for node in readers if isinstance(node, Version))
    shared: set[Node] = {
        x for x in weights if len({loop.step_of[reader] for reader in readers[x]}) > 1
    }
    _complete_states(loop, shared)
    for step, later in itertools.pairwise(loop.steps):
        for name, series in loop.states.items():
            if (
                found := [x for x in readers[series[step]] if loop.step_of[x] == later]
                if step in series
                else []
            ):
                loop.readings[name, step] = Reading(series[step], tuple(found))
    _find_initial(loop, shared)
    _find_inputs(loop, readers)
    return [loop]


def _passed_on(loop: Loop, readers: Readers) -> list[Node]:
    """The float tensors that a later step reads, without the running totals, such as a loss."""
    totals: set[Node] = set()  # what the loop only ever adds to, or scales by a number
    plain_sums: set[Node] = set()
    for node in reversed(loop.step_of):
        is_sum = operation(node) in (ops.add, ops.subtract)
        is_scaled = operation(node) in (ops.multiply, ops.divide) and any(
            map(is_number, node.inputs)
        )
        if (is_sum or is_scaled) and totals.issuperset(readers[node]):
            totals.add(node)
        if is_sum and node.value.size == 1 and plain_sums.issuperset(readers[node]):
            plain_sums.add(node)

    def crossing(ignored: set[Node]) -> list[Node]:
        return [
            node
            for node, step in loop.step_of.items()
            if node.value.dtype.kind == "f" and not ignored.issuperset(readers[node])
            if any(loop.step_of[reader] != step for reader in readers[node])
        ]

    return crossing(totals) or crossing(plain_sums)  # `h = h / 2 + x` alone is a state


def _remembers(loop: Loop, passed_on: list[Node]) -> bool:
    """Whether one of these tensors comes from an earlier one by the loop's own operations."""
    remembering: set[Node] = set()
    for node, step in loop.step_of.items():
        if any(x in remembering or loop.step_of.get(x, step) != step for x in node.inputs):
            remembering.add(node)
    return not remembering.isdisjoint(passed_on)


def _name_states(loop: Loop, passed_on: list[Node]) -> None:
    names = UniqueNames(taken=())
    for step, group in itertools.groupby(passed_on, loop.step_of.__getitem__):
        states = list(group)
        nameless = [state for state in states if not state.name]
        is_free = len(nameless) == 1 and all(state.name != "h" for state in states)
        for state in states:
            name = state.name or ("h" if is_free else f"state{states.index(state)}")
            loop.states.setdefault(names.of(state, name, step), {})[step] = state
    # The last to be computed is usually the output, which a scan's states begin with.
    order = {node: position for position, node in enumerate(loop.step_of)}
    ranked = sorted(loop.states.items(), key=lambda item: -order[next(iter(item[1].values()))])
    loop.states = dict(ranked)


def _complete_states(loop: Loop, shared: set[Node]) -> None:
    """Find the states that nothing reads as states, such as those of the last step."""
    for series in loop.states.values():
        step, latest = next(reversed(series.items()))
        role = _roles(loop, step, shared)[latest]
        for step in [step for step in loop.steps if step not in series]:
            alike = [node for node, its in _roles(loop, step, shared).items() if its == role]
            named = [x for x in loop.steps[step] if latest.name and x.name == latest.name]
            if found := alike or [x for x in named if modules_of(x) == modules_of(latest)]:
                series[step] = found[-1]


def _find_initial(loop: Loop, shared: set[Node]) -> None:
    """The first step reads the initial state wherever the second reads the first's result.

    If it does not, as when NumPy has done part of its work, the initial state stays unknown.
    """
    if len(loop.steps) < 2:
        return
    first, second, *_ = loop.steps
    earlier, roles = _roles(loop, first, shared), _roles(loop, second, shared)
    twins = {role: node for node, role in earlier.items()}
    for name in loop.states:
        state, readers, _ = loop.readings.get((name, first), (None, (), ()))
        if state and all(roles[reader] in twins for reader in readers):
            own = tuple(twins[roles[reader]] for reader in readers)
            pairs = (zip(twin.inputs, reader.inputs) for twin, reader in zip(own, readers))
            node, *copies = dict.fromkeys(a for each in pairs for a, b in each if b is state)
            fits = node not in loop.step_of and node.value.shape in (state.value.shape, ())
            if fits and all(_is_same_array(node, each) for each in copies):
                loop.readings[name, INITIAL] = Reading(node, own, tuple(copies))


def _is_same_array(a: Node, b: Node) -> bool:
    are_plain = not any(x.inputs or x.name or x.requires_grad for x in (a, b))
    return are_plain and np.array_equal(a.value, b.value, equal_nan=a.value.dtype.kind == "f")


def _roles(loop: Loop, step: int, shared: set[Node]) -> dict[Node, tuple[int, int]]:
    """A key for each node of a step, equal for the nodes that do the same in other steps."""
    formulas: dict[Node, object] = {weight: weight for weight in shared}
    seen: Counter[int] = Counter()
    roles = {}
    for node in loop.steps[step]:
        inputs = tuple(formulas.get(operand) for operand in node.inputs)
        is_own = any(isinstance(each, int) for each in inputs)
        params = repr(node.params) if is_own else ""  # x[t] differs at every step
        formula = formulas[node] = hash((node.primitive, inputs, params, modules_of(node)))
        seen[formula] += 1
        roles[node] = formula, seen[formula]
    return roles


def _find_inputs(loop: Loop, readers: Readers) -> None:
    """An input is what one step has to itself, or its own slice of what the steps share."""
    sharing = {x: len({loop.step_of[reader] for reader in each}) for x, each in readers.items()}
    first = [reading for (_, step), reading in loop.readings.items() if step == INITIAL]
    starts = {node for reading in first for node in (reading.node, *reading.copies)}
    series: dict[object, dict[int, Reading]] = defaultdict(dict)
    for step in loop.steps:
        found: dict[Node, Reading] = {}
        for node in loop.cell(step) if loop.states else loop.steps[step]:
            if _slice(node, loop):
                found[node] = Reading(node, tuple(readers[node]))
                continue
            for x in operands(node) if node.inputs else ():
                is_own = x not in loop.step_of and sharing[x] == 1 and x not in starts
                if is_own and not isinstance(x, Mask) and not _is_constant(x, node):
                    found[x] = Reading(x, tuple(readers[x]))
        seen: Counter[object] = Counter()
        for x, reading in found.items():
            kind = x.value.shape, x.value.dtype.kind
            seen[kind] += 1
            series[kind, seen[kind]][step] = reading

    inputs: list[dict[int, Reading]] = []
    for readings in series.values():
        if twin := next((each for each in inputs if _are_alike(each, readings, loop)), None):
            for step, (node, its_readers, _) in readings.items():
                own, earlier, copies = twin[step]
                twin[step] = Reading(own, (*dict.fromkeys(earlier + its_readers),), (*copies, node))
        elif len(readings) > 1 or len(loop.steps) == 1:
            inputs.append(readings)
    steady = [each for each in inputs if not _varies(each, loop)]
    arrays = [x for x in steady if all(_is_data(reading.node) for reading in x.values())]
    loop.inputs = dict(enumerate([each for each in inputs if each not in steady] or arrays))
    loop.input_layout = 0 if len(loop.inputs) == 1 else tuple(loop.inputs)


def _are_alike(first: dict[int, Reading], second: dict[int, Reading], loop: Loop) -> bool:
    """Whether two series are at every step the same slice, or the same NumPy array."""
    pairs = ((first[step].node, second[step].node) for step in first)
    return first.keys() == second.keys() and all(
        _slice(a, loop) == _slice(b, loop) if _slice(a, loop) else _is_same_array(a, b)
        for a, b in pairs
    )


def _varies(readings: dict[int, Reading], loop: Loop) -> bool:
    first, *others = (reading.node for reading in readings.values())
    if _slice(first, loop):
        return any(_slice(each, loop) != _slice(first, loop) for each in others)
    return not all(_is_same_array(first, each) for each in others)


def _is_data(node: Node) -> bool:
    """Whether something that is the same at every step may be an input all the same."""
    return bool(node.value.ndim) and not underlying(node).requires_grad


def _slice(node: Node, loop: Loop) -> tuple[Node, str] | None:
    """For a slice of a tensor from outside the loop, that tensor and the slice."""
    if operation(node) is not ops.INDEX or len(node.inputs) > 1:
        return None
    is_outside = node.inputs[0] not in loop.step_of and node.inputs[0] not in loop.initial.values()
    return (node.inputs[0], repr(node.params["key"])) if is_outside else None


def _is_constant(leaf: Node, reader: Node) -> bool:
    """Whether a function such as `softmax` made it for itself."""
    return bool(reader.scope.function) and is_number(leaf)
