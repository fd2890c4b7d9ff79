"""The cell view as DOT. Graphviz lays it out, with the state's line held straight on top."""

from __future__ import annotations

import itertools
from functools import partial
from typing import TYPE_CHECKING

from ..equations.derivation import Derivation
from ..equations.step import Step
from ..model.choices import count
from ..model.circuit import HOLE, Circuit, Part
from ..model.scenes import circuit_scenes
from ..render import style
from ..render.picture import Picture

if TYPE_CHECKING:
    from graphviz import Digraph

MOST_CIRCUITS = 4
ROUND = {"shape": "circle", "fixedsize": "true", "width": "0.4", "style": "filled"}
LOOKS = {
    "input": {"fillcolor": style.FILLS["input"]},
    "before": {"fillcolor": style.PLAIN},
    "after": {"fillcolor": style.PLAIN},
    "gate": {"fillcolor": "#fee391", "margin": "0.14,0.06"},
    "operation": {"fillcolor": "#fbd5d5", "width": "0.4", "height": "0.4", "margin": "0.1,0.03"},
    "junction": {"shape": "point", "width": "0.08", "fillcolor": style.INK},
}


def cell_view(steps: list[Step], title: str | None) -> Picture:
    """One circuit for each step that is unlike the others."""
    circuits: dict[object, tuple[Step, Circuit]] = {}
    alike: dict[Step, dict[str, None]] = {}
    for step in steps:
        circuit = Circuit(Derivation(step, backward=False))
        texts = tuple(part.text for part in circuit.parts if part.kind in ("gate", "operation"))
        first, _ = circuits.setdefault(texts, (step, circuit))
        alike.setdefault(first, {})[step.title] = None
    shown = list(circuits.values())[:MOST_CIRCUITS]
    what = (" or ".join([*alike[step]][:3]) for step, _ in shown)
    titles = [f"One step of {'; below it, of '.join(what)}"]
    parts = [part for _, circuit in shown for part in circuit.parts]
    notes = [f"{HOLE} is what an arrow brings"] if any(HOLE in x.text for x in parts) else []
    if any(part.kind == "junction" for part in parts):
        notes.append("all that enters a dot goes to each gate behind it")
    if len(circuits) > len(shown):
        notes.append(f"left out: {count(len(circuits) - len(shown), 'other cell')}")
    graph = style.page("cell", titles if title is None else title.splitlines(), [], notes)
    graph.attr(rankdir="LR", nodesep="0.28", ranksep="0.38")
    names = {part: f"n{number}" for number, part in enumerate(parts)}
    above: list[str] = []
    for _, circuit in shown:
        above = [_paint(graph, circuit, names, above)]
    return Picture(graph, partial(circuit_scenes, shown, names))


def _ranks(circuit: Circuit) -> dict[Part, int]:
    """From left to right. Each part stands just after its sources, and the new states last."""
    ranks: dict[Part, int] = {}
    for part in circuit.parts:
        least = int(part.kind not in ("before", "input"))
        ranks[part] = max([least, *(ranks[each] + 1 for each in part.sources)])
    last = max(ranks.values())
    return {part: last if part.kind == "after" else rank for part, rank in ranks.items()}


def _paint(graph: Digraph, circuit: Circuit, names: dict[Part, str], above: list[str]) -> str:
    """Add a circuit under the nodes `above`, and return the lowest of its own on the left."""
    ranks, line = _ranks(circuit), circuit.line
    for part in circuit.parts:
        is_round = part.kind == "operation" and len(part.text) == 1
        look = LOOKS[part.kind] | (ROUND if is_round else {})
        label = f"<{style.table([style.sized(part.text, 16)], 0)}>" if part.text else ""
        graph.node(names[part], label, group=names[line[0]] if part in line else "", **look)
        for source in part.sources:
            if (source, part) not in itertools.pairwise(line):
                head = "none" if part.kind == "junction" else "normal"
                length = str(ranks[part] - ranks[source])
                graph.edge(names[source], names[part], minlen=length, arrowhead=head)

    tops = _paint_line(graph, {ranks[part]: names[part] for part in line})
    columns: dict[int, list[str]] = {rank: [top] for rank, top in tops.items()}
    for part in circuit.parts:
        columns.setdefault(ranks[part], []).extend([] if part in line else [names[part]])
    for rank, (top, *others) in columns.items():
        with graph.subgraph(graph_attr={"rank": "same"}) as same:
            same.attr("edge", style="invis")
            same.edges(itertools.pairwise([*above, top, *others]) if rank == 0 else ())
            same.edges((top, other) for other in others if rank > 0)
    return columns[min(columns)][-1]


def _paint_line(graph: Digraph, tops: dict[int, str]) -> dict[int, str]:
    """The line has a node in each rank, if only a point, which holds the others under it."""
    points = {
        rank: f"{tops[0]}_at{rank}" for rank in range(max(tops, default=0)) if rank not in tops
    }
    for name in points.values():
        graph.node(name, "", shape="point", width="0.03", fillcolor=style.INK, group=tops[0])
    tops = dict(sorted((tops | points).items()))
    for start, end in itertools.pairwise(tops.values()):
        head = "none" if end in points.values() else "normal"
        look = {"penwidth": "3.2", "color": style.INK, "arrowsize": "0.7", "weight": "100"}
        graph.edge(start, end, arrowhead=head, **look)
    return tops
