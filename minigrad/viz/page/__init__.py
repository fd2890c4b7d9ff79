"""The page that steps through a picture. Each scene is one line of the derivation, worked out.

scenes     what a scene says, and a line with its numbers put in
boxes      the boxes that show each variable at each step
derived    the scenes of a derivation; `circuits` has them for any step t, on a circuit's wires
recorded   the scenes of a graph that has no derivation: one for each box
story      which of those a picture gets
lighting   what each scene lights, and in which one each number of the picture appears
document   all that as one HTML file; page.js does the stepping
"""
