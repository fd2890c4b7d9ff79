"""Tracing: running code once, and keeping its operations as a program that holds no data.

The compiler works on these programs. Read the files in this order:

sizes      axis lengths that a program leaves open until it runs
ir         the intermediate representation: `Var` for a value, and `Loop` for a step
tracer     runs one step of a scan as usual, and writes down its operations
replay     goes the other way, from a trace to the nodes of an explicit graph
loops      a whole compiled loop as one node of the graph, which can be expanded to its steps
functions  traces a whole function, with `arrays` for its NumPy arguments and `numbers` for floats
"""
