"""Layers, cells and losses.

Start with cells.py, which has the RNN, LSTM and GRU as their equations. recurrent.py makes a layer
of any cell, module.py is the base class of all layers, and functional.py has the losses.
"""

import typing as _typing

from ..autograd import hints as _hints
from . import functional, init, utils
from .cell import Cell
from .cells import GRUCell, LSTMCell, RNNCell
from .containers import ModuleList, Sequential
from .convolution import Conv1d
from .layers import Dropout, Embedding, LayerNorm, Linear, LockedDropout, ReLU, RMSNorm, Tanh
from .module import Module, Parameter
from .recurrent import GRU, LSTM, RNN, Recurrent

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "Cell",
    "Conv1d",
    "Dropout",
    "Embedding",
    "GRUCell",
    "LSTMCell",
    "LayerNorm",
    "Linear",
    "LockedDropout",
    "Module",
    "ModuleList",
    "Parameter",
    "RMSNorm",
    "RNNCell",
    "ReLU",
    "Recurrent",
    "Sequential",
    "Tanh",
    "functional",
    "init",
    "utils",
]

if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        _hints.refuse("nn", name, f"module {__name__!r}")
