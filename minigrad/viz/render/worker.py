"""The script that runs Graphviz: `worker.py format *sys.path`, from stdin to stdout.

Graphviz is C code that writes its complaints to stderr, is not thread-safe and can crash, so it
runs in a process of its own. The pygraphviz wheel carries it: no `dot` program is needed.
Several graphs, and their outputs, are parted by zero bytes.
"""

import ctypes
import sys
from contextlib import suppress

CANNOT_IMPORT = 3


def without_a_font(characters: set[str], library: str) -> list[str]:
    """Those that Pango, which sets Graphviz's text, would draw as boxes."""
    pango = ctypes.CDLL(library)

    def new(function: str, *arguments: object) -> ctypes.c_void_p:
        getattr(pango, function).restype = ctypes.c_void_p
        return ctypes.c_void_p(getattr(pango, function)(*arguments))

    fonts = new("pango_cairo_font_map_get_default")
    layout = new("pango_layout_new", new("pango_font_map_create_context", fonts))
    missing = []
    for character in sorted(characters):
        pango.pango_layout_set_text(layout, character.encode(), -1)
        if pango.pango_layout_get_unknown_glyphs_count(layout):
            missing.append(character)
    return missing


if __name__ == "__main__":
    format, sys.path[:] = sys.argv[1], sys.argv[2:]
    try:
        import pygraphviz
    except ImportError as error:
        print(error, file=sys.stderr)
        sys.exit(CANNOT_IMPORT)
    source = sys.stdin.buffer.read().decode()
    graphs = [pygraphviz.AGraph(string=each) for each in source.split("\0")]
    files = [g.draw(format=format, prog=g.graph_attr.get("layout") or "dot") for g in graphs]
    sys.stdout.buffer.write(b"\0".join(files))
    if format in ("png", "pdf"):
        with suppress(AttributeError):  # not every build of Graphviz lets us reach Pango
            shown = {each for each in source if not each.isspace()}
            if missing := without_a_font(shown, pygraphviz._graphviz.__file__):
                sys.stderr.buffer.write(f"\nNo font has {' '.join(missing)}\n".encode())
