"""A model's equations, forward and backward, from its graph and the primitives' own rules.

sample       a short run of a cell, so that a cell alone has a graph too
forward      the lines of the forward pass
backward     the chain rule on those lines
schedule     lines in an order in which they can be worked out, in loops over t
derivation   those three together
wording      a derivation's rows and headings, and `notes` under them
program      the same as NumPy source; `values` runs it
marking      `check`, which holds a reader's numbers against those
sheet        `equations`, which users call
"""
