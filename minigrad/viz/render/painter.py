"""Turning any diagram into a Graphviz graph."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...runs.recording import norm
from ..diagram.diagram import Arrow, Box, Diagram, Frame, Point, Size
from ..diagram.labels import ARROW_TEXT_SIZE, DETAIL_SIZE, ArrowLabel, Markup, is_small
from . import style

if TYPE_CHECKING:
    from graphviz import Digraph

LONGEST_ROW = 12  # more boxes than this, from left to right, would be too wide for a page
SPACING = {"nodesep": "0.15", "ranksep": "0.3"}  # wherever Graphviz places the boxes
ARROWS = {
    "gradient": {"color": style.BACKWARD, "style": "dashed", "arrowsize": "0.7"},
    "hand-over": {"color": "#0072b2", "style": "dashed"},
    "wire": {"color": style.INK, "penwidth": "1.4", "arrowsize": "0.75"},
    "state line": {"color": style.INK, "penwidth": "3", "arrowsize": "0.7"},
}


def paint(diagram: Diagram) -> Digraph:
    labels = [box.label for box in diagram.boxes]
    scale = style.Scale([label for label in labels if label.kind == "value"], diagram.scale)
    meaning = style.meaning(labels) + (" over all steps" if diagram.view == "folded" else "")
    legend = scale.legend(f"{meaning}, log scale")
    graph = style.page(diagram.view, diagram.titles, legend, diagram.notes)
    if any(box.centre for box in diagram.boxes):  # then Graphviz keeps every position and size
        graph.attr(layout="nop2", outputorder="nodesfirst")
        graph.attr("node", fixedsize="true", margin="0")
    else:
        graph.attr(rankdir="LR" if len(labels) <= LONGEST_ROW else "BT", **SPACING)
        graph.attr("node", margin="0.08,0.04", width="0.6")

    for box in diagram.boxes:
        look = scale.attributes(box.label) | _identity(box)
        if box.centre:
            look |= {"pos": _position(box.centre), **dimensions(box.size)}
        graph.node(box.id, _box_text(box), **look)
    for frame in diagram.frames:
        with graph.subgraph(name=f"cluster_{frame.id}", graph_attr=_frame_look(frame)) as cluster:
            for name in frame.boxes:
                cluster.node(name)
    for arrow in diagram.arrows:
        graph.edge(arrow.source, arrow.target, **_arrow_look(arrow, scale), **_identity(arrow))
    return graph


def dimensions(size: Size) -> dict[str, str]:
    """A node's size as Graphviz wants it, in inches."""
    return {"width": f"{size[0] / 72:.3f}", "height": f"{size[1] / 72:.3f}"}


def _position(point: Point) -> str:
    return f"{point[0]:.1f},{point[1]:.1f}"


def _identity(element: Box | Arrow) -> dict[str, str]:
    """An element's id and classes in the SVG. Each part of the wire from box n3 has wire_n3."""
    classes = " ".join(f"wire_{name}" for name in element.wires)
    return {"id": element.id} | ({"class": classes} if classes else {})


def _box_text(box: Box) -> str:
    label = box.label
    if not label.heading:
        return ""
    heading = style.sized(label.heading, label.font_size)
    if label.kind == "equation":
        return f"<{style.flush_left(heading, box.size[0] - 2)}>"
    return f"<{style.table([heading, *(style.sized(x, DETAIL_SIZE) for x in label.lines)])}>"


def _frame_look(frame: Frame) -> dict[str, str]:
    (x, y), (width, height) = frame.centre, frame.size
    corners = (x - width / 2, y - height / 2), (x + width / 2, y + height / 2)
    fill, border = style.CIRCUIT if frame.kind == "circuit" else (style.FRAME, style.BORDER)
    look = {"id": frame.id, "style": "rounded,filled", "fillcolor": fill, "color": border}
    look |= {"bb": ",".join(map(_position, corners)), "label": ""}  # or it inherits the heading
    if frame.title:
        title = style.sized(frame.title, 11 if frame.kind == "states" else 13)
        look |= {"label": f"<{title}>", "lp": _position(frame.title_centre)}
    return look


def _arrow_look(arrow: Arrow, scale: style.Scale) -> dict[str, str]:
    look = dict(ARROWS.get(arrow.kind, {}))
    if arrow.tip:
        look["pos"] = "e," + " ".join(map(_position, [arrow.tip, *arrow.curve]))
    elif arrow.curve:
        look |= {"pos": " ".join(map(_position, arrow.curve)), "arrowhead": "none"}
    if arrow.label and (words := _arrow_text(arrow.label)):
        look |= {"label": f"<{words}>", "lp": _position(arrow.label_centre)}
    if arrow.label and arrow.label.gradient is not None:
        look["penwidth"] = f"{0.7 + 1.8 * scale.fraction(norm(arrow.label.gradient)):.2f}"
    return look


def _arrow_text(label: ArrowLabel) -> Markup:
    lines = label.lines
    if label.gradient is not None:
        return style.sized(lines[0], 10 if is_small(label.gradient) else 9, style.BACKWARD)
    if label.delay:
        delay = style.sized(label.delay, 10, style.FAINT)
        lines = [*lines, delay] if label.may_wrap else [" ".join([*lines, delay])]
    words = style.table(lines, padding=1 if label.delay else 0)
    return style.sized(words, ARROW_TEXT_SIZE) if lines else ""
