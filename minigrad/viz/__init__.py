"""Pictures, equations and plots of a recorded graph, which `runs` has read. They know no cell.

Start with drawing.py, which has `draw` and calls on the folders in turn.

terms       the one language of formulas, with its printers
formulas    turns a graph into lines in that language, with one name for each tensor
equations   `equations`: those lines, and the chain rule applied to them
diagram     what a picture says: its boxes, its arrows and their text
layout      where the boxes and arrows go
views       one function for each view, which joins `diagram` and `layout`
render      paints a diagram with Graphviz, and saves it
page        a picture as an HTML file that steps through the equations
plots       `history`, whose runs can plot themselves with Matplotlib
"""

from .drawing import draw
from .plots import RunHistory, history
from .render.picture import Picture

__all__ = ["Picture", "RunHistory", "draw", "history"]
