"""Seeing a recorded graph: pictures, and values and gradients through time. Knows no cell.

recording, loops     the explicit graph, its gradients, and its runs step by step
histories, plots     `history`, and its Matplotlib figures
elements, timeline   where each element of a value came from, and which step it belongs to
stages, outline      the boxes and arrows of the steps and folded views; `captions` is their text
operations           those of the ops view; `formulas` is their text
placing, grid        rows and columns, and arrows routed between them
steps_view, ops_view the DOT; `style` is its labels and colours, and `names` its weights' symbols
drawing, picture     `draw`, with its `choices`; running Graphviz, and saving
"""

from .drawing import draw
from .plots import RunHistory, history
from .render.picture import Picture

__all__ = ["Picture", "RunHistory", "draw", "history"]
