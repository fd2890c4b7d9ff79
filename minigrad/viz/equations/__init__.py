"""A cell's equations, forward and backward, from the primitives' own rules.

step        one step of a cell or of a run, as a graph
columns     that graph again for one sequence, in `matrices`: numbers, columns and matrices
derivation  the reverse sweep on it, and which results get a line; `symbols` names them
terms       each line as tidy algebra; `algebra` makes it from the graph
notation    terms as plain text, as labels and as LaTeX; `code` writes them as NumPy
sheet       `equations`, which puts all that on one page
"""
