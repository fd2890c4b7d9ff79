"""Reading a recorded graph as runs through time. It knows no cell, and draws nothing.

recording   the explicit graph behind a tensor, and its gradients
abridged    the same with a few steps for each compiled scan, which is enough for most arrays
joining     which scans, calls of a cell and `timestep` blocks make one run
loops       a run's steps, states and inputs; `marked` finds them in a hand-written loop
twins       which operations of a hand-written loop do the same in different steps
elements    where each element of a value came from
timeline    which step each element belongs to, with `first_reads`; which runs share a sequence
arrays      what `history` gives, with `contributions` for a weight's gradient term by term
nonfinite   `explain_nan`
"""
