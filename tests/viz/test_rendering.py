"""A picture reads the same in every browser, with few fonts, at any size and on any background."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from fontTools.ttLib import TTFont  # comes with Matplotlib, as does PIL
from graphviz import Digraph
from PIL import Image

import minigrad as mg
from minigrad import nn
from minigrad.viz.diagram.labels import Label
from minigrad.viz.render import style
from tests.cases import enough

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
needs_fontconfig = pytest.mark.skipif(sys.platform != "linux", reason="needs Fontconfig")

SVG = "{http://www.w3.org/2000/svg}"
VIEWS = ["steps", "ops", "folded"]


def gru(view="steps"):
    mg.manual_seed(0)
    return mg.draw(nn.GRU(2, 3)(mg.randn(2, 1, 2))[0].sum(), view)


def named(name):
    return mg.draw(mg.ones(2, requires_grad=True, name=name).sum())


@pytest.mark.parametrize("view", VIEWS)
def test_each_line_of_an_svg_is_one_centred_text(view):
    picture = gru(view)
    svg = picture._repr_svg_()
    texts = list(ElementTree.fromstring(svg).iter(f"{SVG}text"))
    assert {each.get("text-anchor") for each in texts} == {"middle"}
    assert any("Whh" in "".join(each.itertext()) for each in texts)
    assert "baseline-shift" not in svg and "\u200b" not in svg
    assert "<SUB>" in picture.digraph.source


def test_a_subscript_is_lowered_and_the_line_goes_on_as_before():
    graph = Digraph()
    graph.node("a", f"<{style.table(['<B>h</B><SUB>0</SUB> = x'])}>")
    (text,) = ElementTree.fromstring(mg.Picture(graph)._repr_svg_()).iter(f"{SVG}text")
    subscript, rest = text
    assert list(text.itertext()) == ["h", "0", " = x"]
    assert float(subscript.get("dy")) == -float(rest.get("dy")) > 0
    assert float(subscript.get("font-size")) < float(rest.get("font-size"))
    assert (text.get("font-weight"), rest.get("font-weight")) == ("bold", "normal")


MEASURE = """<script>onload = () => {
const all = (selector) => [...document.querySelectorAll(selector)];
const offCentre = all(".node text").map((text) => {
    const [line, box] = [text.getBBox(), text.parentNode.querySelector("path").getBBox()];
    return line.x + line.width / 2 - box.x - box.width / 2;
});
const sizes = all("img").map((image) => [image.clientWidth, image.clientHeight]);
document.body.textContent = JSON.stringify({offCentre, sizes});
}</script>"""


def test_a_browser_fits_pictures_to_the_cell_and_centres_lines_in_another_font(chromium, tmp_path):
    shown = gru("ops")._repr_mimebundle_(include=None, exclude=None)
    image, svg = shown["text/html"], shown["image/svg+xml"].replace(style.FONT, "serif")
    cells = "".join(f'<div style="width: {width}px">{image}</div>' for width in (400, 9000))
    page = tmp_path / "page.html"
    page.write_text(f'<meta charset="utf-8">{cells}{svg}{MEASURE}', "utf-8")
    flags = (
        "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
        "--disable-component-update --disable-sync --dump-dom"
    )
    flags += " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [chromium, *flags.split(), f"--user-data-dir={tmp_path / 'profile'}", page.as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120).stdout
    seen = json.loads(re.search("<body>(.*)</body>", dom)[1])
    pixels = np.array(re.search(r'width="(\d+)pt" height="(\d+)pt"', svg).groups(), float) * 4 / 3
    assert np.allclose(seen["sizes"], [pixels * 400 / pixels[0], pixels], atol=1)
    assert np.abs(seen["offCentre"]).max() < 2


@pytest.fixture
def fonts(tmp_path, monkeypatch):
    """The system's only folder of fonts, which is empty."""
    pytest.importorskip("pygraphviz", reason="only pygraphviz tells which characters lack a font")
    folder, settings = tmp_path / "fonts", tmp_path / "fonts & more.conf"
    folder.mkdir()
    settings.write_text(f"<fontconfig><dir>{folder}</dir></fontconfig>", "utf-8")
    monkeypatch.setenv("FONTCONFIG_FILE", str(settings))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return folder


@needs_fontconfig
def test_matplotlib_lends_its_font_to_a_system_without_any(fonts, tmp_path, monkeypatch):
    picture = named("δ‖⊙✂⋯①ᵀ")
    picture.save(tmp_path / "a.pdf")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.warns(UserWarning, match="δ.*fonts-dejavu-core"):
        picture.save(tmp_path / "a.pdf")


@enough(suffix=["png"])
@needs_fontconfig
@pytest.mark.parametrize("suffix", ["png", "pdf"])
def test_a_warning_names_just_the_characters_that_no_font_has(suffix, fonts, tmp_path):
    font = TTFont(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSerif.ttf"))
    for table in font["cmap"].tables:
        if table.isUnicode():
            table.cmap[ord("隠")] = "A"
    font.save(fonts / "one_kanji.ttf")
    with pytest.warns(UserWarning, match="No installed font has れ, so.*fonts-noto-cjk") as caught:
        named("é隠れ").save(tmp_path / f"a.{suffix}")
    assert caught[0].filename == __file__ and (tmp_path / f"a.{suffix}").stat().st_size
    named("é隠").save(tmp_path / f"a.{suffix}")
    named("é隠れ").save(tmp_path / "a.svg")


def test_a_png_is_not_shrunk_without_a_word(tmp_path):
    graph = Digraph(node_attr={"shape": "box", "width": "100", "height": "0.1", "label": ""})
    graph.node("wide")
    picture = mg.Picture(graph)
    picture.save(tmp_path / "a.png")
    graph.attr(dpi="655")  # twice the limit
    with pytest.warns(UserWarning, match=r"shrunk to 50% .*\.svg or \.pdf"):
        picture.save(tmp_path / "a.png")
    picture.save(tmp_path / "a.pdf")


@enough(view=["folded"])
@pytest.mark.parametrize("view", VIEWS)
def test_on_a_transparent_background_all_text_lies_on_something(view, tmp_path):
    picture = gru(view)
    picture.digraph.attr(bgcolor="transparent", dpi="72")
    picture.save(tmp_path / "a.png")
    opacity = np.array(Image.open(tmp_path / "a.png"))[..., 3]
    svg = picture._repr_svg_()
    left, top = map(float, re.search(r"translate\((\S+) (\S+)\)", svg).groups())
    for text in ElementTree.fromstring(svg).iter(f"{SVG}text"):
        x, y = round(left + float(text.get("x"))), round(top + float(text.get("y")))
        assert text.text.isspace() or opacity[y - 6 : y, x - 3 : x + 3].min() == 255, text.text


def test_arrows_show_on_black_and_on_white():
    for colour in set(re.findall('<path fill="none" stroke="#(.*?)"', gru()._repr_svg_())):
        luminance = (np.array([*bytes.fromhex(colour)]) / 255) ** 2.2 @ [0.2126, 0.7152, 0.0722]
        assert min((luminance + 0.05) / 0.05, 1.05 / (luminance + 0.05)) > 3  # WCAG's contrast


def test_the_colour_bar_keeps_its_size_under_a_long_title():
    def bar(title):
        legend = style.Scale([Label("h", gradient=lambda: np.ones(2))]).legend("norm")
        svg = mg.Picture(style.page("steps", [title], legend, []))._repr_svg_()
        return np.ptp([float(x) for x in re.findall('fill="#f.*? points="(.*?),', svg)])

    assert bar("long " * 40) == pytest.approx(bar("short"), abs=0.1)
