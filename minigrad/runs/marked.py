"""Finding the states and inputs of a hand-written loop, in which only the steps are marked.

A state is a tensor that a later step reads. Its initial value is whatever the first steps read in
its place. An input is what each step has to itself, and computes the states from. NumPy makes this
harder: an array becomes a new node at each use, and NumPy's own work is not in the graph at all.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..autograd import ops
from ..autograd.core import Node
from ..autograd.provenance import Run
from ..recurrence.masks import Mask
from .elements import is_move, is_number, is_plain, operands, operation, underlying
from .loops import INITIAL, Loop, Reading, UniqueNames, Use, modules_of
from .twins import Role, Twins, Uses, nodes_of, roles


@dataclass
class Beginning:
    """What the first steps read in place of the states of earlier steps."""

    uses: dict[str, list[Use]]  # by state
    lacking: set[str]  # the states that later steps use in a way that some early step does not
    # Maps each step in which NumPy may have done part of the work to a later, complete step.
    unlike: dict[int, int]

    @cached_property
    def taken(self) -> set[Use]:
        """All the uses that are known to read an initial state."""
        return {*itertools.chain(*self.uses.values())}


def marked_loop(blocks: list[Run], steps: dict[int, list[Node]], cells: list[Loop]) -> list[Loop]:
    """A list with the run that these blocks make.

    The list is empty if the loop passes on only the states of `cells`, which are runs already.
    """
    in_cells = {node for cell in cells for node in (*cell.step_of, *cell.initial.values())}
    for node in itertools.chain(*steps.values()) if cells else ():
        if not node.name and is_move(node) and in_cells.issuperset(operands(node)):
            in_cells.add(node)  # A layer stacks its final state, and that is still the cell's work.
    own = {step: [x for x in nodes if x not in in_cells] for step, nodes in steps.items()}
    own = {step: nodes for step, nodes in own.items() if nodes}
    loop = Loop("loop", blocks, own, next(iter(steps)) > next(reversed(steps)), marks=blocks[0])
    loop.is_nested = blocks[0].outer.run is not None

    uses: Uses = defaultdict(list)
    for node in loop.step_of:
        for position, operand in enumerate(node.inputs):
            uses[operand].append(Use(node, position))
    passed_on = _passed_on(loop, uses)
    if cells and not _remembers(loop, passed_on):
        for cell in cells:
            cell.beside = own
        return []
    steps_reading = {x: {loop.step_of[use.reader] for use in each} for x, each in uses.items()}
    shared = {x for x in uses if x not in loop.step_of and len(steps_reading[x]) > 1}

    # Until the initial states are known, a shared tensor of a state's shape may be one of them.
    shapes = {state.value.shape for state in passed_on}
    twins = Twins(loop, uses, weights={x for x in shared if x.value.shape not in shapes})
    _name_states(loop, passed_on, twins.role_of)
    _note_readings(loop, uses)
    early = _find_beginning(loop, twins)
    role_of = roles(loop, weights=shared - {use.operand for use in early.taken})

    # The states that this adds may be read too, and at other lags, so look for readings again.
    _complete_states(loop, role_of)
    _note_readings(loop, uses)
    early = _find_beginning(loop, twins)
    _find_initial(loop, uses, early, _steady_arrays(uses, role_of, shared, early))
    _find_inputs(loop, _series_read(loop, twins, role_of, shared, early), early)
    return [loop]


def _passed_on(loop: Loop, uses: Uses) -> list[Node]:
    """The float tensors that a later step reads, without the running totals, such as a loss."""
    readers = {node: [use.reader for use in uses[node]] for node in loop.step_of}
    totals: set[Node] = set()  # what the loop only ever adds to, or scales by a number
    plain_sums: set[Node] = set()  # the scalars that it only ever adds to
    for node in reversed(loop.step_of):
        is_sum = operation(node) in (ops.add, ops.subtract)
        is_product = operation(node) in (ops.multiply, ops.divide)
        is_scaled = is_product and any(map(is_number, node.inputs))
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

    # `h = h / 2 + x` looks like a running total, but it is the state if there is no other.
    return crossing(totals) or crossing(plain_sums)


def _remembers(loop: Loop, passed_on: list[Node]) -> bool:
    """Whether one of these tensors comes from an earlier one by the loop's own operations."""
    remembering: set[Node] = set()
    for node, step in loop.step_of.items():
        if any(x in remembering or loop.step_of.get(x, step) != step for x in node.inputs):
            remembering.add(node)
    return not remembering.isdisjoint(passed_on)


def _name_states(loop: Loop, passed_on: list[Node], role_of: dict[Node, Role]) -> None:
    """Fill in `loop.states`. A nameless state is called "h", or else "state0" and so on."""
    names = UniqueNames(taken=())
    by_role: dict[Role, str] = {}  # the last steps may hand on only some of the states
    for step, group in itertools.groupby(passed_on, loop.step_of.__getitem__):
        states = list(group)
        nameless = [state for state in states if not state.name]
        is_free = len(nameless) == 1 and all(state.name != "h" for state in states)
        for state in states:
            usual = "h" if is_free else f"state{states.index(state)}"
            name = state.name or by_role.setdefault(role_of[state], usual)
            loop.states.setdefault(names.of(state, name, step), {})[step] = state
    # The state that is computed last is usually the output. Put it first, as a scan has it.
    order = {node: position for position, node in enumerate(loop.step_of)}
    ranked = sorted(loop.states.items(), key=lambda item: -order[next(iter(item[1].values()))])
    loop.states = dict(ranked)


def _note_readings(loop: Loop, uses: Uses) -> None:
    """Note the uses that later steps make of each state, in the order of the steps."""
    loop.readings = {}
    for name, series in loop.states.items():
        for step in filter(series.__contains__, loop.steps):
            if later := [x for x in uses.get(series[step], ()) if loop.step_of[x.reader] != step]:
                loop.readings[name, step] = Reading(series[step], tuple(later))


def _complete_states(loop: Loop, role_of: dict[Node, Role]) -> None:
    """Add the states of the last steps, which no later step reads, by their role or their name."""

    def made_from(node: Node) -> set[object]:
        step = loop.step_of[node]
        own = [(i, x) for i, x in enumerate(node.inputs) if loop.step_of.get(x) == step]
        return {(node.primitive, position, role_of[x]) for position, x in own}

    for series in loop.states.values():
        latest = next(reversed(series.values()))
        for step in [step for step in loop.steps if step not in series]:
            found = [node for node in loop.steps[step] if role_of[node] == role_of[latest]]
            named = [x for x in loop.steps[step] if latest.name and x.name == latest.name]
            found = found or [x for x in named if modules_of(x) == modules_of(latest)]
            if not found and any(map(is_plain, latest.inputs)):  # NumPy may have done a part
                found = [x for x in loop.steps[step] if made_from(x) & made_from(latest)]
            if found:
                series[step] = found[-1]


def _find_beginning(loop: Loop, twins: Twins) -> Beginning:
    """Find the uses of the initial states.

    An early step reads an initial state wherever a later step reads an earlier step's result.
    """
    firsts: dict[tuple[str, int], list[Use]] = {}  # at the first step that has each lag
    for (name, made), reading in loop.readings.items():
        for step, group in itertools.groupby(reading.uses, lambda use: loop.step_of[use.reader]):
            firsts.setdefault((name, step - made), list(group))

    early = Beginning({name: [] for name in loop.states}, set(), {})
    steps = list(loop.steps)
    for (name, _), uses in firsts.items():
        for use in uses:
            later = loop.step_of[use.reader]
            for step in reversed(steps[: steps.index(later)]):
                found = twins.of_use(use, step)
                if any(x.operand in loop.step_of and not x.part for x in found):
                    break  # this use has read the loop's own states before, at another lag
                early.uses[name] += found
                if not found:
                    early.lacking.add(name)
                if not found or found[0].part:
                    early.unlike[step] = max(later, early.unlike.get(step, later), key=steps.index)
    return early


def _steady_arrays(
    uses: Uses, role_of: dict[Node, Role], shared: set[Node], early: Beginning
) -> list[Node]:
    """The constants other than initial states of which every step reads an equal copy."""
    by_place: dict[tuple[Role, int], list[Node]] = defaultdict(list)
    for x in uses.keys() - shared:
        for use in uses[x]:
            if is_plain(x) and use not in early.taken:
                by_place[role_of[use.reader], use.position].append(x)
    return [
        x
        for x, *others in by_place.values()
        if all(_is_same_array(x, other) for other in others)
        if others or not is_number(x)  # not the 0 that a total starts from
    ]


def _find_initial(loop: Loop, uses: Uses, early: Beginning, steady: list[Node]) -> None:
    """Give each state the one tensor that it starts from, or the reason why there is none."""
    for name, own in early.uses.items():
        nodes = nodes_of(own)
        every = [use for node in nodes for use in uses.get(node, ())]
        further = [use for use in every if use not in early.taken]
        # The graph has every use of a tensor that requires a gradient, even by NumPy's functions.
        if not nodes or (name in early.lacking and not nodes[0].requires_grad):
            loop.unknown_initial[name] = (
                f"The graph does not show the initial {name!r}: the first steps are unlike the "
                "later ones, as when NumPy does part of their work. Start from a tensor with "
                "requires_grad=True; if the steps still differ, use mg.grad for its gradient."
            )
        elif not all(_is_same_array(nodes[0], node) for node in nodes[1:]):
            loop.unknown_initial[name] = (
                f"{name!r} starts from several tensors, so it has no one initial state. Use "
                "mg.grad for the derivative by each, or start every lag from the same tensor."
            )
        elif further and not {*own, *further}.issuperset(every):
            loop.unknown_initial[name] = (
                f"{name!r} starts from the same tensor as another state, and the graph does not "
                "say for which of them each step reads it. Give each state a tensor of its own."
            )
        elif not further and any(_may_be_copies(nodes[0], each) for each in steady):
            loop.unknown_initial[name] = (
                f"The steps also read a constant that equals the initial {name!r}, and the graph "
                "does not show whether the two are one NumPy array. Start from a tensor with "
                "requires_grad=True."
            )
        else:
            loop.readings[name, INITIAL] = Reading(nodes[0], tuple(dict.fromkeys(own + further)))


def _is_same_array(a: Node, b: Node) -> bool:
    are_plain = is_plain(a) and is_plain(b)
    return are_plain and np.array_equal(a.value, b.value, equal_nan=a.value.dtype.kind == "f")


@np.errstate(over="ignore")
def _may_be_copies(a: Node, b: Node) -> bool:
    """Whether two nodes may be one NumPy array. Each use casts it, so compare them as float32."""
    rounded = (Node(x.value.astype(np.float32)) for x in (a, b))
    return is_plain(a) and _is_same_array(*rounded)


def _series_read(
    loop: Loop, twins: Twins, role_of: dict[Node, Role], shared: set[Node], early: Beginning
) -> list[dict[int, Reading]]:
    """The candidates for inputs: what each step has to itself, or slices from a shared tensor."""
    series: dict[object, dict[int, Reading]] = defaultdict(dict)
    by_role: dict[object, object] = {}  # the last steps may need only some of the inputs
    for step in [step for step in loop.steps if step not in early.unlike]:
        found: dict[Node, None] = {}
        for node in loop.cell(step) if loop.states else loop.steps[step]:
            if _outer_slice(node, loop) and Use(node, 0) not in early.taken:
                found[node] = None
                continue
            for x in operands(node) if node.inputs else ():
                is_own = x not in loop.step_of and x not in shared
                if is_own and not isinstance(x, Mask) and not _is_constant(x, node):
                    found[x] = None
        seen: Counter[object] = Counter()
        for x in found:
            if own := [use for use in twins.uses[x] if use not in early.taken]:
                kind = x.value.shape, x.value.dtype.kind
                seen[kind] += 1
                role = kind, role_of.get(x), role_of[own[0].reader], own[0].position
                series[by_role.setdefault(role, (kind, seen[kind]))][step] = Reading(x, tuple(own))

    # In a step that is unlike the later ones, an array may be NumPy's work on a state. It counts as
    # an input only if it is used where a later step uses its input.
    for step in [step for step in reversed(loop.steps) if step in early.unlike]:
        for readings in series.values():
            later = readings.get(early.unlike[step])
            if later and (reading := twins.of_input(later, step)):
                readings[step] = reading
    return list(series.values())


def _find_inputs(loop: Loop, series: list[dict[int, Reading]], early: Beginning) -> None:
    """Choose the inputs: the series that vary with time, or if none does, the constant arrays.

    Series that are equal at every step count as one input.
    """
    inputs: list[dict[int, Reading]] = []
    for readings in series:
        if same := next((each for each in inputs if _are_alike(each, readings, loop)), None):
            for step, reading in readings.items():
                same[step] = Reading(same[step].node, same[step].uses + reading.uses)
        elif len(readings) > 1 or len(loop.steps) - len(early.unlike) == 1:
            inputs.append(readings)
    steady = [each for each in inputs if not _varies(each, loop)]
    arrays = [x for x in steady if all(_is_data(reading.node) for reading in x.values())]
    loop.inputs = dict(enumerate([each for each in inputs if each not in steady] or arrays))
    loop.input_layout = 0 if len(loop.inputs) == 1 else tuple(loop.inputs)
    for step, later in early.unlike.items():
        if any(later in each and step not in each for each in loop.inputs.values()):
            loop.unknown_inputs = (
                f"The graph does not show the input of step {step}, which is unlike step {later}, "
                "as when NumPy does part of its work. Make the inputs one tensor with "
                "requires_grad=True, and take x[t] inside each step."
            )


def _are_alike(first: dict[int, Reading], second: dict[int, Reading], loop: Loop) -> bool:
    """Whether two series are at every step the same slice, or the same NumPy array."""
    pairs = ((first[step].node, second[step].node) for step in first)
    return first.keys() == second.keys() and all(
        _outer_slice(a, loop) == _outer_slice(b, loop)
        if _outer_slice(a, loop)
        else _is_same_array(a, b)
        for a, b in pairs
    )


def _varies(readings: dict[int, Reading], loop: Loop) -> bool:
    first, *others = (reading.node for reading in readings.values())
    if _outer_slice(first, loop):
        return any(_outer_slice(each, loop) != _outer_slice(first, loop) for each in others)
    return not all(_is_same_array(first, each) for each in others)


def _is_data(node: Node) -> bool:
    """Whether something that is the same at every step may be an input all the same."""
    return bool(node.value.ndim) and not underlying(node).requires_grad


def _outer_slice(node: Node, loop: Loop) -> tuple[Node, str] | None:
    """For a slice of a tensor from outside the loop, that tensor and the slice."""
    if operation(node) is not ops.INDEX or len(node.inputs) > 1:
        return None
    is_outside = node.inputs[0] not in loop.step_of and node.inputs[0] not in loop.initial.values()
    return (node.inputs[0], repr(node.params["key"])) if is_outside else None


def _is_constant(leaf: Node, reader: Node) -> bool:
    """Whether a leaf is a number that a function such as `softmax` made for its own use."""
    return bool(reader.scope.function) and is_number(leaf)
