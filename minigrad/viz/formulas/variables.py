"""The variables of a model: its states, gates, stages and weights, each with its pieces."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ...autograd import ops
from ...autograd.core import Node
from ...autograd.versions import owner
from ...recurrence.masks import Mask
from ...runs.elements import is_lookup, is_move, operands, operation, underlying
from ...runs.loops import INITIAL, Loop, Reading
from ..terms.indices import Subscript
from ..terms.terms import Name, Symbol, Variable
from .names import Names, run_words, spelt, spelt_in_run, told_apart, weight_names
from .pieces import At, Piece, TimeAxis, long_axes, pieces_along, time_axis
from .stages import Stage, Stages, origin


class Place(NamedTuple):
    """Where a node lies in its variable: at one step, or at several along a time axis."""

    variable: Variable
    step: int = 0
    time: TimeAxis | None = None


class Variables:
    """Gives a model's nodes their variables, and finds the symbol for a node's elements."""

    def __init__(self, stages: Stages) -> None:
        self.stages, self.timeline, self.names = stages, stages.timeline, Names()
        self.places: dict[Node, Place] = {}
        # Unlike `places`, this also has the inputs of which the steps read only slices.
        self.of: dict[Node, Variable] = {}
        self.in_runs: dict[tuple[Loop, str], Variable] = {}  # by their names in `history`
        self.all: list[Variable] = []
        self.as_data: dict[Node, set[tuple[Variable, int]]] = defaultdict(set)  # variable and step
        self._families: dict[Hashable, dict[tuple[int, ...], Variable]] = defaultdict(dict)
        self._repeats: Counter[Hashable] = Counter()
        self._add_runs()
        self._add_weights()
        nodes = [node for node in self.timeline.nodes if node in stages.of or self._is_named(node)]
        for node in sorted(nodes, key=lambda node: not node.name):  # users' names come first
            self._add_stage(stages.of.get(node) or Stage(node, self.timeline.when(node)))
        self._add_stage(Stage(self.timeline.recording.root, None))
        for loop in self.timeline.loops:
            self._add_what_is_given(loop)
        for stage in stages.of.values():  # An input that NumPy joined to a state is in no graph.
            self._add_stage(stage)

    # Finding

    def symbol(self, node: Node, at: At) -> Symbol | None:
        """The symbol for some elements of a node, if it belongs to a variable."""
        if node not in self.places:
            return None
        variable, step, time = self.places[node]
        if not time:
            return Symbol(variable, subscripts=(Subscript(step), *long_axes(at, node.value.shape)))
        indices = at[time.axis].indices
        rows = at[time.axis].positions(indices)
        steps, places = (Subscript.fitting(x[rows], indices) for x in (time.steps, time.places))
        if not steps or not places:
            return None
        axes, shape = list(at), list(node.value.shape)
        axes[time.axis], shape[time.axis] = places, time.size
        return Symbol(variable, subscripts=(steps, *long_axes(tuple(axes), tuple(shape))))

    def step_of(self, node: Node) -> tuple[Loop, int] | None:
        """The one step that a node belongs to: its run's, or else its place along a sequence."""
        if node in self.timeline.place:
            return self.timeline.place[node]
        around = self.timeline.step_around(node)
        return around and self.timeline.column(*around)

    def detached_from(self, node: Node) -> Node | None:
        """The operand of a `detach`, if that is in the graph by another path."""
        if node.primitive is not ops.detach or node.inputs:
            return None
        source = self.timeline.recording.by_serial.get(node.params.get("source", -1))
        return source if source in self.timeline.readers else None

    @cached_property
    def _computed(self) -> set[Node]:
        """The nodes computed from variables. Integers count as given unless they were moved."""
        found = set(self.places)
        for node in self.timeline.nodes:
            sources = [x for x in (*node.inputs, self.detached_from(node)) if x in found]
            kind = node.value.dtype.kind
            is_condition = kind == "b" and any(x and x.value.dtype.kind in "fb" for x in sources)
            if sources and (kind == "f" or is_condition or is_move(node)):
                found.add(node)
        return found

    def is_data(self, node: Node) -> bool:
        """Whether formulas take a node's numbers as given, as they do targets and masks."""
        return node not in self._computed and node not in self.places

    def is_decided(self, node: Node) -> bool:
        """Whether data comes from the model's own values, by an `argmax` or a comparison."""
        sources = [*node.inputs, self.timeline.recording.came_from(node)]
        return any(each in self._computed for each in sources)

    def starts(self, state: Variable) -> list[Node]:
        """The tensors that a state starts from. There are none if the graph does not show them."""
        loop, name = next(key for key, each in self.in_runs.items() if each.name == state.name)
        return (
            [loop.initial[name]] if name in loop.initial else self.stages.lag_starts.get(loop, [])
        )

    def is_given(self, variable: Variable) -> bool:
        """Whether a variable's numbers are given, so that it has no formula."""
        nodes = [piece.node for piece in variable.pieces.values()]
        is_source = variable.kind in ("input", "weight", "data")
        return is_source or (variable.kind == "initial" and all(map(self.is_data, nodes[0].inputs)))

    # Adding

    def add(self, node: Node, role: Hashable, name: Name | str, kind: Any = "value") -> Variable:
        """Make a node a variable, or one step of the variable that has its role at other steps.

        If `name` is a string, it holds the letters from which to choose a name.
        """
        if time := time_axis(self.timeline, node):
            pieces = pieces_along(node, time)
            variable = self._variable(node, pieces[min(pieces)].shape, name, kind, True)
            variable.pieces.update(pieces)
            self.places[node], self.of[node] = Place(variable, time=time), variable
            return variable
        if place := self.step_of(node):
            self._repeats[role, place] += 1
            loop, step = place
            family = role, loop, self._repeats[role, place]
            return self._at_step(node, family, step, name, kind)
        return self._at_step(node, node, None, name, kind)

    def _at_step(
        self, node: Node, family: Hashable, step: int | None, name: Name | str, kind: Any
    ) -> Variable:
        variable = self._variable(family, Piece.whole(node).shape, name, kind, step is not None)
        variable.pieces[step or 0] = Piece.whole(node)
        self.places.setdefault(node, Place(variable, step or 0))
        self.of.setdefault(node, variable)
        return variable

    def _variable(
        self, family: Hashable, shape: tuple[int, ...], name: Name | str, kind: Any, is_timed: bool
    ) -> Variable:
        """Find or make a family's variable of this shape. All its shapes share one name."""
        members = self._families[family]
        if shape not in members:
            if members:
                own = next(iter(members.values())).name
            elif name == Name("L") and not is_timed:  # L = Σ L_t, so the two share their letter.
                own = Name("L")
            else:
                own = self.names.fresh(name) if isinstance(name, str) else self.names.unique(name)
            members[shape] = Variable(own, shape, is_timed, kind)
            self.all.append(members[shape])
        return members[shape]

    def _add_runs(self) -> None:
        loops = self.timeline.loops
        counts = Counter(name for loop in loops for name in loop.tensors)
        inside = {x for loop in loops for series in loop.tensors.values() for x in series.values()}
        outside = {x.name for x in self.stages.of if x not in inside and x.name}
        for loop, words in zip(loops, told_apart(run_words(loops))):
            for name, series in loop.tensors.items():
                layer = words if counts[name] > 1 else ""
                if name in outside and not loop.is_marked:  # The user's own z stays z.
                    layer = words or loop.name.split()[0]
                own = spelt_in_run(name, loop.tensors, layer)
                kind = "state" if name in loop.states else "value"
                for step, node in series.items():
                    if kind == "value" and (node in self.places or node in self.stages.weights):
                        continue
                    variable = self._at_step(node, (loop, name), step, own, kind)
                    self.in_runs[loop, name] = variable
                    if carry := loop.carries.get((name, step)):
                        self.places[carry] = Place(variable, step)
                if kind == "state" and loop.batch_axis is not None:
                    note_batch(variable, node.value.shape, loop.batch_axis)

    def _add_weights(self) -> None:
        stages, first = self.stages, dict[object, Node]()
        leaves = [x for x in self.timeline.nodes if not x.inputs and x not in self.places]
        leaves = [
            x for x in leaves if x in stages.weights or (x.requires_grad and x not in stages.of)
        ]
        for leaf in leaves:  # A tensor that was written to has had several nodes.
            first.setdefault(owner(leaf), leaf)
        weights = list(first.values())
        for weight, name in zip(weights, weight_names(self.timeline, weights)):
            variable = self._at_step(weight, weight, None, name, "weight")
            products = (
                x.primitive in (ops.MATMUL, ops.AFFINE) for x in self.timeline.readers[weight]
            )
            if weight.value.ndim == 2 and len(variable.shape) == 1 and any(products):
                variable.is_row = weight.value.shape[0] == 1
        for leaf in leaves:
            original = first[owner(leaf)]
            if np.array_equal(leaf.value, original.value, equal_nan=True):
                self.places[leaf], self.of[leaf] = self.places[original], self.of[original]
            else:
                self._at_step(leaf, leaf, None, self.of[original].name or "W", "weight")

    def _is_named(self, node: Node) -> bool:
        """Whether a node's name counts. A cell that is not unrolled here hides its gates."""
        run = node.scope.run
        is_hidden = run and run.state_names and not self.timeline.place.get(node)
        return bool(node.name and node.inputs and not is_hidden and node not in self.stages.in_cell)

    def _add_stage(self, stage: Stage) -> None:
        node, module, function = stage.result, stage.module, stage.result.scope.function
        if node in self.of or node.primitive is ops.detach:
            return
        name = spelt(node.name) if node.name else self._letters(stage)
        kind = "value" if node.inputs else "input"
        readings = self._readings.get(node) if kind == "input" else None
        if node is self.timeline.recording.root and node.value.size == 1:
            self._at_step(node, node, None, name, kind)
        elif readings and np.ndim(stage.when) and not time_axis(self.timeline, node):
            for step, reading in readings.items():  # Only the slices show which step has what.
                self.of[node] = self._at_step(reading.node, node, step, name, kind)
        else:
            maker = module.module if module else node.primitive if node.inputs else node.value.shape
            form = node.value.dtype.kind, node.value.ndim
            role = maker, node.name, form, function and function.name
            self.add(node, node if node in self._origins and not node.name else role, name, kind)

    @cached_property
    def _origins(self) -> set[Node]:
        """The sources of the initial states. They never share a variable with other steps."""
        return set(map(origin, self.timeline.starts))

    @cached_property
    def _readings(self) -> dict[Node, dict[int, Reading]]:
        """The runs' inputs, by the tensors of which they are slices."""
        series = [each for loop in self.timeline.loops for each in loop.inputs.values()]
        return {underlying(next(iter(each.values())).node): each for each in series}

    def _letters(self, stage: Stage) -> Name | str:
        """The usual letters for a value that has no name."""
        node = stage.result
        if stage.is_term or (node is self.timeline.recording.root and node.value.size == 1):
            return Name("L")
        if node.scope.function and not node.value.ndim and node in self.timeline.after_runs:
            return Name("L")
        if not node.inputs and _is_identity(node.value) and node not in self._readings:
            return "I"
        if not node.inputs:
            return "m" if node.value.dtype == bool else "x"
        source, function = underlying(node), node.scope.function
        if is_lookup(source) or (stage.module and stage.module.name == "Embedding"):
            return "ez"
        if node not in self.timeline.after_runs:
            return "zqp"
        is_activation = (
            len(source.inputs) == 1 and source.primitive and source.primitive.elementwise
        )
        if is_activation or (function and function.name == "softmax"):
            return "ypq"
        return "vqp" if operation(source) in (ops.AFFINE, ops.MATMUL, ops.add) else "zqp"

    def _add_what_is_given(self, loop: Loop) -> None:
        """Add the initial states, and the inputs that have no node of their own at some steps."""
        for name, node in loop.initial.items():
            if own := self.in_runs.get((loop, name)):
                own.has_one_start = True
            if own and own.name and node not in self.places:
                tag = ",".join(filter(None, [own.name.tag, "init"]))
                start = self._at_step(node, node, None, own.name._replace(tag=tag), "initial")
                start.of = own
                start.batch_axis = own.batch_axis if start.shape == own.shape else None
            for copy in loop.readings[name, INITIAL].copies if node in self.places else ():
                self.places.setdefault(copy, self.places[node])
        for series in loop.inputs.values():
            known = [self.of[each.node] for each in series.values() if each.node in self.of]
            for step, reading in series.items() if known else ():
                piece, variable = Piece.whole(reading.node), known[0]
                if step not in variable.pieces and piece.shape == variable.shape:
                    variable.pieces[step] = piece
                    self.places.setdefault(reading.node, Place(variable, step))
                    self.of.setdefault(reading.node, variable)
                for copy in reading.copies if reading.node in self.places else ():
                    self.places.setdefault(copy, self.places[reading.node])

    def data(self, pieces: dict[int, Piece], is_timed: bool, reader: Node) -> Variable:
        """A new variable for numbers that are given, such as targets."""
        first = next(iter(pieces.values()))
        node, is_after = first.node, reader in self.timeline.after_runs or reader.scope.function
        if node.value.dtype == bool or isinstance(node, Mask):
            letters = "m"
        elif reader in self.stages.in_cell:
            letters = "x" if is_timed else "KMC"
        else:
            letters = "d" if is_after and node not in self.timeline.side_inputs else "x"
        given = next((x.name for x in repeated(node) if x.name), None)
        decision = next(filter(self.is_decided, repeated(node)[::-1]), None)
        if node.primitive is ops.detach:
            given = given or "detached"
        elif decision and decision.primitive and decision.value.dtype.kind == "i":
            given = given or decision.primitive.name  # such as argmax
        elif decision:
            letters = "m"
        elif not is_timed and _is_identity(first.value):
            given = given or "I"
        name = self.names.unique(spelt(given)) if given else self.names.fresh(letters)
        variable = Variable(name, first.shape, is_timed, "data", dict(pieces))
        variable.is_decided = decision is not None
        self.all.append(variable)
        return variable


def _is_identity(array: np.ndarray) -> bool:
    return array.ndim == 2 and np.array_equal(array, np.eye(len(array)))


def note_batch(variable: Variable, shape: tuple[int, ...], axis: int) -> None:
    """Set a variable's batch axis from that of its node, not counting the axes of size 1."""
    if len(shape) > axis and shape[axis] > 1:
        variable.batch_axis = sum(size > 1 for size in shape[:axis])


def repeated(node: Node) -> list[Node]:
    """A node, and the chain of nodes before it that hold the same data, moved or unchanged."""
    found = [node]
    while node.inputs:
        source = operands(node)[0]
        is_moved = is_move(node) and len(operands(node)) == 1
        if not (is_moved or np.array_equal(node.value, source.value)):
            break
        found.append(node := source)
    return found
