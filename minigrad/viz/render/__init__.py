"""Turning a diagram into a file with Graphviz. Start with painter.py.

painter  turns a diagram into a Graphviz graph, with the fonts and colours of `style`
picture  `Picture`, which saves that graph; it runs Graphviz in the process `worker`
svg      mends the text in Graphviz's SVG, so that it reads the same in every browser
"""
