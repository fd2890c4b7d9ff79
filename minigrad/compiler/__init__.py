"""From a traced step to NumPy or C. The compiler knows no cell and no derivative.

It is the top storey: nothing imports it but minigrad/__init__.py, and the library reaches it
through backends.py. Start at scanning.py. docs/compiling.md says what each file does.
"""

from .. import backends
from ..backends import CompileError
from . import fused
from .program import Program
from .scan_call import programs
from .scanning import compiled_scan

__all__ = ["CompileError", "Program", "programs"]


class _OpenDoor(backends.Door):
    is_open = True
    scan = staticmethod(compiled_scan)
    by_rows = staticmethod(fused.by_rows)
    elementwise = staticmethod(fused.elementwise)


backends.door = _OpenDoor()
