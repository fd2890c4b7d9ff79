"""A picture, and running Graphviz: to turn it into a file, or to lay out its parts."""

from __future__ import annotations

import base64
import html
import importlib.util
import json
import os
import re
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ...files import write_atomically
from ..diagram.diagram import Diagram, Point
from ..page.document import document
from ..page.scenes import Scene
from . import style, svg, worker

if TYPE_CHECKING:
    from graphviz import Digraph

FORMATS = ("svg", "png", "pdf", "html", "dot")

# Fontconfig settings that take only DejaVu Sans from Matplotlib's fonts. The others would do harm:
# one has a box for every character, and some have the wrong glyphs.
FONTS = """<fontconfig>
  {system}
  <dir>{folder}</dir>
  <cachedir prefix="xdg">fontconfig</cachedir>
  <selectfont>
    <rejectfont><glob>{folder}/*</glob></rejectfont>
    <acceptfont><glob>{folder}/DejaVuSans.ttf</glob><glob>{folder}/DejaVuSans-*</glob></acceptfont>
  </selectfont>
</fontconfig>"""


class Picture:
    """The picture that `mg.draw` returns. Write it with `save`; a notebook shows it directly.

    `digraph` is its `graphviz.Digraph`, which may be changed before saving:

        picture.digraph.attr(dpi="200", bgcolor="transparent")  # for a slide
        picture.save("slide.png")

    On another background, the heading and the arrows' labels keep a white ground. Circuits and
    pictures with time steps fix every position (`layout=nop2`), so a node that you add needs a
    `pos`.

    Rendering uses the Graphviz inside pygraphviz, or else the `dot` program on PATH, whose layouts
    differ a little. With neither, only .dot can be saved, and the ops view has no frames.
    """

    def __init__(
        self,
        digraph: Digraph,
        diagram: Diagram | None = None,
        scenes: Callable[[], list[Scene]] = list,
    ) -> None:
        self.digraph = digraph
        self._diagram = diagram  # what `digraph` was painted from
        self._scenes = scenes  # a function, since only an .html file needs them

    def __repr__(self) -> str:
        return f'<Picture, {self.digraph.name} view: write it to a file with .save("graph.png")>'

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the picture in the format of the suffix. If that fails, `path` is left as it was.

        .svg        Text stays text, in the viewer's fonts.
        .png, .pdf  Text is in the system's fonts, and in Matplotlib's DejaVu Sans if that is
                    installed. It warns if no font has some character (with pygraphviz only), or if
                    a PNG had to shrink to 32,767 pixels a side.
        .html       One offline page that steps through the forward and the backward pass. In a
                    notebook, show it with `IPython.display.IFrame`, and click it to give it keys.
        .dot        `digraph.source` as it is. Graphviz's own SVG of it sets subscripts badly.

        On Windows it raises PermissionError while another program holds the file open.
        """
        content, log = self._render(format_of(path))
        write_atomically(path, content)
        if missing := re.search("^No font has (.*)", log, re.MULTILINE):
            warnings.warn(
                f"No installed font has {missing[1]}, so {os.fspath(path)} shows boxes instead. "
                "Install one that does (`apt install fonts-dejavu-core fonts-noto-core "
                "fonts-noto-cjk` covers most), or save as .svg, which uses the viewer's fonts.",
                stacklevel=2,
            )
        if scaled := re.search(r"too large for .* Scaling by (\S+)", log):
            warnings.warn(
                f"{os.fspath(path)} was shrunk to {100 * float(scaled[1]):.3g}% of its size, since "
                "a PNG can have at most 32,767 pixels a side. Save as .svg or .pdf, draw fewer "
                "steps, or lower the dpi.",
                stacklevel=2,
            )

    def _repr_svg_(self) -> str:
        return self._render("svg")[0].decode()

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        """Offer an <img>, which fits its cell and keeps the SVG's ids and styles to itself."""
        image = self._repr_svg_()
        address = f"data:image/svg+xml;base64,{base64.b64encode(image.encode()).decode()}"
        tag = f'<img src="{address}" alt="computation graph" style="max-width: 100%">'
        return {"text/html": tag, "image/svg+xml": image}

    def _render(self, format: str) -> tuple[bytes, str]:
        """A file's content, and Graphviz's messages."""
        if format == "dot":
            return self.digraph.source.encode(), ""
        if format == "html":
            diagram = self._diagram or Diagram(self.digraph.name, [])
            return document(self._repr_svg_(), diagram, self._scenes(), style.FONT).encode(), ""
        source = style.for_any_background(self.digraph.source)
        if format != "svg":
            return _run_graphviz([source], format)
        content, log = _run_graphviz([svg.mark_line_ends(source)], format)
        return svg.join_lines(content.decode()).encode(), log


@dataclass
class Layout:
    """Where Graphviz put a graph's nodes and edges, in points from the graph's centre."""

    width: float
    height: float
    centres: dict[str, Point]
    curves: dict[tuple[str, str], list[Point]]  # the tip of the head, if any, then Bézier curves


def lay_out(graphs: Iterable[Digraph]) -> list[Layout]:
    """Have Graphviz lay out each graph by itself."""
    output, _ = _run_graphviz([graph.source for graph in graphs], "json0")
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


def _run_graphviz(sources: list[str], format: str) -> tuple[bytes, str]:
    command = [sys.executable, worker.__file__, format, *map(str, sys.path)]
    graphs = "\0".join(sources).encode()
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | _more_fonts(Path(folder, "more-fonts.conf"))
        done = subprocess.run(command, input=graphs, capture_output=True, env=environment)
    lines = done.stderr.decode(errors="replace").strip().splitlines()
    if done.returncode == worker.NO_GRAPHVIZ:
        raise ImportError(
            f"Rendering needs pygraphviz 2, which did not load ({' '.join(lines[-1:])}), or "
            "Graphviz's `dot` program on PATH. Install Graphviz: on Windows `winget install "
            "Graphviz.Graphviz`, and add its bin folder to PATH; on macOS `brew install graphviz`; "
            "on Linux `apt install graphviz fonts-dejavu-core`, or on Alpine `apk add graphviz "
            "font-dejavu`. Saving as .dot needs neither."
        )
    errors = [line for line in lines if line.startswith("Error")]  # not all of them are fatal
    if done.returncode or errors or not done.stdout:
        reason = (errors[:1] or lines[-1:] or [f"exit status {done.returncode}"])[0]
        raise RuntimeError(
            f"Graphviz could not render this picture ({reason}). Check any changes made to "
            ".digraph, draw fewer steps, or save it as .dot to look at its source."
        )
    return done.stdout, "\n".join(lines)


def _more_fonts(settings: Path) -> dict[str, str]:
    """An environment that adds Matplotlib's DejaVu Sans, for systems that lack it, like Colab."""
    matplotlib = importlib.util.find_spec("matplotlib")
    if not matplotlib or not matplotlib.origin:
        return {}
    folder = Path(matplotlib.origin).resolve().parent / "mpl-data" / "fonts" / "ttf"
    chosen = html.escape(os.environ.get("FONTCONFIG_FILE", ""))
    system = f'<include ignore_missing="yes">{chosen or "fonts.conf"}</include>'
    if not chosen:  # where Fontconfig looks on a system that has no fonts.conf
        system += '<dir>/usr/share/fonts</dir><dir prefix="xdg">fonts</dir>'
    settings.write_text(FONTS.format(system=system, folder=html.escape(folder.as_posix())), "utf-8")
    return {"FONTCONFIG_FILE": str(settings)}


def format_of(path: str | os.PathLike[str]) -> str:
    """The format that a file's suffix asks for."""
    format = Path(path).suffix.lower().removeprefix(".")
    if format not in FORMATS:
        raise ValueError(
            "A picture's file name must end in .svg, .png, .pdf, .html or .dot; "
            f"got {os.fspath(path)!r}."
        )
    return format
