"""What a picture says: its boxes, its arrows and their text. Nothing here has a position."""
