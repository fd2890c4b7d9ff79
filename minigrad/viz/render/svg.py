"""Making Graphviz's SVG read the same in every browser.

A line of text is made of *runs*, each in one style. Graphviz gives every run its own position, so
in any other font they overlap or leave gaps. It also lowers subscripts with `baseline-shift`, which
Firefox ignores. Here each line becomes one centred <text>, whose runs the browser sets in turn.
"""

import re

END = "\u200b"  # an invisible last run, whose position tells where its line ends
RUN = re.compile(r"<text ([^>]*)>([^<]*)</text>")
LINE = re.compile(
    r'<text [^>]* y="([^"]*)"[^<]*</text>\s*'  # a run,
    r'(<text [^>]* y="\1"[^<]*</text>\s*)*?'  # more at the same height,
    rf"<text [^>]*>{END}</text>"  # and the end
)
SHIFTS = {"sub": 0.2, "super": -0.35}  # downwards, in font sizes


def mark_line_ends(source: str) -> str:
    """DOT with END after the last character of each table cell and each label."""
    closing = "(?:</(?:FONT|SUB|SUP|B|I)>)"
    last_character = rf"[^>\s] *(?={closing}*</TD>|{closing}+>)"
    return re.sub(last_character, rf'\g<0><FONT POINT-SIZE="1">{END}</FONT>', source)


def join_lines(svg: str) -> str:
    return LINE.sub(_joined, svg)


def _joined(line: re.Match[str]) -> str:
    runs = [(dict(re.findall(r'(\S+)="(.*?)"', tag)), words) for tag, words in RUN.findall(line[0])]
    (first, content), *others, (end, _) = runs
    depth = 0.0
    for look, words in others:
        size, shift = float(look["font-size"]), SHIFTS.get(look.pop("baseline-shift", ""), 0)
        del look["x"], look["y"], look["text-anchor"]
        look = {"font-weight": "normal", "font-style": "normal", "fill": "black"} | look
        look["font-size"] = f"{0.8 * size if shift else size:g}"
        look["dy"] = f"{shift * size - depth:g}"  # It counts from the baseline of the run before.
        depth = shift * size
        content += _element("tspan", look, words)
    middle = (float(first["x"]) + float(end["x"])) / 2
    return _element("text", first | {"x": f"{middle:.2f}", "text-anchor": "middle"}, content)


def _element(tag: str, attributes: dict[str, str], content: str) -> str:
    listed = " ".join(f'{name}="{value}"' for name, value in attributes.items())
    return f"<{tag} {listed}>{content}</{tag}>"
