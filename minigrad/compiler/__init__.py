"""One traced step -> a `Loop` -> passes -> NumPy or C. The compiler knows no cell.

Read ir.py for what a `Loop` is, and then scanning.py, the way in. docs/compiling.md lists the rest.
"""

from .node import programs
from .program import Program
from .symbol import CompileError

__all__ = ["CompileError", "Program", "programs"]
