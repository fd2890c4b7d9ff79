"""The cell view: one step as a circuit."""

import pytest

import minigrad as mg
from minigrad import nn
from tests.viz.equations.cells import CELLS, cell
from tests.viz.reading import Seen, pygraphviz


def wires(seen):
    """The arrows between parts with text, passing through the points that join them."""

    def reached(node):
        for edge in seen.graph.out_edges(node):
            if edge.attr["style"] != "invis":
                yield from seen.text[edge[1]][:1] or reached(edge[1])

    def short(title):
        return title.partition(" = ")[0]

    return {(short(x[0]), short(y)) for node, x in seen.text.items() if x for y in reached(node)}


def run(cell, rows=2):
    state, total = None, 0
    for x in mg.randn(3, rows, cell.input_size):
        state = cell(x, state)
        total = total + sum(x.sum() for x in (state if isinstance(state, tuple) else [state]))
    return total


def test_an_lstm_is_the_well_known_diagram():
    seen = Seen(nn.LSTM(3, 4))
    assert "f = σ(W_if x + b_if + W_hf h + b_hf)" in seen.titles
    assert wires(seen) == {
        *((source, gate) for source in ("h_t−1", "x_t") for gate in "ifgo"),
        *((source, "⊙") for source in ("c_t−1", "tanh", *"ifgo")),
        *[("⊙", "+"), ("+", "c_t"), ("+", "tanh"), ("⊙", "h_t")],
    }


@pytest.mark.parametrize("name", ["rnn", "lstm", "gru", "textbook", "normed lstm", "delta rule"])
def test_the_states_line_is_straight_and_on_top(name):
    graph = pygraphviz.AGraph(string=mg.draw(CELLS[name]()).digraph.source)
    graph.layout("dot")
    heights = {node: float(node.attr["pos"].split(",")[1]) for node in graph.nodes()}
    line = {node for edge in graph.edges() if edge.attr["weight"] == "100" for node in edge}
    assert len(line) >= 3 and {heights[node] for node in line} == {max(heights.values())}


@pytest.mark.parametrize("name", [name for name in CELLS if name != "spiking"])
def test_a_run_with_a_batch_gives_the_circuit_that_its_cell_does_alone(name):
    own = CELLS[name]()
    assert sorted(Seen(run(own, rows=5), "cell").titles) == sorted(Seen(own).titles)


def test_what_a_run_has_let_go_of_is_marked():
    titles = Seen(run(CELLS["spiking"]()), "cell").titles
    assert "0.9 v + Uᵀ x − detach(s)" in titles and any("detach(…)" in each for each in titles)


def test_layers_that_are_alike_share_a_circuit(on_backend):
    layer = on_backend(nn.GRU(3, 4, 2))
    loss = layer(mg.randn(3, 2, 3), lengths=[3, 1])[0].sum()
    assert Seen(loss, "cell").titles == Seen(layer).titles


def test_a_cell_that_has_no_equations_still_has_a_circuit():
    def step(self, x, h):
        heads = h.reshape(-1, 2, 2).swapaxes(0, 1) @ self.R
        return mg.cumsum(mg.tanh(heads.swapaxes(0, 1).reshape(-1, 4) + x @ self.U).named("g"), 1)

    own = cell(step, R=(2, 2, 2), U=(3, 4))
    expected = {("h_t−1", "g"), ("x_t", "g"), ("g", "cumsum"), ("cumsum", "h_t")}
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

    (gate,) = [title for title in Seen(cell(step)).titles if "σ" in title]
    assert gate.startswith("v_1 = σ(")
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
    assert {"reshape", "y_t"} <= set(titles) and not any("repeat" in each for each in titles)
