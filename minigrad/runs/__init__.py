"""Reading a recorded graph as runs through time. It knows no cell, and draws nothing."""
