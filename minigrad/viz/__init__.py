"""Pictures and plots of a recorded graph, which `runs` has read. They know no cell.

drawing   `draw`: one of the `views` makes a diagram of what the `model` says, placed by `layout`,
          and `render` paints it
plots     `history`, whose runs can plot themselves with Matplotlib
"""

from .drawing import draw
from .plots import RunHistory, history
from .render.picture import Picture

__all__ = ["Picture", "RunHistory", "draw", "history"]
