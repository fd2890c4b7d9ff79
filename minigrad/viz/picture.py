"""A picture, and turning it into a file."""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from ..files import write_atomically

if TYPE_CHECKING:
    from graphviz import Digraph

FORMATS = ("svg", "png", "pdf", "dot")

# Graphviz is C code that writes its complaints to stderr, is not thread-safe and can crash, so it
# runs in a process of its own. The pygraphviz wheel carries it: no `dot` program is needed.
RENDERER = """
import sys
format, sys.path[:] = sys.argv[1], sys.argv[2:]
try:
    import pygraphviz
except ImportError as error:
    print(error, file=sys.stderr)
    sys.exit(3)
graph = pygraphviz.AGraph(string=sys.stdin.buffer.read().decode())
sys.stdout.buffer.write(graph.draw(format=format, prog=graph.graph_attr.get("layout") or "dot"))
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
        source = self.digraph.source.encode()
        if format == "dot":
            return source
        command = [sys.executable, "-c", RENDERER, format, *map(str, sys.path)]
        done = subprocess.run(command, input=source, capture_output=True)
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
