"""`mg.equations`: a model's forward pass and its BPTT, derived from its graph.

It builds on `viz/terms` and `viz/formulas`. Read the files in this order:

sheet        `equations` and `Equations`, which users call
sample       a short run of a cell, so that a cell alone has a graph too
forward      the lines of the forward pass
backward     the chain rule on those lines, which is BPTT itself
schedule     ordering the lines, and gathering them into loops over t
derivation   forward, backward and schedule together
wording      the headings and rows of the printed page
notes        the sentences under that page
program      the derivation as NumPy source
values       running that source to get the numbers of each line
marking      `check`, which compares a reader's numbers with those
"""
