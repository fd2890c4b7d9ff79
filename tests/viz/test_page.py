"""The HTML page of a picture, as a viewer sees it: the visible text, its size, and what is lit."""

import re
import sys

import numpy as np
import pytest
from graphviz import Digraph

import minigrad as mg
from minigrad import nn
from tests.viz.browser import Browser
from tests.viz.test_scenes import attending, classifier, exercise

PHONE = 390, 740
READ, WRITTEN = ["rgb(0, 143, 122)"], ["rgb(10, 98, 176)", "rgb(179, 38, 10)"]
LOOK = """(() => {
  const all = (selector, within = document) => [...within.querySelectorAll(selector)];
  const isVisible = (x) => getComputedStyle(x).visibility == "visible";
  const words = (within) => all("text", within).filter(isVisible);
  const text = (x) => x.textContent.replaceAll("\\u200b", "");
  const size = (x) => parseFloat(getComputedStyle(x).fontSize) * (x.getScreenCTM?.().a ?? 1);
  const isWithin = (x, outer) => {
    const [a, b] = [x, outer].map((each) => each.getBoundingClientRect());
    return a.left >= b.left - 1 && a.right <= b.right + 1 && a.top >= b.top - 1
      && a.bottom <= b.bottom + 1;
  };
  const [picture, panel] = all("#picture, #panel");
  return {
    title: document.querySelector("h1").innerText,
    equations: all("#equations div").map((x) => x.innerText.trim()),
    panel: panel.innerText,
    words: words(picture).map(text),
    sizes: all("h1, #equations div, #operands, #notes").map(size),
    room: picture.clientHeight,
    fits: panel.scrollHeight <= panel.clientHeight && panel.scrollWidth <= panel.clientWidth
      && all("h1, #panel, nav button").every((x) => isWithin(x, document.documentElement)),
    shapes: all(".node, .edge").filter(isVisible).map((x) => {
      const style = getComputedStyle(x.firstElementChild);
      return {
        id: x.id, isBox: x.matches(".node"), words: words(x).map(text), sizes: words(x).map(size),
        stroke: style.stroke, fill: style.fill, isInView: isWithin(x, picture),
      };
    }),
  };
})()"""


@pytest.fixture(scope="module")
def browser(chromium, tmp_path_factory):
    if sys.platform == "win32":
        pytest.skip("needs POSIX pipes")
    browser = Browser(chromium, tmp_path_factory.mktemp("profile"))
    with browser.process:  # Chromium ends when its pipe is closed
        yield browser


@pytest.fixture
def show(browser, tmp_path):
    def show(picture, *size):
        picture.save(tmp_path / "page.html")
        browser.open((tmp_path / "page.html").as_uri(), *size)
        return browser

    return show


def stages(page):
    """What is seen at each stage. One script takes them all, so that none has to be painted."""
    return page.read(f"""Array.from({{length: +document.getElementById("slider").max + 1}}, () => {{
        const seen = {LOOK};
        document.getElementById("next").click();
        return seen;
    }})""")


def titled(seen, title):
    (stage,) = (each for each in seen if each["title"] == title)
    return stage


def lit(stage, colours):
    return [shape for shape in stage["shapes"] if shape["stroke"] in colours]


def boxes(stage, colours):
    """The symbols of the lit boxes."""
    return {x["words"][0].split(" = ")[0] for x in lit(stage, colours) if x["isBox"] and x["words"]}


def numbers_in(stage):
    return set(re.findall(r"\d\.\d{3}", " ".join([stage["panel"], *stage["words"]])))


def count(page):
    return int(page.each("#count")[0].split()[0])


@pytest.fixture(scope="module")
def exercise_stages(browser, tmp_path_factory):
    path = tmp_path_factory.mktemp("exercise") / "page.html"
    mg.draw(exercise()).save(path)
    browser.open(path.as_uri())
    return stages(browser)


def test_no_number_can_be_read_before_its_stage(exercise_stages):
    first = {}
    for stage in exercise_stages:
        for number in numbers_in(stage):
            first.setdefault(number, stage["title"])
    assert not numbers_in(exercise_stages[0])
    expected = {
        "0.462": "Forward step 0 · h0",
        "1.370": "Forward step 1 · u1",
        "1.318": "Forward step 1 · y1",
        "0.045": "Forward step 2 · L2",
        "0.114": "Forward L",
        "0.450": "Backward step 2 · δh2",
        "0.477": "Backward step 1 · δh1",  # on an arrow
        "0.150": "Backward step 0 · δh0",
        "0.277": "Backward δhinit",
        "0.375": "Backward ∂L/∂U · contribution of step 1",
        "0.289": "Backward ∂L/∂U",
        "0.467": "Backward ∂L/∂W",
        "0.429": "Backward ∂L/∂V",
    }
    assert {number: first[number] for number in expected} == expected


def test_colours_and_dashed_arrows_wait_for_their_gradients(exercise_stages):
    def fills(stage):
        return {x["id"]: x["fill"] for x in stage["shapes"] if x["isBox"]}

    start, loss = exercise_stages[0], titled(exercise_stages, "Forward L")
    assert fills(start) == fills(loss) and len(set(fills(start).values())) == 2  # inputs are blue
    assert len(start["shapes"]) == len(loss["shapes"])
    at = exercise_stages.index(titled(exercise_stages, "Backward step 1 · δh1"))
    before, after = exercise_stages[at - 1 : at + 1]
    (box,) = (x["id"] for x in lit(after, WRITTEN) if x["isBox"])
    assert [name for name, fill in fills(after).items() if fill != fills(before)[name]] == [box]
    assert len(after["shapes"]) == len(before["shapes"]) + 2


@pytest.mark.parametrize(
    ("title", "equation", "writes", "reads"),
    [
        ("Forward step 1 · u1", "U x1 + W h0 = 0.5 × 2 + 0.8 × 0.462 = 1.370", "u1", "x1 h0"),
        ("Forward step 0 · L0", "0.5 (y0 − d0)² = 0.5 × (0.693 − 0.5)² = 0.019", "L0", "y0"),
        ("Forward L", "Σt Lt = 0.019 + 0.051 + 0.045 = 0.114", "loss", "L0 L1 L2"),
        ("Backward step 1 · δy1", "y1 − d1 = 1.318 − 1 = 0.318", "y1", ""),
        ("Backward step 1 · δh1", "δu2 = 1.5 × 0.318 + 0.8 × 0.432 = 0.823", "h1", "y1 u2"),
        ("Backward ∂L/∂W · contribution of step 2", "0.432 × 0.879 = 0.380", "+ (δu2 h1", "u2 h1"),
        ("Backward ∂L/∂V", "δyt ht = 0.089 + 0.279 + 0.060 = 0.429", "∂L/∂V", "y0 y1 y2 h0 h1 h2"),
    ],
)  # fmt: skip
def test_a_stage_has_its_equation_and_numbers_and_lights_its_boxes(
    title, equation, writes, reads, exercise_stages
):
    stage = titled(exercise_stages, title)
    assert stage["equations"][-1].endswith(equation)
    assert boxes(stage, WRITTEN) == {writes} and boxes(stage, READ) == set(reads.split())
    assert "∂L/∂V" in title or all(x["isInView"] for x in lit(stage, READ + WRITTEN))


def test_the_targets_are_given_at_the_start(exercise_stages):
    assert {"d0 = 0.5", "d1 = 1", "d2 = 0"} <= set(exercise_stages[0]["panel"].splitlines())


def test_to_predict_a_result_is_held_back_for_one_press(show):
    page = show(mg.draw(exercise()))
    page.press(" ", "p", " ")
    asked = page.read(LOOK)
    assert asked["equations"] == ["h0 = tanh(u0) = tanh(0.5) = ?"] and not numbers_in(asked)
    page.load("Page.reload")
    assert page.read(LOOK)["equations"] == asked["equations"]
    page.press(" ")
    assert "h0 = 0.462" in page.read(LOOK)["words"] and count(page) == 3
    page.press(" ")
    assert page.read(LOOK)["equations"][0].endswith("= ?") and count(page) == 4


def test_an_lstm_can_be_read_from_the_back_of_a_room(show):
    page = show(mg.draw(classifier(nn.LSTM(3, 8), steps=3)))
    _, *seen = stages(page)
    assert page.each("html", "[x.scrollWidth, x.scrollHeight]") == [[1280, 720]]
    sizes = set()
    for stage in seen:
        shapes = [x for x in lit(stage, READ + WRITTEN) if x["isBox"]]
        assert stage["fits"] and shapes and all(x["isInView"] for x in shapes), stage["title"]
        assert len(stage["equations"]) == 1
        sizes.add((*stage["sizes"], round(min(min(x["sizes"]) for x in shapes), 1), stage["room"]))
    (same,) = sizes
    assert min(same) >= 16


def test_on_a_phone_the_numbers_are_in_view_with_the_buttons(show):
    page = show(mg.draw(exercise()), *PHONE)
    for stage in stages(page):
        assert stage["fits"] and min(stage["sizes"]) >= 14
        assert all(x["isInView"] for x in lit(stage, WRITTEN) if x["isBox"])
    assert page.each("html", "[x.scrollWidth, x.scrollHeight]") == [list(PHONE)]


def test_a_circuit_lights_the_whole_wire_of_a_gradient_and_defines_its_symbols(show):
    picture = mg.draw(nn.LSTMCell(3, 8))
    seen, diagram = stages(show(picture)), picture._diagram
    titles = {box.id: box.label.title for box in diagram.boxes}

    def wires(gradient):
        ids = {x["id"] for x in lit(titled(seen, f"Backward LSTMCell(3, 8) · {gradient}"), WRITTEN)}
        return {(titles[x.source], titles[x.target]) for x in diagram.arrows if x.id in ids}

    assert wires("δct") == {("+", "c<SUB>t</SUB>"), ("+", "tanh")}
    assert wires("δht") == {("⊙", "h<SUB>t</SUB>")} and wires("δft") == {("σ", "⊙")}
    assert boxes(titled(seen, "Backward LSTMCell(3, 8) · δct"), WRITTEN) == {"ct"}
    assert boxes(titled(seen, "Backward LSTMCell(3, 8) · δag,t"), WRITTEN) == {"tanh"}
    for stage in seen[1:]:
        (equation,) = stage["equations"]
        assert lit(stage, WRITTEN) and stage["fits"]
        assert ("δa" in equation) == ("is the argument of the function" in stage["panel"])
        assert ("et" in equation) == ("et is the gradient" in stage["panel"])


def test_titles_say_the_layer_direction_and_step_and_the_join_is_on_the_way_back(show):
    seen = stages(show(mg.draw(classifier(nn.RNN(3, 8, 2, bidirectional=True), steps=2))))
    assert len({stage["title"] for stage in seen}) == len(seen)
    join = titled(seen, "Backward from RNN layer 0 and RNN layer 0 reverse · step 1 · δz1")
    assert boxes(join, WRITTEN) == {"z1"} and boxes(join, READ) == {"h1(1)", "h1(1,rev)"}
    state = titled(seen, "Backward RNN layer 0 reverse · step 1 · δh1(0,rev)")
    assert "= δz1[8:16] + Whh(0,rev)ᵀ δu0(0,rev)" in state["equations"][0]
    assert boxes(state, READ) == {"z1", "h0(0,rev)"}


def test_the_keyboard_reaches_all_of_a_long_stage(show):
    page = show(mg.draw(attending()), 390, 420)
    while page.read(LOOK)["fits"] or count(page) == 1:
        page.press("ArrowRight")
    stage, rest = count(page), "x.scrollHeight - x.clientHeight - x.scrollTop"
    for _ in range(20):
        if page.each("#panel", rest)[0] > 1:
            page.press("ArrowDown")
    assert count(page) == stage and page.each("#panel", rest)[0] <= 1
    page.press("PageUp")
    assert count(page) == stage and page.each("#panel", rest)[0] > 1
    page.press("PageDown", "PageDown")
    assert count(page) == stage + 1


def test_keys_buttons_and_the_slider_move_through_the_stages(show):
    page = show(mg.draw(exercise()))
    for move, expected in [
        (lambda: page.press("ArrowLeft"), 1),
        (lambda: page.press("ArrowRight", " ", "ArrowDown", "PageDown"), 5),
        (lambda: page.press("ArrowLeft", "ArrowUp", "PageUp"), 2),
        (lambda: page.press("End", "ArrowRight"), 36),
        (lambda: page.click("#back"), 35),
        (lambda: page.press("Home", " "), 2),
        (lambda: page.click("#next"), 3),
        (lambda: page.click("#slider", 0.01), 1),
        (lambda: page.press("ArrowRight"), 2),  # once, though the slider has the focus
    ]:
        move()
        assert count(page) == expected
    for is_whole in (False, True, False):
        assert all(x["isInView"] for x in page.read(LOOK)["shapes"]) == is_whole
        page.press("z")
    assert len(page.seen("Network.requestWillBeSent")) == 1  # the file itself


def test_the_address_keeps_the_stage_and_the_tab_has_the_title(show):
    page = show(mg.draw(exercise(), title="Exercise 3"))
    page.press(*" " * 18)
    address, title = page.read("location.href"), page.each("h1")
    page.load("Page.reload")
    assert page.each("h1") == title and page.read("document.title") == "Exercise 3"
    page.open(address)
    assert page.each("h1") == title and all(x["isInView"] for x in lit(page.read(LOOK), WRITTEN))
    for fragment, expected in [("999", 36), ("nonsense", 1)]:
        page.open(address.replace("#19", f"#{fragment}"))
        assert count(page) == expected


def test_a_page_that_a_notebook_holds_as_text_steps_too(show):
    page = show(mg.draw(exercise()))
    page.read("""window.loaded = new Promise((onload) => document.body.append(Object.assign(
        document.createElement("iframe"), {srcdoc: document.documentElement.outerHTML, onload}
    )))""")
    page.call("Runtime.evaluate", expression="loaded", awaitPromise=True)
    page.read("frames[0].document.getElementById('next').click()")
    assert page.read("frames[0].document.getElementById('count').innerText") == "2 / 36"


def test_without_a_derivation_numbers_still_wait_for_their_stages(show):
    w = mg.tensor([0.5, 2.0], requires_grad=True, name="w")
    _, h = mg.scan(lambda x, h: (h, mg.tanh(w * x + h)), np.array([1.0, -2.0]), mg.zeros(2))
    seen = stages(show(mg.draw(h.cumsum(0).sum())))
    assert not numbers_in(seen[0]) and numbers_in(seen[1]) == {"0.462", "0.964"}
    assert seen[1]["equations"][0].startswith("h0 = tanh(") and boxes(seen[1], WRITTEN) == {"h0"}
    assert numbers_in(seen[-1]) > numbers_in(seen[-2])


@pytest.mark.parametrize(
    "name", ["</script><!-- <img src=x onerror=boom()>", r"{{x}} $svg \N &lt; <B></title> '春\""]
)
def test_users_text_stays_text(name, show):
    w, h = mg.tensor(0.5, requires_grad=True, name=name), mg.ones()
    for t in range(2):
        with mg.timestep(t):
            h = mg.tanh(w * h).named(f"{name}!")
    page = show(mg.draw(h, title=name, labels=[name] * 2))
    assert page.read("document.title") == name and page.each("#title") == [name]
    for stage in stages(page)[1:]:
        assert name in stage["equations"][0] and any(f"“{name}”" in x for x in stage["words"])
    assert page.each("img, b") == []


def test_a_graph_of_ones_own_is_shown_whole_and_still(show):
    graph = Digraph()
    graph.edge("a", "added")
    page = show(mg.Picture(graph))
    page.press(" ", "End")
    assert page.read(LOOK)["words"] == ["a", "added"] and page.box("#next")["width"] == 0
