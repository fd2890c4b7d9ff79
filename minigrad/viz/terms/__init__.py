"""The formulas that pictures and equations are written in: how to build, derive and print them.

A term is a formula for one element of an array, with indices: Σ_j W[i, j] h[t − 1, j]. Products of
any rank, slices and transposes therefore need no rules of their own. Read the files in this order:

indices       an index, and a subscript such as t − 1 or 4 k + j
terms         the kinds of term, and the variables and lines (equations) that use them
algebra       building terms in simplified form
derivatives   the chain rule on a term
textbook      rewriting cross-entropies as textbooks write them
symbols       signs and numbers as plain text, Graphviz markup and LaTeX
counting      writing steps and positions, such as T − 1
frames        choosing which indices matrix notation leaves unwritten
naming        writing a variable's symbol, with its step and its slices
notation      writing a whole term in matrix notation
code          writing a term as NumPy source, which is also how it is evaluated
"""
