"""The step stage as generated C.

`rows` says which operations C can do, `fusion` groups them into loops, `writer` spells those out,
`toolchain` builds and caches the result, and `kernel` calls it.
"""

from .kernel import build
from .rows import Unavailable
from .toolchain import settings

__all__ = ["Unavailable", "build", "settings"]
