"""What a picture says: its boxes, its arrows and their text. Nothing here has a position yet.

diagram         a picture as plain data, which every view makes
outline         the steps view's rows and columns; `cells` frames states, `wiring` finds arrows
captions        its text; `contributions` is the table under it
operations      the boxes and arrows of the ops view; `titles` is their text
circuit, parts  the gates and operations of the cell view
choices         which steps to show; `abridging` shortens whatever is long
labels          what a box or an arrow says, and how much room that takes
"""
