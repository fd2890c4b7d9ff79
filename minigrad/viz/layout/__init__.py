"""Where boxes and arrows go on the page. Units are points, and y grows upwards.

Start with placing.py and grid.py for an unrolled network, or with circuit.py for the cell view.

placing   the level and the column of each slot
grid      the slots' positions, and the routes of the arrows between them
circuit   the positions of a circuit's parts, from its `floorplan` and its `wires`
curves    turns the corners of a route into the curves that are drawn
"""
