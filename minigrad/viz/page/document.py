"""A picture and its scenes as one HTML file, in which users' text stays text."""

from __future__ import annotations

import html
import json
import re
from pathlib import Path
from string import Template
from typing import Any

from ..diagram.diagram import Diagram
from ..diagram.labels import DETAIL_SIZE, Markup, text
from .lighting import Lighting
from .scenes import Scene

TAG = re.compile(r"(<[^<>]*>)")
PLAIN_TAG = re.compile(r"</?(SUB|SUP|B)>")


def document(svg: str, diagram: Diagram, scenes: list[Scene], font: str) -> str:
    def read(name: str) -> str:
        return Path(__file__).with_name(name).read_text("utf-8")

    title, lighting = " · ".join(diagram.titles) or "Computation graph", Lighting(diagram, scenes)
    labels = [box.label for box in diagram.boxes if box.label.kind != "equation"]
    story = {
        "scenes": [_scene(x, text(title)) | {"lit": lighting.lit(n)} for n, x in enumerate(scenes)],
        "hidden": lighting.hidden(),
        "smallestFont": min((DETAIL_SIZE if x.lines else x.font_size for x in labels), default=14),
    }
    return Template(read("page.html")).substitute(
        title=html.escape(title),
        font=font,
        css=read("page.css"),
        script=read("page.js"),
        svg=_trimmed(svg, font),
        # Without a "<", no text can end the script that holds it.
        story=json.dumps(story, ensure_ascii=False).replace("<", r"\u003c"),
    )


def _trimmed(svg: str, font: str) -> str:
    """SVG without its preamble, comments and tooltips, or what the page's style says once."""
    repeated = f' xml:space="preserve"| font-family="{font}"'
    svg = re.sub(r"(<!--.*?-->|<title>.*?</title>)\r?\n", "", svg[svg.index("<svg") :])
    return TAG.sub(lambda tag: re.sub(repeated, "", tag[0]), svg)


def _scene(scene: Scene, title: Markup) -> dict[str, Any]:
    return {
        "part": scene.part,
        "title": _html(scene.title or title),
        "equations": [_html(each) for each in scene.equations],
        "worked": _html(scene.worked),
        "result": _html(scene.result),
        "operands": [_html(each) for each in scene.operands],
        "bars": scene.bars,
        "notes": [_html(each) for each in scene.notes],
    }


def _html(markup: Markup) -> str:
    """Graphviz's markup as HTML. An unknown tag is text."""

    def converted(part: str) -> str:
        if PLAIN_TAG.fullmatch(part):
            return part.lower()
        return html.escape(html.unescape(part.replace("\\\\", "\\")))

    return "".join(map(converted, TAG.split(markup)))
