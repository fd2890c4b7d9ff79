"""Tensors with reverse-mode differentiation.

core.py is the whole idea. Read it first, with ops/elementwise.py for some primitives. The other
files make it a library, each with one concern, and tensor.py puts them together.
"""

from . import ops
from .core import apply
from .tensor import Tensor

__all__ = ["Tensor", "apply", "ops"]
