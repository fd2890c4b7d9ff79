"""A picture, and running Graphviz: to turn it into a file, or to lay out its parts."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ...files import write_atomically

if TYPE_CHECKING:
    from graphviz import Digraph

Point = tuple[float, float]

FORMATS = ("svg", "png", "pdf", "dot")

# Graphviz is C code that writes its complaints to stderr, is not thread-safe and can crash, so it
# runs in a process of its own. The pygraphviz wheel carries it: no `dot` program is needed.
# Several graphs, and their outputs, are parted by zero bytes.
RENDERER = r"""
import sys
format, sys.path[:] = sys.argv[1], sys.argv[2:]
try:
    import pygraphviz
except ImportError as error:
    print(error, file=sys.stderr)
    sys.exit(3)
graphs = [pygraphviz.AGraph(string=each.decode()) for each in sys.stdin.buffer.read().split(b"\0")]
files = [each.draw(format=format, prog=each.graph_attr.get("layout") or "dot") for each in graphs]
sys.stdout.buffer.write(b"\0".join(files))
"""
CANNOT_IMPORT = 3


class Picture:
    """What `mg.draw` gives. It shows itself in Jupyter; `digraph` may be changed before saving."""

    def __init__(self, digraph: Digraph) -> None:
        self.digraph = digraph

    def __repr__(self) -> str:
        return f'<Picture, {self.digraph.name} view: write it to a file with .save("graph.png")>'

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an .svg, .png, .pdf or .dot file. If that fails, `path` is left as it was."""
        write_atomically(path, self._render(format_of(path)))

    def _repr_svg_(self) -> str:
        return self._render("svg").decode()

    def _render(self, format: str) -> bytes:
        source = self.digraph.source
        return source.encode() if format == "dot" else _run_graphviz([source], format)


@dataclass
class Layout:
    """Where Graphviz put a graph's nodes and edges, in points from the graph's centre."""

    width: float
    height: float
    centres: dict[str, Point]
    curves: dict[tuple[str, str], list[Point]]  # the tip of the head, if any, then Bézier curves


def lay_out(graphs: Iterable[Digraph]) -> list[Layout]:
    """Have Graphviz lay out each graph by itself."""
    output = _run_graphviz([graph.source for graph in graphs], "json0")
    return [_read_layout(each) for each in output.split(b"\0")]


def _read_layout(output: bytes) -> Layout:
    graph = json.loads(output)
    _, _, width, height = map(float, graph["bb"].split(","))

    def points(pos: str) -> list[Point]:
        pairs = (pair.split(",") for pair in pos.removeprefix("e,").split())
        return [(float(x) - width / 2, float(y) - height / 2) for x, y in pairs]

    objects = graph["objects"]  # subgraphs, which have no position, and nodes
    centres = {each["name"]: points(each["pos"])[0] for each in objects if "pos" in each}
    curves = {
        (objects[edge["tail"]]["name"], objects[edge["head"]]["name"]): points(edge["pos"])
        for edge in graph.get("edges", [])
    }
    return Layout(width, height, centres, curves)


def _run_graphviz(sources: list[str], format: str) -> bytes:
    command = [sys.executable, "-c", RENDERER, format, *map(str, sys.path)]
    done = subprocess.run(command, input="\0".join(sources).encode(), capture_output=True)
    lines = done.stderr.decode(errors="replace").strip().splitlines()
    if done.returncode == CANNOT_IMPORT:
        raise ImportError(
            f"Rendering needs pygraphviz 2, which did not load ({' '.join(lines[-1:])}). "
            'Run `pip install "pygraphviz>=2"`. On Linux it also needs system libraries and '
            "a font: `apt install libglib2.0-0 libx11-6 libxext6 libxrender1 libexpat1 "
            "fonts-dejavu-core`. Saving as .dot works without it."
        )
    errors = [line for line in lines if line.startswith("Error")]  # not all of them are fatal
    if done.returncode or errors or not done.stdout:
        reason = (errors[:1] or lines[-1:] or [f"exit status {done.returncode}"])[0]
        raise RuntimeError(
            f"Graphviz could not render this picture ({reason}). Check any changes made to "
            ".digraph, draw fewer steps, or save it as .dot to look at its source."
        )
    return done.stdout


def format_of(path: str | os.PathLike[str]) -> str:
    """The format that a file's suffix asks for."""
    format = Path(path).suffix.lower().removeprefix(".")
    if format not in FORMATS:
        raise ValueError(
            f"A picture's file name must end in .svg, .png, .pdf or .dot; got {os.fspath(path)!r}."
        )
    return format
