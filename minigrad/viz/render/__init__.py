"""Colours and fonts, and running Graphviz."""
