"""What the page of a picture steps through. These tests need no browser."""

import os
import re

import numpy as np
import pytest

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn
from tests.cases import enough
from tests.viz.random_models import RandomModel


def exercise():
    """h = tanh(U x + W h) and y = V h, whose numbers are worked out by hand in the notebook."""
    U, W, V = (mg.tensor(x, requires_grad=True, name=n) for n, x in zip("UWV", (0.5, 0.8, 1.5)))
    h, loss = mg.zeros(), mg.zeros()
    for t, (x, target) in enumerate([(1, 0.5), (2, 1), (-1, 0)]):
        with mg.timestep(t):
            h = mg.tanh((U * x + W * h).named("u"))
            loss = loss + 0.5 * ((V * h).named("y") - target) ** 2
    return loss


def classifier(layer, steps):
    outputs, _ = layer(mg.randn(steps, 8, layer.input_size))
    return F.cross_entropy(nn.Linear(outputs.shape[-1], 5)(outputs), np.ones((steps, 8), int))


def attending():
    model = nn.Module()
    model.encoder, model.decoder = nn.GRU(3, 8), nn.GRUCell(8, 8)
    memory, state = model.encoder(mg.randn(3, 4, 3))
    h = state[0]
    for _ in range(2):
        a = mg.softmax((memory * h).sum(-1, keepdims=True), 0).named("a")
        h = model.decoder((a * memory).sum(0).named("context"), h)
    return F.mse_loss(h, mg.randn(4, 8))


def plain(markup):
    return re.sub("<.*?>", "", markup)


def scenes(*arguments, **options):
    return {f"{x.part} {plain(x.title)}": x for x in mg.draw(*arguments, **options)._scenes()}


def by_hand(markup):
    """The number that a reader gets from a formula of single numbers."""
    source = plain(markup).removeprefix("= ")
    for sign, python in {"×": "*", "−": "-", "²": "**2", "σ": "sigmoid"}.items():
        source = source.replace(sign, python)
    return eval(source, {"tanh": np.tanh, "sigmoid": lambda x: 1 / (1 + np.exp(-x))})


@enough(layer=[nn.GRU])
@pytest.mark.parametrize("layer", [nn.RNN, nn.GRU, nn.LSTM])
def test_the_numbers_that_are_put_in_come_to_the_result(layer):
    mg.manual_seed(0)
    outputs, _ = layer(1, 1)(mg.randn(9, 1))
    loss = F.mse_loss(nn.Linear(1, 1)(outputs), mg.randn(9, 1))
    worked = [x for x in scenes(loss).values() if x.worked and "Σ" not in x.worked]
    assert len(worked) > 50
    for scene in worked:
        assert by_hand(scene.worked) == pytest.approx(by_hand(scene.result), abs=0.004), scene


def test_vectors_are_put_in_as_columns():
    W = mg.tensor([[1.0, 2], [3, 4]], requires_grad=True, name="W")
    _, h = mg.scan(lambda x, h: (h, W @ h + x), mg.ones(2, 2), mg.tensor([1.0, -1.0]))
    found = scenes((h**2).sum())
    assert plain(found["Forward scan · step 0 · h0"].worked) == "= [1, 2; 3, 4] × [1; −1] + [1; 1]"
    contribution = found["Backward scan · ∂L/∂W · contribution of step 0"]
    assert contribution.worked == "= [8; 12] × [1; −1]ᵀ"
    assert contribution.result == "= [8, −8; 12, −12]"


def test_an_attending_decoders_scenes_say_where_they_are():
    found = mg.draw(attending())._scenes()
    assert len({(scene.part, scene.title) for scene in found}) == len(found)
    assert "decoder · step 1 · δcontext1" in [plain(scene.title) for scene in found]


@enough(seed=[None, 2])
@pytest.mark.parametrize("seed", [None, 2, 15, 39])  # Attention reads these models' initial states.
def test_scenes_have_the_numbers_of_their_boxes(seed):
    picture, count = mg.draw(attending() if seed is None else RandomModel(seed).loss), 0
    labels = {box.id: box.label for box in picture._diagram.boxes}
    for scene in (x for x in picture._scenes() if len(x.writes) == 1 and "norm" in x.result):
        label = labels[scene.writes[0]]
        if label.gradient and label.value is not None:
            size = np.linalg.norm(label.gradient() if scene.part == "Backward" else label.value)
            assert float(scene.result.split()[-1][:-1]) == pytest.approx(size, rel=0.05)
            count += 1
    assert count


@pytest.mark.parametrize("view", ["steps", "ops", "folded"])
def test_each_view_comes_to_the_weights_gradients(view):
    found = scenes(exercise(), view)
    totals = [found[f"Backward ∂L/∂{name}"].result for name in "UWV"]
    assert totals == ["= 0.289", "= 0.467", "= 0.429"]


@enough(view=["folded"])
@pytest.mark.parametrize(
    ("view", "span"), [("steps", "3 to 36"), ("ops", "1 to 38"), ("folded", "1 to 38")]
)
def test_steps_that_are_left_out_are_one_scene(view, span):
    short, long = (scenes(classifier(nn.RNN(3, 8), steps), view) for steps in (20, 40))
    assert len(short) == len(long) and f"Forward RNN · steps {span}" in long


def test_without_gradients_there_is_no_way_back_and_without_numbers_there_are_symbols():
    assert {x.part for x in scenes(exercise(), gradients=False).values()} == {"Given", "Forward"}
    symbolic = scenes(exercise(), numbers=False)
    assert plain(symbolic["Backward step 1 · δh1"].equations[0]) == "δh1 = V δy1 + W δu2"
    assert not any(x.result or x.worked or x.operands for x in symbolic.values())


def test_with_padding_a_scene_has_its_boxs_term_and_the_runs_own_numbers():
    outputs, _ = nn.GRU(1, 1)(mg.randn(3, 2, 1), lengths=[3, 1])
    (run,) = mg.history(outputs.sum())
    found = scenes(outputs.sum())
    forward, backward = (found[f"{x} GRU · step 0 · h0"] for x in ("Forward", "Backward"))
    assert plain(forward.equations[-1]) == "h0 = n0 + z0 (hinit − n0)"
    assert {plain(x).split(" = ")[0] for x in forward.equations} == {"r0", "z0", "n0", "h0"}
    assert "padded rows hold their state" in forward.notes[0]
    assert by_hand(forward.result) == pytest.approx(run.values["h"][0].ravel(), abs=1e-3)
    assert by_hand(backward.result) == pytest.approx(run.grads["h"][0].ravel(), abs=1e-3)


@pytest.mark.parametrize("view", ["steps", "ops", "folded", "cell"])
@pytest.mark.parametrize(
    "tensor",
    [
        lambda: nn.GRU(1, 2)(mg.randn(3, 1))[0],
        lambda: nn.RNN(1, 2)(np.full((3, 1), np.nan))[0].sum(),
        lambda: nn.RNN(1, 2)(mg.randn(3, 1))[0].cumsum(0).sum(),
        lambda: RandomModel(14).loss,
    ],
    ids=["no loss", "NaN", "cumsum", "random"],
)
def test_every_picture_has_scenes(tensor, view):
    _, *found = scenes(tensor(), view).values()
    assert found and all(scene.equations for scene in found)


def test_scenes_are_made_only_for_a_page(tmp_path):
    picture = mg.Picture(mg.draw(exercise()).digraph, scenes=lambda: 1 / 0)
    picture.save(tmp_path / "a.svg")
    with pytest.raises(ZeroDivisionError):
        picture.save(tmp_path / "a.HTML")
    with pytest.raises(ValueError, match=r"\.pdf, \.html or \.dot"):
        picture.save(tmp_path / "a.htm")
    assert os.listdir(tmp_path) == ["a.svg"]


def test_the_page_of_a_long_run_is_small(tmp_path):
    mg.draw(nn.RNN(2, 8)(mg.randn(1000, 1, 2))[0].sum()).save(tmp_path / "a.html")
    assert (tmp_path / "a.html").stat().st_size < 100_000


def test_an_exercise_opens_with_all_its_weights():
    outputs, _ = nn.LSTM(1, 1)(mg.randn(2, 1))
    given, *_ = scenes(F.mse_loss(outputs, mg.randn(2, 1))).values()
    names = {plain(each).split()[0] for each in given.operands}
    assert names >= {f"{kind}{side}{gate}" for kind in "Wb" for side in "ih" for gate in "ifgo"}


def test_a_head_on_the_last_step_is_no_part_of_the_layer_below():
    outputs, _ = nn.RNN(2, 2, 2)(mg.randn(3, 1, 2))
    found = scenes(F.cross_entropy(nn.Linear(2, 3)(outputs[-1]), np.array([2])))
    assert "Forward from RNN layer 1 · step 2 · v2" in found
    assert not any(title.startswith("Forward RNN") and title.endswith("v2") for title in found)
