"""Finding the runs in a graph, by joining the pieces that continue each other.

A piece is a scan, one call of a cell, or one block under `timestep`. A chain is a list of pieces
that make one run.
"""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict
from dataclasses import dataclass, field

from ..autograd import ops
from ..autograd.core import Node
from ..autograd.nested import leaves
from ..autograd.provenance import Run, places
from .elements import is_padding, same_elements, underlying
from .loops import INITIAL, Loop, Reading
from .marked import marked_loop


@dataclass(eq=False)
class Piece:
    run: Run
    steps: dict[int, list[Node]] = field(default_factory=dict)
    starts: dict[str, Node] = field(default_factory=dict)  # the states that it was given

    @property
    def mark(self) -> int:
        """For a block under `timestep`, its `t`."""
        return next(iter(self.steps))


Chain = list[Piece]


def find_loops(order: list[Node], by_serial: dict[int, Node]) -> list[Loop]:
    """The runs that have a step among these nodes, in the order in which they began."""
    found: dict[Run, Piece] = {}
    for node in order:
        for run, step in places(node.scope):
            piece = found.get(run) or found.setdefault(run, Piece(run))
            if step is not None:
                piece.steps.setdefault(step, []).append(node)
            elif node.primitive is ops.CARRY:
                piece.starts[node.params["state"]] = node
    pieces = [piece for piece in found.values() if piece.steps]

    marked = _join_marks([piece for piece in pieces if not piece.run.state_names])
    marks = {block.run: chain[0].run for chain in marked for block in chain}
    singles = {piece: _loop_of_piece(piece, by_serial) for piece in pieces if piece.run.state_names}
    loops = []
    for chain in _join_calls(singles, marks):
        if len(chain) > 1 and _has_own_steps(chain):
            loops.append(_joined([singles[piece] for piece in chain], marks))
        else:  # A scan is a run by itself, but a single call of a cell is not.
            loops += [singles[piece] for piece in chain if not piece.run.is_call]
    for chain in marked:
        cells = [loop for loop in loops if loop.marks is chain[0].run]
        steps = {block.mark: block.steps[block.mark] for block in chain}
        loops += marked_loop([block.run for block in chain], steps, cells)

    position = {node: number for number, node in enumerate(order)}
    loops.sort(key=lambda loop: (position[next(iter(loop.step_of))], loop.is_nested))
    _give_letters(loops)
    return loops


def _loop_of_piece(piece: Piece, by_serial: dict[int, Node]) -> Loop:
    """Read one scan or call, which noted its states and inputs while it was recorded."""
    run, count = piece.run, len(piece.run.state_names)
    loop = Loop(run.name, [run], piece.steps, run.reverse, input_layout=run.input_layout)
    loop.is_nested = run.outer.run is not None
    states: dict[str, dict[int, Node]] = {name: {} for name in run.state_names}
    for step, nodes in piece.steps.items():
        for node in nodes:
            if node.primitive is ops.CARRY and node.inputs and node.scope.run is run:
                loop.carries[node.params["state"], step] = node
        noted = [by_serial.get(serial) for serial in run.serials.get(step, ())]
        for name, state in zip(run.state_names, noted):
            if state and loop.step_of.get(state) == step and not is_padding(state):
                states[name][step] = state
            elif (name, step) in loop.carries:  # The step only hands this state on.
                states[name][step] = loop.carries[name, step]
        for number, x in zip(leaves(run.input_layout), noted[count:]):
            if x in loop.step_of:  # An expanded compiled scan also has inputs that nothing reads.
                loop.inputs.setdefault(number, {})[step] = Reading(x)
        if run.mask is not None:
            loop.real[step] = run.mask[step]
        if run.restarts is not None and run.restarts[step].any():
            loop.restarts.append(step)
    last = next(reversed(piece.steps))
    loop.states = {name: series for name, series in states.items() if series}
    loop.readings = {(name, INITIAL): Reading(node) for name, node in piece.starts.items()}
    loop.readings |= {key: Reading(node) for key, node in loop.carries.items() if key[1] != last}
    return loop


def _join_calls(singles: dict[Piece, Loop], marks: dict[Run, Run]) -> list[Chain]:
    """Chain each call to an earlier call of its cell, if it is given just that one's states."""
    chains: list[Chain] = []
    ends: dict[Node, tuple[Chain, Piece, str]] = {}  # the final states of the calls so far
    latest: dict[object, Chain] = {}  # by family

    def family_of(run: Run) -> object:
        """Calls can be chained only if they are of one cell, and in the same marked loop if any."""
        return id(run.cell), run.outer.run and marks[run.outer.run]

    for piece, loop in singles.items():
        run, around = piece.run, piece.run.outer.run
        if not run.cell or (around and (around not in marks or around.outer.run)):
            chains.append([piece])
            continue
        family = family_of(run)
        chain = None
        given = {name: same_elements(node, ends) for name, node in piece.starts.items()}
        if (first := next(iter(given.values()), None)) and first in ends:
            chain, before, _ = ends[first]
            is_whole = all(x and ends[x][1:] == (before, name) for name, x in given.items())
            if not (is_whole and chain[-1] is before and family_of(before.run) == family):
                chain = None
        elif around and family in latest and latest[family][-1].run.outer.run is not around:
            is_afresh = not any(underlying(node).inputs for node in piece.starts.values())
            if is_afresh:  # The state was detached or reset, but the marks show that it is one run.
                chain = latest[family]
        if chain is None:
            chains.append(chain := [])
        chain.append(piece)
        latest[family], last = chain, next(reversed(piece.steps))
        for name in loop.states:
            if state := loop.handed_on(name, last):
                ends[state] = chain, piece, name
    return chains


def _has_own_steps(chain: Chain) -> bool:
    """Whether a chain is a run. It is not if several of its steps are in one marked block."""
    blocks = [piece.run.outer.run for piece in chain for _ in piece.steps]
    return blocks[0] is None or len(set(blocks)) == len(blocks)


def _joined(parts: list[Loop], marks: dict[Run, Run]) -> Loop:
    """Merge the calls into one run. Steps are numbered by their marks, or else consecutively."""
    first = parts[0].pieces[0]
    loop = Loop(first.name, [part.pieces[0] for part in parts], {})
    loop.states = {name: {} for name in first.state_names}
    loop.marks = marks[first.outer.run] if first.outer.run else None
    before = INITIAL
    for part in parts:
        mark = part.pieces[0].outer.step
        shift = (before + 1 if mark is None else mark) - min(part.steps)
        for step, nodes in part.steps.items():
            loop.steps[step + shift] = nodes
        if before != INITIAL:
            loop.steps[min(part.steps) + shift][:0] = part.initial.values()
        for name, series in part.states.items():
            loop.states[name] |= {step + shift: node for step, node in series.items()}
        for number, inputs in part.inputs.items():
            loop.inputs.setdefault(number, {}).update({t + shift: x for t, x in inputs.items()})
        for (name, step), reading in part.readings.items():
            is_afresh = before != INITIAL and not underlying(reading.node).inputs
            if step != INITIAL or not is_afresh:
                loop.readings[name, before if step == INITIAL else step + shift] = reading
        loop.carries |= {(name, step + shift): x for (name, step), x in part.carries.items()}
        loop.real |= {step + shift: rows for step, rows in part.real.items()}
        loop.restarts += [step + shift for step in part.restarts]
        before = max(part.steps) + shift
    loop.states = {name: series for name, series in loop.states.items() if series}
    loop.reverse = before < next(iter(loop.steps))
    return loop


def _join_marks(blocks: list[Piece]) -> list[Chain]:
    """Chain each `timestep` block to a block that it reads, or else to the block before it."""
    by_place: dict[object, list[Chain]] = defaultdict(list)
    ending_with: dict[Run, Chain] = {}
    for block in blocks:
        place = block.run.outer[1:3]
        scopes = {each.scope for node in block.steps[block.mark] for each in node.inputs}
        read = [ending_with[r] for each in scopes for r, _ in places(each) if r in ending_with]
        read = [x for x in read if x[0].run.outer[1:3] == place and _is_monotonic([*x[-2:], block])]
        chain = min(read, key=lambda x: (abs(x[-1].mark - block.mark), x[0].mark), default=[])
        if chain:
            del ending_with[chain[-1].run]
        else:
            by_place[place].append(chain)
        chain.append(block)
        ending_with[block.run] = chain

    joined: list[Chain] = []
    position = {block: number for number, block in enumerate(blocks)}
    for first, *others in by_place.values():
        joined.append(first)
        # If each step reads only the step two back, say, one loop has made two chains that take
        # turns. Merge such chains wherever their marks still count in one direction.
        for chain in others:
            later = bisect.bisect(joined[-1], position[chain[0]], key=position.__getitem__)
            merged = sorted(joined[-1][later:] + chain, key=position.__getitem__)
            if _is_monotonic(joined[-1][max(later - 2, 0) : later] + merged):
                joined[-1][later:] = merged
            else:
                joined.append(chain)
    return joined


def _is_monotonic(blocks: Chain) -> bool:
    """Whether the marks only rise, or only fall."""
    changes = [b.mark - a.mark for a, b in itertools.pairwise(blocks)]
    return min(changes) > 0 or max(changes) < 0


def _give_letters(loops: list[Loop]) -> None:
    """Tell apart the layers, cells or loops that have one name."""
    families: dict[str, dict[object, list[Loop]]] = defaultdict(dict)
    for loop in loops:
        if not loop.is_nested:
            owner = loop.call.module if loop.call and loop.call.settings else loop
            families[loop.name.removesuffix(" reverse")].setdefault(owner, []).append(loop)
    for name, owners in families.items():
        for number, runs in enumerate(owners.values() if len(owners) > 1 else ()):
            for loop in runs:
                loop.letter = chr(ord("A") + number) if number < 26 else f"#{number + 1}"
                loop.name = loop.name.replace(name, f"{name} {loop.letter}", 1)
