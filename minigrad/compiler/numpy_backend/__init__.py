"""The NumPy backend, which runs a loop in as few NumPy calls as it can.

A call's overhead outweighs a small array's arithmetic, so work that need not wait for the state
leaves the loop, and is done for many steps in one call. Read the files in this order:

batching  rewrites one step's operation for many steps at once
totals    takes sums over time, such as a weight's gradient, in one call
kernel    generates the Python for what has to go step by step
schedule  decides which operations run before, in and after the loop
execute   runs those stages
"""

from ...tracing.ir import Loop
from ..totals import with_totals
from .execute import NumpyLoop
from .kernel import suited_to_numpy
from .schedule import schedule
from .totals import own_total


def build(loop: Loop, results: int = 0) -> NumpyLoop:
    return NumpyLoop(schedule(suited_to_numpy(with_totals(loop, own_total))), results)
