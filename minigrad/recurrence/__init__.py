"""Loops through time."""

from .scanning import scan
from .stepping import timestep

__all__ = ["scan", "timestep"]
