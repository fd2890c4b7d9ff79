"""The scenes of the steps, folded and ops views: each box in turn, forward and then backward."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import numpy as np

from ...autograd.core import Node
from ...runs.elements import is_move, underlying
from ...runs.loops import Loop
from ...runs.recording import norm
from ..equations import notation
from ..equations.derivation import Derivation, Line
from ..equations.step import Step, Unwritable, step_of_loop
from .captions import Captions
from .cells import Cell
from .circuit import Circuit
from .diagram import Value
from .labels import Label, Markup, amount, symbol, text
from .operations import Operations
from .outline import Outline, Slot
from .parts import Part
from .shares import HEADING, AnyBox, Shares, shares_in, shares_of
from .story import Scene, Share


def outline_scenes(
    captions: Captions, names: dict[Slot, list[str]], table: dict[tuple[Markup, int], str]
) -> list[Scene]:
    """`names` has each box's nodes in the DOT, and `table` those of the weights' shares."""
    outline, recording = captions.outline, captions.recording
    recording.focus_on(recording.order)
    named, derived = cache(Loop.named), cache(lambda loop: _derived(step_of_loop(loop)))
    forward, backward = {}, {}
    for box in _in_order(outline):
        labels, cell = captions.labels(box), box.row.cell
        title = ", ".join(label.title for label in labels)
        if box.is_gap and box.moments and labels[0].kind == "gap":
            first, last = (outline.columns[box.column][end][1] for end in (0, -1))
            like = [captions.labels(x)[0].title for x in box.row.slots.values() if not x.is_gap]
            what = text(cell.loop.name) if cell else "".join(like[:1]).partition("<SUB>")[0]
            title = f"{what}, steps {first} to {last}".removeprefix(", ")
        forward[box], backward[box] = _pair(title, names[box], labels)
        if cell and not box.is_start:
            forward[box].equations, backward[box].equations = _equations_of(derived(cell.loop))
        if cell and len(box.steps) == 1 and not outline.is_folded:
            (step,) = box.steps
            gates = {name: x[step] for name, x in named(cell.loop).items() if step in x}
            gates = {name: x for name, x in gates.items() if x in outline.stages.in_cell}
            forward[box].numbers[:0] = [
                (symbol(n, step), amount(x.value)) for n, x in gates.items() if n not in cell.gates
            ]
            for name, node in _with_arguments(derived(cell.loop), cell, step, gates).items():
                if recording.shows_gradient(node) and name not in dict(backward[box].numbers):
                    backward[box].numbers.append((name, amount(recording.gradient(node))))
    if not recording.has_gradients:
        return list(forward.values())
    for weight, by_box in (shares := shares_in(outline, captions.symbols)).items():
        for box in by_box:
            backward[box].boxes += filter(
                None, [table.get((weight, x)) for x in (box.column, HEADING)]
            )
    return [*forward.values(), *_backward(backward, shares)]


def operation_scenes(operations: Operations, labels: dict[Value, Label]) -> list[Scene]:
    recording, ids = operations.recording, operations.ids
    boxes = _sources_first(operations.in_order(), list(operations.edges))
    boxes = [box for box in boxes if labels[box].kind != "weight"]
    forward, backward = {}, {}
    for box in boxes:
        used = [ids[a] for a, b in operations.edges if b == box and labels[a].kind == "weight"]
        forward[box], backward[box] = _pair(labels[box].title, [ids[box], *used], [labels[box]])
    if not recording.has_gradients:
        return list(forward.values())
    weights = {leaf: [leaf] for leaf in operations.leaves if leaf.requires_grad}
    for node in operations.nodes:
        if is_move(node) and node.inputs[0] in weights and len(node.inputs) == 1:
            weights[node] = weights[node.inputs[0]]
    shares = shares_of(recording, weights, operations.leaves, operations.parts)
    return [*forward.values(), *_backward(backward, shares)]


def circuit_scenes(circuits: list[tuple[Step, Circuit]], names: dict[Part, str]) -> list[Scene]:
    """One scene for each line of the equations. There are no numbers."""
    passes: tuple[list[Scene], list[Scene]] = [], []
    for step, circuit in circuits:
        forward, full = Derivation(step, backward=False).forward, _derived(step)
        unseen = [line for line in full.forward if line.symbol not in dict(forward)]
        for is_backward, lines in [(False, forward), (True, full.through_time())]:
            for line in lines:
                own = line.symbol.detail
                letters = [own[:2], (own.tag, "")]  # δa_f belongs to f
                boxes = [
                    names[x]
                    for x in circuit.parts
                    if x.kind != "before" and circuit.symbols[x].detail[:2] in letters
                ]
                title = notation.Label().write(line.symbol)
                used = {each.detail[:2] for each in (line.symbol, *line.term.symbols())}
                needed = [x for x in unseen if is_backward and x.symbol.detail[:2] in used]
                passes[is_backward].append(
                    Scene(title, boxes, is_backward, _markup([line, *needed]))
                )
    return passes[0] + passes[1]


def _pair(title: Markup, boxes: list[str], labels: Sequence[Label]) -> tuple[Scene, Scene]:
    """A box's scenes, forward and backward."""
    forward, backward = Scene(title, boxes), Scene(title, list(boxes), is_backward=True)
    for label in labels:
        name = label.title.partition(" = ")[0] if len(label.title) < 60 else "it"
        forward.equations += [each for each in label.details if not each[:1].isdigit()]
        if label.value is not None:
            forward.numbers.append((name, amount(label.value)))
        if label.gradient:
            backward.numbers += [(f"δ{name}, {where}", amount(part)) for where, part in label.parts]
            backward.numbers.append((f"δ{name}", amount(label.gradient())))
    return forward, backward


def _backward(scenes: dict[AnyBox, Scene], shares: Shares[AnyBox]) -> list[Scene]:
    """The scenes in reverse, with the weights' gradients growing. Mere inputs have none."""
    for weight, by_box in shares.items():
        boxes = [box for box in reversed(scenes) if box in by_box]
        totals = np.cumsum([by_box[box] for box in boxes], 0)
        largest = max(map(norm, totals), default=0)
        for box, total in zip(boxes, totals):
            fraction = norm(total) / largest if 0 < largest < np.inf else float(largest != 0)
            scenes[box].shares[weight] = Share(amount(by_box[box]), amount(total), fraction)
    *others, last = scenes.values()
    return [last, *(x for x in reversed(others) if x.numbers or x.shares or x.equations)]


def _in_order(outline: Outline) -> list[Slot]:
    """Step by step, where the arrows allow it."""
    boxes = sorted(outline.slots, key=lambda box: (box.column, box.row.level))
    root = outline.slots_of.get(outline.timeline.recording.root, [])
    boxes.sort(key=root.__contains__)
    arrows = [
        (source.slot, target.slot)
        for (source, target), link in outline.links.items()
        if source.slot.column != target.slot.column or source.slot.row.level < target.slot.row.level
    ]
    return _sources_first(boxes, arrows)


def _sources_first(boxes: list[AnyBox], arrows: list[tuple[AnyBox, AnyBox]]) -> list[AnyBox]:
    needs: dict[AnyBox, set[AnyBox]] = {box: set() for box in boxes}
    for source, target in arrows:
        needs[target].add(source)
    order = []
    while needs:  # gaps may feed each other, and then the first goes first
        order.append(
            next((x for x in needs if needs.keys().isdisjoint(needs[x])), next(iter(needs)))
        )
        del needs[order[-1]]
    return order


def _derived(step: Step) -> Derivation:
    """It has backward lines only if they can be written."""
    try:
        return Derivation(step)
    except Unwritable:
        return Derivation(step, backward=False)


def _with_arguments(
    derivation: Derivation, cell: Cell, step: int, gates: dict[str, Node]
) -> dict[Markup, Node]:
    """A step's gates and the arguments of its activations, in the order of their gradients."""
    states = {name: cell.loop.states[name].get(step) for name in cell.states}
    found, written = {}, notation.AtStep(cell.loop.steps, step).write
    for line in derivation.backward:
        own = line.symbol.detail._replace(time=None, is_gradient=False)
        name = "_".join(filter(None, derivation.arguments.get(own, own)[:2]))
        node = gates.get(name) or states.get(name)
        if own in derivation.arguments and node:
            result = underlying(node)
            if len(result.inputs) == 1 and not result.scope.function:
                found[written(line.symbol)] = result.inputs[0]
        elif name in gates:
            found[written(line.symbol)] = gates[name]
    rest = (name for name, node in reversed(gates.items()) if node not in found.values())
    return found | {f"δ{symbol(name, step)}": gates[name] for name in rest}


def _markup(lines: list[Line]) -> list[Markup]:
    return [" = ".join(map(notation.Label().write, line)) for line in lines]


def _equations_of(derivation: Derivation) -> tuple[list[Markup], list[Markup]]:
    backward = _markup(derivation.through_time())
    if backward:
        outside = notation.Label().write(derivation.symbols[derivation.from_outside])
        backward.append(f"{outside} is what comes from outside the cell at this step")
    return _markup(derivation.forward), backward
