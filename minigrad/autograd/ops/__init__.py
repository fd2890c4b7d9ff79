"""The operations. Each primitive is declared once, with its rules, in the file for its kind.

What a file lists in `__all__` is public. The primitives behind those functions are in capitals.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from .activations import *
from .arranging import *
from .contractions import *
from .cumulative import *
from .declaring import PRIMITIVES
from .elementwise import *
from .elementwise import (
    CARRY,
    WHERE,
    astype,
    bitwise_and,
    bitwise_or,
    detach,
    identity,
    invert,
    remainder,
)
from .indexing import INDEX, SCATTER, getitem
from .numpy_functions import FUNCTIONS, Unsupported
from .products import *
from .products import AFFINE, MATMUL
from .reductions import *
from .reductions import MAX, MIN, SUM
from .shapes import *
from .shapes import BROADCAST_TO, CONCATENATE, RESHAPE, STACK, TRANSPOSE

# What a NumPy ufunc does when it meets a tensor, unless FUNCTIONS has it.
UFUNCS: dict[Any, Callable[..., Any]] = {
    **{
        p.forward: p for p in PRIMITIVES.values() if isinstance(p.forward, np.ufunc) and callable(p)
    },
    np.matmul: matmul,
    np.power: power,
    np.positive: identity,
    np.square: lambda x: x * x,
    np.reciprocal: lambda x: 1 / x,
}
