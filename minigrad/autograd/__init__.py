"""Tensors with reverse-mode differentiation.

The whole idea is in five files: primitive, graph, tensor, backward and mode. Read them in that
order, with ops/elementwise.py for some primitives. Each other file has one concern, and can wait.
"""

from . import backward, ops
from .tensor import Tensor, apply

__all__ = ["Tensor", "apply", "backward", "ops"]
