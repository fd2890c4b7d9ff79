"""The script that runs Graphviz: `worker.py format *sys.path`, from stdin to stdout.

Graphviz is C code that writes its complaints to stderr, is not thread-safe and can crash, so it
runs in a process of its own. The pygraphviz wheel carries it; without that, a `dot` program serves.
Several graphs, and their outputs, are parted by zero bytes.
"""

import ctypes
import shutil
import subprocess
import sys
from contextlib import suppress

NO_GRAPHVIZ = 69  # an exit status that no crash gives; on Windows, abort() gives 3


def without_a_font(characters: set[str], library: str) -> list[str]:
    """The characters that Pango, which sets Graphviz's text, would draw as boxes."""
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


def with_pygraphviz(sources: list[str], format: str) -> list[bytes]:
    import pygraphviz

    graphs = [pygraphviz.AGraph(string=each) for each in sources]
    files = [g.draw(format=format, prog=g.graph_attr.get("layout") or "dot") for g in graphs]
    if format in ("png", "pdf"):
        with suppress(AttributeError):  # not every build of Graphviz lets us reach Pango
            shown = {each for each in "".join(sources) if not each.isspace()}
            if missing := without_a_font(shown, pygraphviz._graphviz.__file__):
                sys.stderr.buffer.write(f"\nNo font has {' '.join(missing)}\n".encode())
    return files


def with_dot(dot: str, source: str, format: str) -> bytes:
    # With this setting, Graphviz 2.42 puts results below their operands. It is not essential.
    source = source.replace("TBbalance=min", "")
    done = subprocess.run([dot, f"-T{format}"], input=source.encode(), stdout=subprocess.PIPE)
    if done.returncode:
        sys.exit(done.returncode)
    return done.stdout


if __name__ == "__main__":
    format, sys.path[:] = sys.argv[1], sys.argv[2:]
    sources = sys.stdin.buffer.read().decode().split("\0")
    try:
        files = with_pygraphviz(sources, format)
    except ImportError as error:
        if not (dot := shutil.which("dot")):
            print(error, file=sys.stderr)
            sys.exit(NO_GRAPHVIZ)
        files = [with_dot(dot, each, format) for each in sources]
    sys.stdout.buffer.write(b"\0".join(files))
