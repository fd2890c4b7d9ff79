"""The native backend, which writes any step as nests of loops in C, and builds and runs that.

Where the rows of the batch never mix, threads share them out, and a few rows (a "tile") go through
all of time together, so that their states stay in the cache. Read the files in this order:

lowering            leaves few kinds of operation: a product is a multiplication and a sum
views               says where a value is in memory, by its strides
tasks               says what each operation reads and writes, and in which order it loops
product_axes        recognises the sums that are worth a call of the matrix product
fusion              groups the tasks into nests that pass values on in registers
expressions, nests  write the C for one value and for one nest, using vector.h
products            writes the calls of the blocked matrix product in products.c
writer              writes the loop over time, using loop.h
toolchain, threads  build and cache the C, and run jobs in parallel
kernel, execute     call the C function, on arrays that are made ready for it
"""

from .execute import build
from .toolchain import Unavailable, announced_if_slow, is_in_use, settings, warn_if_build_failed

__all__ = [
    "Unavailable",
    "announced_if_slow",
    "build",
    "is_in_use",
    "settings",
    "warn_if_build_failed",
]
