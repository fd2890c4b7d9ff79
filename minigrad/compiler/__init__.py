"""The compiler, which turns a traced step or function into NumPy calls or C.

Use it through `mg.compile`, `Module.compile` or `mg.scan(backend=...)`; `programs` shows what ran.
It knows no cell and no derivative. The library reaches it only through backends.py, so everything
else works without this folder. Read minigrad/tracing first, and then these files in order.

A scan:
  scanning, declining              trace the first step, and decide whether it can be compiled
  guard, introspection, snapshot   watch all that the code can reach, for changes
  program, patterns                find or build the program, with its sizes left open
  derive, saving                   derive the backward loop, and choose what to save for it
  simplify, totals                 drop needless work, and take sums over time early
  executable, listing              what a backend must provide
  numpy_backend, native            the two backends
  running, draws, memory           run the loops over a sequence
  scan_call, series                put the scan on the graph, and serve `history`

A whole function:
  compiled, functions              trace a call, or reuse the trace of an earlier one
  signatures, slots                look up the cached traces by the call's arguments
  entries, results                 check that a trace still holds, and repeat its call
  function_program                 runs the passes below, and derives the backward pass
  lookups, rows, regions           speed up the work around the scans
  training, per_weight             turn `backward`, clipping and the optimiser into operations
  runner, tape                     run the operations
  function_call                    puts the call on the graph
  shortcuts                        compiles minigrad's own layers, loss and optimisers this way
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

# Layers that users pickled with version 0.2.0 look for `LastTraces` under this name.
sys.modules[f"{__name__}.remembering"] = slots
