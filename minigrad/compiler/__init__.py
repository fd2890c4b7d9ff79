"""From a traced function or step to NumPy or C. The compiler knows no cell and no derivative.

It is the top layer: nothing imports it but minigrad/__init__.py, and the library reaches it through
backends.py. Read scanning.py first, and then functions.py. docs/compiling.md lists the files.
"""

import sys

from .. import backends
from ..backends import CompileError
from . import shortcuts, slots
from .compiled import Compiled
from .program import Program
from .scan_call import programs
from .scanning import compiled_scan

__all__ = ["CompileError", "Program", "programs"]


class _OpenDoor(backends.Door):
    is_open = True
    function = staticmethod(Compiled)
    scan = staticmethod(compiled_scan)
    layer = staticmethod(shortcuts.layer)
    shortcut = staticmethod(shortcuts.shortcut)


backends.door = _OpenDoor()

# Layers that were pickled with an earlier release look for `LastTraces` under this name.
sys.modules[f"{__name__}.remembering"] = slots
