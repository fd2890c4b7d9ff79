"""A step as a program: its operations, with shapes and dtypes but no numbers.

Equations, circuits and the compiler all start here. Read the files in this order:

ir        the one form of a program, made of `Var`s; `sizes` has the lengths that it may leave open
tracer    runs a step as usual, and writes down what it does in that form
replay    goes the other way, from that form to the nodes of an explicit graph
loops     a whole loop as one operation, which can be expanded to its steps
"""
