"""Reading a recorded graph as runs through time. It knows no cell, and draws nothing.

A run is one pass along a sequence, such as one direction of one layer. Start with recording.py, and
then read loops.py and arrays.py.

recording      the explicit graph behind a tensor, and its gradients
loops          `Loop`: the steps, states and inputs of one run
arrays         the arrays that `history` gives
contributions  a weight's gradient as a sum over the steps
joining        which scans, calls of a cell and `timestep` blocks make one run
marked         finds the states and inputs of a hand-written loop
twins          which operations of such a loop do the same work in different steps
elements       follows single elements through slices, stacks and reshapes
timeline       the step that each element belongs to; `first_reads` finds it for inputs
side_inputs    the data that only a layer after the runs reads
abridged       a recording that expands only a few steps of each long compiled scan
nonfinite      `explain_nan`
"""
