"""The HTML page that steps through a picture. Each *scene* works out one line of the derivation.

Start with story.py, and then read scenes.py and derived.py.

story      chooses which kind of scenes a picture gets
scenes     what a scene says, and a line with its numbers put in
derived    the scenes of a derivation; `circuits` has them for any step t, on a circuit's wires
recorded   the scenes of a graph that has no derivation: one for each box
boxes      finds the boxes that show a variable at a step
lighting   what each scene lights, and the scene in which each number of the picture appears
document   writes all that as one HTML file, in which page.js does the stepping
"""
