"""Loops through time.

Start with unrolling.py, the loop whose graph makes `backward` BPTT. scanning.py wraps it as
`mg.scan`. The other files add nested states (states.py), padding and resets (padding.py), dropout
masks that last for a sequence (masks.py), and labels for hand-written loops (stepping.py).
"""

from .scanning import scan
from .stepping import timestep

__all__ = ["scan", "timestep"]
