"""The views of `draw`. Each makes a `Diagram`, by having `layout` place what `diagram` says.

Start with cell.py, which is the shortest.

cell   one step as a circuit
steps  the network unrolled or folded; `table` is the table of contributions under a small one
ops    every operation, in one frame for each step
"""
