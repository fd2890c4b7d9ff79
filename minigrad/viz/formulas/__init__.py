"""Turning a recorded graph into lines such as h_t = tanh(u_t), for pictures and for equations.

The lines are made of the terms in `viz/terms`. Read the files in this order:

stages      which values of a model matter: its inputs, its layers' results, its named tensors
pieces      the elements of a node that a variable stands for at one step
names       choosing a different symbol for each tensor
variables   a variable for each stage, state and weight
reading     reading one operation at one step as a term
lines       merging the terms of all the steps into one line with a t in it
inlining    from a line for each operation to the lines that a person would write
blocks      a symbol for each gate's block of a packed weight
boxes       the short formulas in a picture's boxes
"""
