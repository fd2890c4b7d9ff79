"""Pictures, equations and plots of a recorded graph, which `runs` has read. They know no cell.

terms       the one language of formulas, with its printers
formulas    from a graph to lines in that language, with one name for each tensor
equations   `equations`: those lines, and the chain rule on them
diagram     what a picture says; `layout` places it, one of the `views` joins the two, and
            `render` paints it. Start with drawing.py
page        a picture as an HTML file that steps through the equations
plots       `history`, whose runs can plot themselves with Matplotlib
"""

from .drawing import draw
from .plots import RunHistory, history
from .render.picture import Picture

__all__ = ["Picture", "RunHistory", "draw", "history"]
