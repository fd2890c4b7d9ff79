"""What a picture says: its boxes, its arrows and their text. Nothing here chooses a position.

Start with diagram.py, and then read outline.py and captions.py for the steps view.

diagram         a picture as plain data, which every view makes
labels          what a box or an arrow says, and how much room that takes
choices         which steps to show; `abridging` shortens whatever is long
outline         the steps view's rows and columns; `cells` groups states, `wiring` finds arrows
captions        the steps view's text; `contributions` fills the table under it
operations      the boxes and arrows of the ops view; `titles` is their text
circuit, parts  the gates and operations of the cell view
"""
