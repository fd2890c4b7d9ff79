"""minigrad: write a cell as its equations, and see every gradient through time."""

from . import compiler, nn, optim
from .autograd.backward import grad
from .autograd.creation import (
    get_rng_state,
    manual_seed,
    ones,
    ones_like,
    rand,
    randn,
    set_rng_state,
    tensor,
    zeros,
    zeros_like,
)
from .autograd.custom import primitive
from .autograd.gradcheck import gradcheck
from .autograd.mode import no_grad
from .autograd.nested import detach
from .autograd.ops import elementwise, products, reductions, shapes
from .autograd.ops.elementwise import *
from .autograd.ops.products import *
from .autograd.ops.reductions import *
from .autograd.ops.shapes import *
from .autograd.tensor import Tensor
from .nn.truncation import truncated
from .recurrence import scan, timestep
from .serialization import load, save
from .viz import Picture, draw, history

# fmt: off
__all__ = [
    "Picture", "Tensor", "compiler", "detach", "draw", "get_rng_state", "grad", "gradcheck",
    "history", "load", "manual_seed", "nn", "no_grad", "ones", "ones_like", "optim", "primitive",
    "rand", "randn", "save", "scan", "set_rng_state", "tensor", "timestep", "truncated", "zeros",
    "zeros_like",
]
# fmt: on
__all__ += elementwise.__all__ + products.__all__ + reductions.__all__ + shapes.__all__
del elementwise, products, reductions, shapes
