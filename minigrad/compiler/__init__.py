"""One traced step -> a program -> passes -> NumPy or C. The compiler knows no cell.

ir                        the program form; read it first
scanning, node            the way in; a compiled scan as one primitive of the graph
tracing, purity, opaque   from a user's step to a `Loop`, and whether one trace will do
derive                    the backward loop, from the engine's own rules
simplify, totals          passes from one `Loop` to a cheaper one
schedule, batching        the pass that moves work out of the loop
numpy_backend, native     generate the loop that is left, which `execute` runs
program, listing, replay  the cache; a program as text; the explicit graph again
"""

from .node import programs
from .program import Program
from .symbol import CompileError

__all__ = ["CompileError", "Program", "programs"]
