"""The cell view: one step as a circuit."""

import itertools
from xml.etree import ElementTree

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from minigrad.viz.diagram.diagram import Diagram
from minigrad.viz.diagram.parts import Part
from minigrad.viz.layout.circuit import add_circuit
from tests.cases import enough
from tests.viz.equations.cells import CELLS, cell
from tests.viz.reading import Seen, lines


def wires(seen):
    """The pairs of parts that a wire joins. A gate goes by the name beside its wire."""
    boxes = seen.diagram.boxes
    called = {box.id: box.label.title for box in boxes}
    called |= {box.wires[0]: box.label.title for box in boxes if box.label.kind == "name"}
    return {
        (lines(called[wire])[0], lines(called[arrow.target])[0])
        for arrow in seen.diagram.arrows
        for wire in arrow.wires
        if called[arrow.target]
    }


def peephole(self, x, h, c):
    i, f = (
        mg.sigmoid(x @ self.U[k] + h @ self.W[k] + self.p[k] * c).named("if"[k]) for k in (0, 1)
    )
    c = f * c + i * mg.tanh(x @ self.U[2] + h @ self.W[2]).named("g")
    return mg.sigmoid(x @ self.U[3] + h @ self.W[3] + self.p[2] * c).named("o") * mg.tanh(c), c


def minimal_gated(self, x, h):
    f = mg.sigmoid(x @ self.U[0] + h @ self.W[0]).named("f")
    return (1 - f) * h + f * mg.tanh(x @ self.U[1] + (f * h) @ self.W[1]).named("n")


CIRCUITS = CELLS | {
    "peephole": lambda: cell(peephole, ("h", "c"), U=(4, 3, 4), W=(4, 4, 4), p=(3, 4)),
    "minimal gated": lambda: cell(minimal_gated, U=(2, 3, 4), W=(2, 4, 4)),
}


def random_parts(seed):
    """Any states, lags, inputs and outputs, wired at random."""
    random = np.random.default_rng(seed)
    states = "abc"[: random.integers(1, 4)]
    parts = [Part("before", x, state=x) for x in states for _ in range(random.integers(0, 3))]
    parts += [Part("input", "x") for _ in range(random.integers(0, 3))]
    for _ in range(random.integers(1, 14)):
        sources = [parts[k] for k in random.permutation(len(parts))[: random.integers(1, 6)]]
        kind, name = random.choice(["gate", "operation"]), random.choice(["", "name"])
        parts.append(Part(kind, random.choice(["+", "tanh", "a long formula"]), sources, name))
    ends = [
        Part("after", "y", [parts[random.integers(len(parts))]], state=x) for x in [*states, None]
    ]
    return parts + ends


def check_is_tidy(diagram):
    for a, b in itertools.combinations(diagram.boxes, 2):
        assert (abs(np.subtract(a.centre, b.centre)) > np.add(a.size, b.size) / 2 - 0.01).any()
    solid = [box for box in diagram.boxes if box.label.kind != "junction"]
    centres, halves = np.array([x.centre for x in solid]), np.array([x.size for x in solid]) / 2
    stretches = []
    for arrow in diagram.arrows:
        points = np.array([*arrow.curve[::3], arrow.tip or arrow.curve[-1]])
        for a, b in itertools.pairwise(points):
            low, high = np.minimum(a, b), np.maximum(a, b)
            assert (high - low).min() < 0.2, "a wire is slanted"
            assert (
                not ((low < centres + halves - 0.5) & (high > centres - halves + 0.5)).all(1).any()
            )
            stretches.append((arrow.source, low, high))
    for (first, *a), (second, *b) in itertools.combinations(stretches, 2):
        shared = np.minimum(a[1], b[1]) - np.maximum(a[0], b[0])
        assert first == second or shared.max() < 1 or shared.min() < -4, "two wires share a track"


@pytest.mark.parametrize("name", CIRCUITS)
def test_no_wire_meets_a_box_or_runs_along_another(name):
    check_is_tidy(Seen(CIRCUITS[name]()).diagram)


@enough(seed=[5, 9])
@pytest.mark.parametrize("seed", range(12))
def test_any_parts_are_wired_tidily_and_as_they_say(seed):
    parts, diagram = random_parts(seed), Diagram("cell", [])
    ids = add_circuit(diagram, parts, ["y = x"])
    check_is_tidy(diagram)
    drawn = {(x, arrow.target) for arrow in diagram.arrows for x in arrow.wires}
    drawn = {pair for pair in drawn if pair[1] in ids.values()}
    assert drawn == {(ids[source], ids[part]) for part in parts for source in part.sources}


def test_a_wire_with_all_its_branches_has_one_class_in_the_svg():
    seen = Seen(nn.LSTMCell(3, 4))
    svg = ElementTree.fromstring(seen.picture._repr_svg_())
    (x,) = seen.boxes("x_t")
    lit = {each.get("id") for each in svg.iter() if f"wire_{x}" in each.get("class", "").split()}
    ends = [seen.text[arrow.target] for arrow in seen.diagram.arrows if arrow.id in lit]
    assert sorted(ends) == [[], ["tanh"], ["σ"], ["σ"], ["σ"]]
    assert sum(name.startswith("dot") for name in lit) == 3


def run(cell, rows=2):
    state, total = None, 0
    for x in mg.randn(3, rows, cell.input_size):
        state = cell(x, state)
        total = total + sum(x.sum() for x in (state if isinstance(state, tuple) else [state]))
    return total


def test_an_lstm_is_the_well_known_diagram():
    seen = Seen(nn.LSTM(3, 4))
    assert "f_t = σ(W_if x_t + b_if + W_hf h_t−1 + b_hf)" in seen.titles
    gates = ["f_t", "i_t", "g_t", "o_t"]
    assert wires(seen) == {
        *((source, gate) for source in ("h_t−1", "x_t") for gate in gates),
        *((source, "⊙") for source in ("c_t−1", "tanh", *gates)),
        *[("⊙", "+"), ("+", "c_t"), ("+", "tanh"), ("⊙", "h_t")],
    }
    xs, ys = zip(*(seen.at(seen.boxes(gate)[0]) for gate in gates))
    assert list(xs) == sorted(xs) and len(set(ys)) == 1


@pytest.mark.parametrize("name", ["rnn", "lstm", "gru", "textbook", "peephole", "delta rule"])
def test_the_states_line_is_straight_and_on_top(name):
    diagram = Seen(CIRCUITS[name]()).diagram
    line = [arrow for arrow in diagram.arrows if arrow.kind == "state line"]
    top = max(box.centre[1] for box in diagram.boxes if box.label.kind != "name")
    assert len(line) >= 2 and {y for arrow in line for _, y in arrow.curve} == {top}


@enough(name=["lstm", "normed", "attending", "delta rule"])
@pytest.mark.parametrize("name", [name for name in CELLS if name != "spiking"])
def test_a_run_with_a_batch_gives_the_circuit_that_its_cell_does_alone(name):
    own = CELLS[name]()
    assert sorted(Seen(run(own, rows=5), "cell").titles) == sorted(Seen(own).titles)


def test_what_a_run_has_let_go_of_is_marked():
    titles = Seen(run(CELLS["spiking"]()), "cell").titles
    assert {"v_t = u_1,t − detach(s_t−1)", "s_t = σ(4 (v_t − 1)) + detached_t"} <= set(titles)


def test_layers_that_are_alike_share_a_circuit(on_backend):
    layer = on_backend(nn.GRU(3, 4, 2))
    loss = layer(mg.randn(3, 2, 3), lengths=[3, 1])[0].sum()
    assert Seen(loss, "cell").titles == Seen(layer).titles


def test_a_cell_that_has_no_equations_still_has_a_circuit():
    def step(self, x, h):
        heads = h.reshape(-1, 2, 2).swapaxes(0, 1) @ self.R
        return mg.cumsum(mg.tanh(heads.swapaxes(0, 1).reshape(-1, 4) + x @ self.U).named("g"), 1)

    own = cell(step, R=(2, 2, 2), U=(3, 4))
    expected = {("h_t−1", "g_t"), ("x_t", "g_t"), ("g_t", "cumsum"), ("cumsum", "h_t")}
    assert wires(Seen(own)) == wires(Seen(run(own), "cell")) == expected


def test_refusals():
    with pytest.raises(ValueError, match="needs data"):
        mg.draw(nn.GRUCell(1, 2), "steps")
    with pytest.raises(ValueError, match="needs time steps"):
        mg.draw(mg.ones(2).sum(), "cell")


def test_a_nameless_gate_has_the_symbol_that_the_equations_give_it():
    def step(self, x, h):
        gate = mg.sigmoid(3 * h + mg.tanh(h) * h)
        return gate * h + (1 - gate) * mg.tanh(h)

    assert any(title.startswith("v_1,t = σ(") for title in Seen(cell(step)).titles)
    assert "v_{1,t} = σ(" in str(mg.equations(cell(step)))


class Heads(nn.Cell):
    def initial_state(self, batch_size):
        return mg.zeros(batch_size, 2, 3, 3)

    def forward(self, x, memory):
        key = x.reshape(-1, 2, 3)
        return memory + mg.einsum("bhi,bhj->bhij", key, key)

    def step_output(self, x, memory):
        return mg.tanh(memory.sum(-1).reshape(-1, 6)).named("y")


def test_a_runs_circuit_has_its_heads_and_its_output():
    layer = nn.Recurrent(Heads, 6, 6)
    titles = Seen(layer(mg.randn(3, 5, 6))[0].sum(), "cell").titles
    assert sorted(titles) == sorted(Seen(layer).titles)
    assert "h_t[k] = h_t−1[k] + x_t[3k:3k+3] x_t[3k:3k+3]ᵀ" in titles and "y_t" in titles
