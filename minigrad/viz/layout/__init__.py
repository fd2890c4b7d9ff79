"""Where boxes and arrows go on the page. Units are points, and y grows upwards.

placing   the level and the column of each slot
grid      the slots' positions, and the routes of the arrows between them
circuit   the positions of a circuit's parts, from its `floorplan` and its `wires`
curves    a route's corners as the curves that are drawn
"""
