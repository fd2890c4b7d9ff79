"""Pictures and plots of a recorded graph, which `runs` has read. They know no cell.

drawing   `draw`: a `model` of boxes and arrows is laid out by one of the `views`, for `render`
plots     `history`, whose runs can plot themselves with Matplotlib
"""

from .drawing import draw
from .plots import RunHistory, history
from .render.picture import Picture

__all__ = ["Picture", "RunHistory", "draw", "history"]
