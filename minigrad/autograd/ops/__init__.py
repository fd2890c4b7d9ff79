"""The operations. Each primitive is declared once, with its rules, in the file for its kind.

Start with elementwise.py, then products.py and reductions.py. What a file lists in `__all__` is
public. A name in capitals, such as MATMUL, is the primitive behind the function of that name.
"""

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
    floor_divide,
    identity,
    invert,
    remainder,
)
from .indexing import INDEX, SCATTER, getitem
from .linalg import *
from .products import *
from .products import AFFINE, MATMUL
from .reductions import *
from .reductions import MAX, MIN, SUM, all, any
from .shapes import *
from .shapes import BROADCAST_TO, CONCATENATE, RESHAPE, STACK, TRANSPOSE
