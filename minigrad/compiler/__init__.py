"""One traced step -> a scheduled program -> NumPy or C. The compiler knows no cell.

`tracing` records a step, `derive` gets its backward step from the engine's rules, `simplify` and
`schedule` move work out of the loop, and a backend generates the loop that `execute` runs.
`scanning` puts the result on the graph as one node.
"""

from .program import Program
from .scanning import programs
from .symbol import CompileError

__all__ = ["CompileError", "Program", "programs"]
