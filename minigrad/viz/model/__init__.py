"""What a picture says: its boxes, its arrows and their text.

diagram         a picture as plain data, which every view makes
stages, cells   which values get a box in the steps view
wiring          which boxes each box is computed from
outline         those boxes and arrows in rows and columns; `captions` is their text
operations      the boxes and arrows of the ops view
circuit, parts  the gates and operations of the cell view
choices         which steps to show; `abridging` shortens whatever is long
labels, names   text, and weights' symbols
formulas        operations as equations; `abridged` shortens them for the steps view
"""
