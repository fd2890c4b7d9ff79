"""`mg.primitive`, and `mg.gradcheck`, which has to catch a wrong one."""

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from tests.autograd.checking import assert_close, assert_first_order, assert_second_order, leaf

hypot = mg.primitive("hypot", np.hypot, lambda g, y, a, b: g * a / y, lambda g, y, a, b: g * b / y)


def test_a_primitive_broadcasts_and_has_higher_derivatives(rng):
    arrays = rng.normal(size=(2, 1)), rng.normal(size=3)
    assert_close(hypot(*map(leaf, arrays)), np.hypot(*arrays))
    assert_first_order(hypot, *arrays)
    assert_second_order(hypot, *arrays)


def test_keywords_reach_forward_and_rules():
    scale = mg.primitive("scale", lambda x, by: x * by, lambda g, y, x, by: g * by)
    x = leaf(2)
    y = scale(x, by=3)
    y.backward()
    assert (y.item(), x.grad) == (6, 3)
    with pytest.raises(TypeError, match="by position"):  # an array could change before backward
        scale(x, by=np.array(3.0))


def test_an_input_without_a_rule_keeps_its_dtype():
    roll = mg.primitive("roll", np.roll, lambda g, y, x, shift: np.roll(g, -shift), None)
    assert_first_order(lambda x: roll(x, 1), [1.0, 2.0, 3.0])


def test_a_forward_may_reuse_its_buffer():
    buffer = np.zeros(1)
    double = mg.primitive("double", lambda x: np.multiply(x, 2, buffer), lambda g, y, x: 2 * g)
    assert [y.item() for y in [double(leaf([1])), double(leaf([2]))]] == [2, 4]


@pytest.mark.parametrize(
    ("forward", "rules", "error", "message"),
    [
        (np.sin, [lambda g, y, x: g.sum()], ValueError, r"rule of mine.*\(2,\).*\(\)"),
        (np.sin, [lambda g, y, x: None], TypeError, "rule of mine.*None"),
        (np.sin, [lambda g, y, x: g] * 2, TypeError, "2 rule.*1 input"),
        (np.sin, [lambda g, y, x: np.negative(x, x)], ValueError, "read-only"),
        (lambda x: np.negative(x, x), [lambda g, y, x: -g], ValueError, "read-only"),
        (lambda x: (x, x), [lambda g, y, x: g], TypeError, "one array"),
        (np.sin, ["cos"], TypeError, "a rule for each input"),
    ],
)
def test_slips_in_a_primitive(forward, rules, error, message):
    x = leaf([1, 2])
    with pytest.raises(error, match=message):
        mg.primitive("mine", forward, *rules)(x).sum().backward()
    assert_close(x, [1, 2])


def test_gradcheck_passes_right_rules_and_leaves_no_trace():
    a, b = leaf([0.1, 0.7]), leaf(0.3)
    assert mg.gradcheck(lambda a, b, n: (hypot(a, b) * n, a.sum()), [a, b, 3]) is True
    assert (a.numpy().tolist(), b.item(), a.grad) == ([0.1, 0.7], 0.3, None)


@pytest.mark.parametrize(
    "rule",
    [
        lambda g, y, x: g * y * 1.001,
        lambda g, y, x: y,
        lambda g, y, x: g[::-1] * y,  # right for a gradient of all ones
        lambda g, y, x: g * 0,
        lambda g, y, x: g * np.nan,
    ],
)
def test_gradcheck_catches_a_wrong_rule(rule):
    with pytest.raises(AssertionError, match="gradcheck failed"):
        mg.gradcheck(mg.primitive("exp", np.exp, rule), [leaf([0.1, 0.7])])


@pytest.mark.parametrize(
    "function", [lambda x: x * x.detach(), mg.detach, lambda x: (x, x.detach())]
)
def test_gradcheck_catches_a_cut_graph(function):
    with pytest.raises(AssertionError, match="gradcheck failed"):
        mg.gradcheck(function, leaf([0.1, 0.7]))


def test_gradcheck_names_the_input_the_index_and_both_values():
    triple = mg.primitive("triple", lambda x: 3 * x, lambda g, y, x: g * [3, 7])
    with pytest.raises(
        AssertionError, match=r"input 1 \(w\) at index \(1,\).*gives 7.*give (3|2\.9)"
    ):
        mg.gradcheck(lambda a, w: a + triple(w), [leaf(1), leaf([1, 2]).named("w")])


def test_gradcheck_moves_the_parameters_of_a_module_under_dropout():
    model, x = nn.Sequential(nn.Linear(3, 5), nn.Dropout(0.5)).double(), np.ones((2, 3))
    assert mg.gradcheck(lambda *_: model(x), model.parameters())
    with pytest.raises(AssertionError, match="weight"):
        mg.gradcheck(lambda *_: model(x).detach(), model.parameters())


@pytest.mark.parametrize(
    ("function", "x", "error", "message"),
    [
        (mg.exp, leaf(1, "float32"), TypeError, "float32.*float64"),
        (lambda x: x.astype("float32"), leaf(1), TypeError, "float64"),
        (mg.exp, mg.tensor(np.ones(1)), ValueError, "requires_grad"),
    ],
)
def test_gradcheck_refuses_what_it_cannot_judge(function, x, error, message):
    with pytest.raises(error, match=message):
        mg.gradcheck(function, [x])
