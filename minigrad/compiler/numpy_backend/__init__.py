"""A loop as NumPy calls: as few as can be, each on as many steps as can be.

`schedule` moves work out of the loop, with `batching` and `totals`; `kernel` generates the step
that is left, and `execute` runs the stages.
"""

from ...tracing.ir import Loop
from ..totals import with_totals
from .execute import NumpyLoop
from .kernel import NumpyKernel, prefers_outside, suited_to_numpy
from .schedule import schedule
from .totals import own_total


def build(loop: Loop, results: int = 0) -> NumpyLoop:
    scheduled = schedule(suited_to_numpy(with_totals(loop, own_total)), prefers_outside)
    return NumpyLoop(scheduled, NumpyKernel(scheduled.step), results)
