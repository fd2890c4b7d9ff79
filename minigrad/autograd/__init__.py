"""Tensors with reverse-mode differentiation. Read tensor, graph, primitive and sweep, in order."""

from . import ops
from .sweep import backward, grad
from .tensor import Tensor

__all__ = ["Tensor", "backward", "grad", "ops"]
