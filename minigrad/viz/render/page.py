"""A picture as one HTML file, which steps through its scenes. `page.js` does the stepping."""

from __future__ import annotations

import html
import json
import math
import re
from pathlib import Path
from string import Template
from typing import Any

from ..diagram.labels import Markup
from ..diagram.story import Scene
from . import style

TAG = re.compile(r"(<[^<>]*>)")
PLAIN_TAG = re.compile(r"</?(SUB|SUP|B|I)>|<BR/>")


def page(svg: str, scenes: list[Scene]) -> str:
    def read(suffix: str) -> str:
        return Path(__file__).with_suffix(suffix).read_text("utf-8")

    story = {
        "scenes": [_scene(each) for each in scenes],
        "backward": style.BACKWARD,
        "fillsOfKinds": [style.FILLS["input"], style.FILLS["weight"]],
    }
    return Template(read(".html")).substitute(
        colours=f"--ink: {style.INK}; --plain: {style.PLAIN}; --backward: {style.BACKWARD}",
        font=style.FONT,
        css=read(".css"),
        script=read(".js"),
        svg=_trimmed(svg),
        # Without a "<", no text can end the script that holds it.
        story=json.dumps(story, ensure_ascii=False).replace("<", r"\u003c"),
    )


def _trimmed(svg: str) -> str:
    """SVG without its preamble, its comments, and what the page's style says once for all text."""
    repeated = f' xml:space="preserve"| font-family="{style.FONT}"'
    svg = re.sub(r"<!--.*?-->\r?\n", "", svg[svg.index("<svg") :])
    return TAG.sub(lambda tag: re.sub(repeated, "", tag[0]), svg)


def _scene(scene: Scene) -> dict[str, Any]:
    shares = {
        _html(symbol): [_html(added), _html(total), fraction if math.isfinite(fraction) else 1]
        for symbol, (added, total, fraction) in scene.shares.items()
    }
    return {
        "title": _html(scene.title),
        "boxes": scene.boxes,
        "isBackward": scene.is_backward,
        "equations": [_html(each) for each in scene.equations],
        "numbers": [[_html(name), _html(number)] for name, number in scene.numbers],
        "shares": [[symbol, *share] for symbol, share in shares.items()],
    }


def _html(markup: Markup) -> str:
    """Graphviz's markup as HTML. Of a font only the colour is kept, and an unknown tag is text."""

    def converted(part: str) -> str:
        if PLAIN_TAG.fullmatch(part):
            return part.lower()
        if part == "</FONT>":
            return "</span>"
        if part.startswith("<FONT"):
            colour = re.search(r' COLOR="(#?\w+)"', part)
            return f'<span class="tinted" style="--tint: {colour[1]}">' if colour else "<span>"
        return html.escape(html.unescape(part.replace("\\\\", "\\")))

    return "".join(map(converted, TAG.split(markup)))
