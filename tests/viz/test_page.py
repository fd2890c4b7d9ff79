"""The HTML page of a picture, in a real browser whose keys are really pressed."""

import json
import os
import select
import shutil
import subprocess
import sys

import pytest
from graphviz import Digraph

import minigrad as mg
from minigrad import nn
from minigrad.viz.diagram.labels import symbol, text
from minigrad.viz.diagram.story import Scene, Share
from minigrad.viz.render import style

FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --force-prefers-reduced-motion "
    "--remote-debugging-pipe"
)
KEYS = {" ": 32, "End": 35, "Home": 36, "ArrowLeft": 37, "ArrowRight": 39, "z": 90}


class Browser:
    """Chromium, which reads commands from file 3 and answers on file 4."""

    def __init__(self, program, folder):
        flags = [
            *FLAGS.split(),
            f"--user-data-dir={folder}",
            *["--no-sandbox"] * (not os.geteuid()),
        ]
        command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 >/dev/null 2>&1', "sh", program, *flags]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        self.process = subprocess.Popen(command, **pipes)
        self.unread, self.events, self.session = b"", [], {}
        tab = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", **tab, flatten=True)
        for domain in ("Page", "Runtime", "Network"):
            self.call(f"{domain}.enable")

    def receive(self):
        while b"\0" not in self.unread:
            assert select.select([self.process.stdout], [], [], 120)[0], "Chromium is silent"
            self.unread += self.process.stdout.read(1 << 16) or pytest.fail("Chromium has ended")
        message, self.unread = self.unread.split(b"\0", 1)
        return json.loads(message)

    def call(self, method, **params):
        message = {"id": 1, "method": method, "params": params, **self.session}
        self.process.stdin.write(json.dumps(message).encode() + b"\0")
        while "id" not in (answer := self.receive()):
            self.events.append(answer)
        return answer["result"]

    def seen(self, event):
        return [each["params"] for each in self.events if each["method"] == event]

    def open(self, path, width=1280, height=720):
        screen = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": width < 600}
        self.call("Emulation.setDeviceMetricsOverride", **screen)
        self.events.clear()
        self.call("Page.navigate", url=path.as_uri())
        while not self.seen("Page.loadEventFired"):
            self.events.append(self.receive())

    def read(self, script):
        answer = self.call("Runtime.evaluate", expression=script, returnByValue=True)
        assert "exceptionDetails" not in answer and not self.seen("Runtime.exceptionThrown")
        return answer["result"].get("value")

    def each(self, selector, script="x.innerText"):
        return self.read(f"[...document.querySelectorAll({selector!r})].map(x => {script})")

    def box(self, selector):
        return self.each(selector, "x.getBoundingClientRect().toJSON()")[0]

    def press(self, *keys):
        for key in keys:
            for kind in ("keyDown", "keyUp"):
                self.call(
                    "Input.dispatchKeyEvent", type=kind, key=key, windowsVirtualKeyCode=KEYS[key]
                )

    def click(self, selector, across=0.5):
        box = self.box(selector)
        at = {"x": box["x"] + across * box["width"], "y": box["y"] + box["height"] / 2}
        for kind in ("mousePressed", "mouseReleased"):
            self.call("Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **at)


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    program = shutil.which("chromium")
    if not program or sys.platform == "win32":
        pytest.skip("needs chromium on PATH, and POSIX pipes")
    browser = Browser(program, tmp_path_factory.mktemp("profile"))
    with browser.process:  # Chromium ends when its pipe is closed
        yield browser


def chain():
    """x → h0 → h1 → loss, with h1 in a frame, a table of gradients, and a caption."""
    graph = Digraph(graph_attr={"rankdir": "LR"}, node_attr={"shape": "box", "style": "filled"})
    for name, lines, fill in [
        ("x", ["δx", "δ 7"], style.FILLS["input"]),
        ("h0", ["h0", "‖δ‖ 0.5"], "#ff0000"),
        ("n1", ["frame"], style.FRAME),
        ("n1_0", ["h1", "δ -2"], "#00ff00"),
        ("loss", ["loss"], style.PLAIN),
        ("caption", ["caption"], "white"),
        ("share0", ["first share"], "white"),
        ("share1", ["sum of shares"], "white"),
    ]:
        graph.node(name, f"<{style.table(lines)}>", fillcolor=fill)
    graph.edges([("x", "h0"), ("h0", "n1_0"), ("n1_0", "loss")])
    graph.edge("n1_0", "h0", "<sent back>", color=style.BACKWARD, style="dashed")
    W = symbol("W", "hh")
    scenes = [Scene(name, [name]) for name in ("x", "h0", "n1_0", "loss")] + [
        Scene("δh1", ["n1_0", "share0"], True, shares={W: Share("3", "3", 0.75)}),
        Scene("δh0", ["h0"], True, shares={W: Share("1", "4", 1), "b": Share("5", "5", 1)}),
        Scene("δx", ["x"], True, shares={W: Share("-2", "2", 0.5)}),
    ]
    return mg.Picture(graph, lambda: scenes)


@pytest.fixture
def show(browser, tmp_path):
    def show(picture, *size):
        picture.save(tmp_path / "page.html")
        browser.open(tmp_path / "page.html", *size)
        return browser

    return show


def test_keys_buttons_and_the_slider_move_through_the_scenes(show):
    page = show(chain())
    for move, expected in [
        (lambda: page.press("ArrowLeft"), "forward x"),
        (lambda: page.press("ArrowRight", " "), "forward n1_0"),
        (lambda: page.press("End", "ArrowRight"), "backward δx"),
        (lambda: page.click("#back"), "backward δh0"),
        (lambda: page.press("Home", " "), "forward h0"),
        (lambda: page.click("#next"), "forward n1_0"),
        (lambda: page.click("#slider", 0.5), "forward loss"),
        (lambda: page.press("ArrowRight"), "backward δh1"),  # once, though the slider has the focus
    ]:
        move()
        assert page.each("h1") == [expected]
    assert page.each("#count") == ["5 / 7"] and page.each("#slider", "x.value") == ["4"]
    assert len(page.seen("Network.requestWillBeSent")) == 1  # the file itself


def names(page, selector, condition):
    found = page.each(
        selector, f"({condition})(getComputedStyle(x)) && x.closest('g').dataset.name"
    )
    return set(filter(None, found))


def test_a_scene_lights_its_boxes_and_arrows_and_dims_what_is_to_come(show):
    page = show(chain())
    for lit, dim in [
        ({"x"}, {"h0", "n1", "n1_0", "loss"}),
        ({"h0", "x->h0"}, {"n1", "n1_0", "loss"}),
        ({"n1_0", "h0->n1_0"}, {"loss"}),
        ({"loss", "n1_0->loss"}, set()),
        ({"n1_0", "n1_0->loss"}, set()),
        ({"h0", "n1_0->h0"}, set()),
        ({"x", "x->h0"}, set()),
    ]:
        assert names(page, "#picture g > *", "s => parseFloat(s.strokeWidth) >= 3") == lit
        assert names(page, ".node", "s => s.opacity < 0.5") == dim
        page.press(" ")


def test_gradients_are_hidden_until_the_backward_pass_reaches_them(show):
    page = show(chain())

    def shown():
        words = page.each("text", "getComputedStyle(x).visibility == 'visible' && x.textContent")
        colours = page.each(".node > polygon", "getComputedStyle(x).fill")
        return {*words, *colours} - {False}

    page.press(" ", " ", " ")
    before = shown()
    assert {"δx", "h0", "caption", "rgb(216, 233, 248)"} <= before
    for new in [
        {"δ -2", "rgb(0, 255, 0)", "first share"},
        {"‖δ‖ 0.5", "rgb(255, 0, 0)", "sent back"},
        {"δ 7", "sum of shares"},
    ]:
        earlier = shown()
        page.press(" ")
        assert shown() - earlier == new
    page.press("Home")
    assert shown() == before


def test_each_weight_has_a_row_in_which_its_gradient_grows(show):
    page = show(chain())
    page.press("End", "ArrowLeft", "ArrowLeft")
    for rows, filled in [
        ([["Whh", "", "3", "3"], ["b", "", "", "0"]], 0.75),
        ([["Whh", "", "1", "4"], ["b", "", "5", "5"]], 1),
        ([["Whh", "", "-2", "2"], ["b", "", "", "5"]], 0.5),
    ]:
        assert page.each("#shares tr", "[...x.cells].map(c => c.innerText)")[1:] == rows
        parts = page.each("#shares tr:nth-child(2) i:not(.lost)", "x.offsetWidth")
        assert sum(parts) / page.box(".bar")["width"] == pytest.approx(filled, abs=0.02)
        page.press(" ")


@pytest.mark.parametrize(
    "name",
    ["</script><!-- <script>", "<img src=x onerror=boom()>", r"{{x}} $svg \N \\ &lt; <B> '春\""],
)
def test_users_text_stays_text(name, show):
    graph, markup = Digraph(), text(name)
    graph.node("a", f"<{markup}>")
    equation = f"<B>{markup}</B><SUP>2</SUP>" + style.sized(symbol("h", name), 9, "#123456")
    shares = {markup: Share(markup, markup, float("nan"))}
    scene = Scene(markup, ["a"], True, [equation, "<img src=x>"], [(markup, markup)], shares)
    page = show(mg.Picture(graph, lambda: [scene]))
    assert page.each("text, #title, td:not(:has(.bar)), b, sub", "x.textContent") == [name] * 9
    assert page.each("#equations div") == [f"{name}2h{name}", "<img src=x>"]
    assert page.each("img") == [] and page.each("sup") == ["2"]


@pytest.mark.parametrize(
    ("layer", "width", "height", "type"),
    [
        (nn.RNN, 1280, 720, 18),
        (nn.LSTM, 1280, 720, 14),
        (nn.LSTM, 1920, 1080, 21),
        (nn.RNN, 390, 740, 13),
    ],
)
def test_every_scene_fits_the_screen_and_can_be_read(layer, width, height, type, show):
    mg.manual_seed(0)
    page = show(mg.draw(layer(2, 8)(mg.randn(30, 4, 2))[0].sum()), width, height)
    for _ in range(int(page.each("#slider", "x.max")[0]) + 1):
        assert page.each("html", "[x.scrollWidth, x.scrollHeight]") == [[width, height]]
        assert page.each("#panel", "x.scrollHeight - x.clientHeight") == [0]
        assert page.each("#panel", "parseFloat(getComputedStyle(x).fontSize)")[0] >= type
        assert page.box("nav")["bottom"] == pytest.approx(height, abs=1)
        lit, view = page.box(".node.lit"), page.box("#picture")
        assert view["left"] <= lit["left"] < lit["right"] <= view["right"]
        assert view["top"] <= lit["top"] < lit["bottom"] <= view["bottom"]
        assert page.box(".node.lit text")["height"] >= height / 65
        page.press(" ")
    scrolls = "x.scrollWidth > x.clientWidth || x.scrollHeight > x.clientHeight"
    before = page.each("#picture", scrolls)
    page.press("z")
    assert page.each("#picture", scrolls) != before


def test_a_picture_without_scenes_shows_all_and_has_the_changes_to_its_graph(show):
    picture = mg.Picture(chain().digraph)
    picture.digraph.node("new", "added")
    page = show(picture)
    page.press(" ", "End")
    assert "added" in page.each("text", "x.textContent")
    assert names(page, "g, text", "s => s.visibility == 'hidden' || s.opacity < 1") == set()
    assert page.box("#next")["width"] == 0


def test_scenes_are_made_only_for_a_page(tmp_path):
    picture = mg.Picture(chain().digraph, lambda: 1 / 0)
    picture.save(tmp_path / "a.svg")
    picture._repr_mimebundle_()
    with pytest.raises(ZeroDivisionError):
        picture.save(tmp_path / "a.HTML")
    with pytest.raises(ValueError, match=r"\.pdf, \.html or \.dot"):
        picture.save(tmp_path / "a.htm")
    assert os.listdir(tmp_path) == ["a.svg"]


def test_the_page_of_a_long_run_is_small(tmp_path):
    mg.draw(nn.LSTM(2, 3)(mg.randn(1000, 1, 2))[0].sum()).save(tmp_path / "a.html")
    assert (tmp_path / "a.html").stat().st_size < 2_000_000
