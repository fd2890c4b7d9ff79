"""minigrad: write a cell as its equations, and see every gradient through time.

This file only gathers the public names. To learn how autograd works, start with autograd/core.py.
Then read recurrence/unrolling.py for the loop through time, and nn/cells.py for the RNN, LSTM and
GRU. The folders tracing, runs, viz and compiler build on those to draw a model and to speed it up.
"""

import importlib.util as _importlib
import typing as _typing

from . import nn as nn, optim as optim
from .autograd import hints as _hints
from .autograd.creation import (
    arange as arange,
    eye as eye,
    full as full,
    get_rng_state as get_rng_state,
    linspace as linspace,
    manual_seed as manual_seed,
    multinomial as multinomial,
    ones as ones,
    ones_like as ones_like,
    rand as rand,
    randn as randn,
    set_rng_state as set_rng_state,
    tensor as tensor,
    zeros as zeros,
    zeros_like as zeros_like,
)
from .autograd.custom import primitive as primitive
from .autograd.gradcheck import gradcheck as gradcheck
from .autograd.gradients import grad as grad, jacobian as jacobian, jvp as jvp
from .autograd.mode import enable_grad as enable_grad, no_grad as no_grad
from .autograd.nested import detach as detach
from .autograd.ops.activations import *
from .autograd.ops.arranging import *
from .autograd.ops.contractions import *
from .autograd.ops.cumulative import *
from .autograd.ops.elementwise import *
from .autograd.ops.linalg import *
from .autograd.ops.products import *
from .autograd.ops.reductions import *
from .autograd.ops.shapes import *
from .autograd.tensor import Tensor as Tensor
from .backends import compile as compile
from .nn.truncation import truncated as truncated
from .recurrence import scan as scan, timestep as timestep
from .runs.nonfinite import explain_nan as explain_nan
from .serialization import load as load, save as save
from .viz import Picture as Picture, draw as draw, history as history
from .viz.equations.sheet import Equations as Equations, equations as equations

# Nothing depends on the compiler. If its folder is removed, minigrad still works, only slower.
if _typing.TYPE_CHECKING or _importlib.find_spec(".compiler", __name__):
    from . import compiler as compiler

# A type checker cannot read a computed `__all__`, so this one is hidden from it. It knows the
# public names by the `import x as x` and `import *` above.
if not _typing.TYPE_CHECKING:
    __all__ = [name for name in ("compiler", "nn", "optim") if name in globals()]
    __all__ += [name for name, value in dict(globals()).items() if callable(value)]

    def __getattr__(name: str) -> object:
        _hints.refuse("mg", name, f"module {__name__!r}")
