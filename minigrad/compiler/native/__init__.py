"""A loop as generated C: any step, as nests of loops over arrays.

lowering     leaves few kinds of operation: a matrix product is a multiplication and a sum
tasks        says what each reads and writes, through `views` of memory, and in which order
fusion       groups the tasks into nests that hand values on in registers
writer       writes the loop's C, with `nests`, `expressions` and `products`
toolchain    builds and caches it
kernel       calls it, on the arrays that `execute` gets ready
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
