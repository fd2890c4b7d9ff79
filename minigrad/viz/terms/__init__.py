"""The one language of formulas, in which pictures, pages and equations are all written.

A term is a formula for one element, with indices: Σ_j W[i, j] h[t − 1, j]. So products of any rank,
slices, transposes and heads need no rules of their own. Start with terms.py.

indices       an index, and a subscript such as t − 1 or 4 k + j
terms         the kinds of term, and the variables and lines that they speak of
algebra       the tidying that a person does while writing
textbook      cross-entropies as textbooks have them
derivatives   the chain rule on a term
counting      steps and positions in words
frames        which indices a formula leaves unwritten
symbols       signs and numbers as text, as a picture's markup and as LaTeX
naming        a variable's symbol, with its step and its slices
notation      terms in matrix notation, in any of those three styles
code          terms as NumPy, which is also how they are evaluated
"""
