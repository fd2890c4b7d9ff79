"""Tensors with reverse-mode differentiation.

core.py is the whole idea. Read it first, and then ops/elementwise.py for some primitives and their
derivatives. The other files make it a library, each with one concern, and tensor.py puts them
together as `mg.Tensor`.
"""

from . import ops
from .core import apply
from .tensor import Tensor

__all__ = ["Tensor", "apply", "ops"]
