"""Reading a picture back from its DOT."""

import html
import math
import re

import pytest

import minigrad as mg

pygraphviz = pytest.importorskip("pygraphviz", reason="reading a picture back needs pygraphviz")

VIEWS = ["steps", "ops", "folded"]


def lines(label, layers=True):
    """The lines of an HTML label, with a subscript written as in h_3, and a layer as in h_3(1)."""
    label = label if layers else re.sub(r"<SUP>\([^<]*\)</SUP>", "", label or "")
    rows = (label or "").replace("<SUB>", "_").split("</TR>")
    if len(parts := re.split(r" = (?=(?:−?\d[\d.e+-]*|NaN|−?inf)</FONT>)", rows[0])) == 2:
        rows[:1] = parts  # a heading's number counts as the next line
    return [text for row in rows if (text := html.unescape(re.sub("<.*?>", "", row)).strip("<> "))]


class Seen:
    """Boxes are found by their places, so their layers are left out unless `layers` is true."""

    def __init__(self, *args, layers=False, **options):
        self.picture = mg.draw(*args, **options)
        self.source, self.diagram = self.picture.digraph.source, self.picture._diagram
        self.graph = pygraphviz.AGraph(string=self.source)
        self.text = {node: lines(node.attr["label"], layers) for node in self.graph.nodes()}
        self.titles = [text[0] for text in self.text.values() if text]
        self.frames = [
            x for each in self.graph.subgraphs() for x in lines(each.graph_attr["label"])
        ]

    def boxes(self, title):
        """The boxes with a title, or of a module, from the bottom up, then from left to right."""
        found = [node for node, text in self.text.items() if text[:1] == [title]]
        found = found or [node for node, text in self.text.items() if text[1:2] == [title]]
        return sorted(found, key=lambda node: self.at(node)[::-1])

    def at(self, node):
        return tuple(map(float, node.attr["pos"].split(",")))

    def arrows(self, dashed=False):
        return {
            (self.text[edge[0]][0], self.text[edge[1]][0]): "".join(lines(edge.attr["label"])[:1])
            for edge in self.graph.edges()
            if (edge.attr["style"] == "dashed") == dashed
        }

    def norm(self, title):
        """Of a box's gradient, whether that is shown as its norm or as its numbers."""
        line = self.text[self.boxes(title)[0]][-1].replace("−", "-").split(" = ")[-1]
        return math.hypot(*map(float, re.findall(r"-?\d[\d.]*(?:e[+-]\d+)?", line)))
