"""Users' own primitives in a compiled step."""

import numpy as np
import pytest

import minigrad as mg
from tests.compiler.comparing import assert_same_scan, program_of, variable

# The rule is NumPy code that reads values, so it could not be traced.
leaky = mg.primitive(
    "leaky",
    lambda x, slope: np.where(x > 0, x, slope * x),
    lambda g, y, x, slope: g * np.where(np.asarray(x) > 0, 1, slope) if x.any() else g * slope,
)
hypot = mg.primitive("hypot", np.hypot, lambda g, y, a, b: g * a / y, lambda g, y, a, b: g * b / y)
pick = mg.primitive(
    "pick",
    lambda x, ids: x[np.arange(len(x)), ids],
    lambda g, y, x, ids: np.eye(x.shape[1])[ids] * g[:, None],
    None,
)


@pytest.fixture
def data(rng):
    return variable(rng, 4, 3, 5), variable(rng, 3, 5)


@pytest.mark.parametrize("backend", ["numpy", "auto"])
def test_settings_by_keyword_are_part_of_the_program(backend, data):
    for slope in (0.1, 0.7):
        assert_same_scan(lambda x, h, s=slope: (h, leaky(h + x, slope=s)), *data, backend)


def test_a_broadcast_weight_gets_its_gradient(data, rng):
    w = variable(rng, 5)
    assert_same_scan(lambda x, h: (hypot(x, w), hypot(w, h) * x), *data, "numpy", [w])


def test_an_index_operand(data, rng):
    xs, h = data
    ids = rng.integers(5, size=(4, 3))
    assert_same_scan(lambda x, h: (pick(h, x[1]), h * x[0]), (xs, ids), h, "numpy")


def test_it_is_never_given_several_steps_at_once(data):
    centred = mg.primitive("centred", lambda x: x - x.mean(0), lambda g, y, x: g - g.mean(0))
    assert_same_scan(lambda x, h: (centred(h), h + centred(x)), *data, "numpy")


@pytest.mark.parametrize("name", ["tanh", "identity", "add", "total", "two words'\n"])
def test_its_name_means_nothing(name, data):
    twice = mg.primitive(name, lambda x: 2 * x, lambda g, y, x: 2 * g)
    assert_same_scan(lambda x, h: (h, twice(h) * x), *data, "auto")


def test_two_of_one_name_are_not_confused(data):
    for k in (2, 3):
        scale = mg.primitive("scale", lambda x, k=k: k * x, lambda g, y, x, k=k: k * g)
        assert_same_scan(lambda x, h, scale=scale: (h, scale(h) * x), *data, "numpy")


def test_one_on_weights_alone_stays_in_the_loop(data, rng):
    w = variable(rng, 5)
    ys, _ = assert_same_scan(lambda x, h: (h, h * hypot(w, 1.0) + x), *data, "auto", [w])
    assert program_of(ys).reason == "hypot is a primitive of your own"


def test_one_without_rules_is_a_constant(data):
    floor = mg.primitive("floor", np.floor)
    assert_same_scan(lambda x, h: (h, h * floor(h) + x), *data, "numpy")


def test_it_cannot_write_to_the_state(data):
    def in_place(x):
        x *= 2
        return x

    doubled = mg.primitive("doubled", in_place, lambda g, y, x: 2 * g)
    with pytest.raises(ValueError, match="read-only"):
        mg.scan(lambda x, h: (h, doubled(h)), *data, backend="numpy")


def test_a_result_whose_shape_depends_on_values_is_never_broadcast_in_silence():
    positive = mg.primitive("positive", lambda x: x[x > 0])
    xs = np.array([[1.0, 2.0], [3.0, -1.0]])
    with pytest.raises((ValueError, mg.compiler.CompileError), match="shape"):
        mg.scan(lambda x, h: (positive(x), h), xs, xs[0], backend="numpy")
