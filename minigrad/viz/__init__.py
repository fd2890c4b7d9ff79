"""Seeing a recorded graph: pictures, and values and gradients through time. Knows no cell.

recording, loops     the explicit graph, its gradients, and its runs step by step
histories, plots     `history`, and its Matplotlib figures
elements, timeline   where each element of a value came from, and which step it belongs to
stages, outline      the boxes and arrows of the steps and folded views
grid, steps_view     where those go on the page, and their DOT
ops_view             every operation, laid out by Graphviz
style, picture       labels and colours; rendering and saving
drawing              `draw`
"""

from .drawing import draw
from .histories import RunHistory, history
from .picture import Picture

__all__ = ["Picture", "RunHistory", "draw", "history"]
