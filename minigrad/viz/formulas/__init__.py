"""From a recorded graph to lines of terms, for pictures and for equations alike.

stages      which values of a model matter: its inputs, its heads, its named tensors
variables   a variable for each of those, and for each state and weight; `names` calls them
pieces      the elements of a node that a variable stands for at one step
reading     one operation at one step, as a term
lines       the terms of all the steps as one line: h_t = …
inlining    from a line for each operation to the lines that a person would write
blocks      a symbol for each gate's block of a packed weight
boxes       the short formulas in a picture's boxes
"""
