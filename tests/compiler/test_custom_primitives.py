"""Users' own primitives in a compiled step."""

import itertools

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
def test_settings_by_keyword_may_change_from_call_to_call(backend, data):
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
    assert program_of(ys).reason == "hypot runs Python code at each step"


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
    with pytest.raises(mg.compiler.CompileError, match="shape"):
        mg.scan(lambda x, h: (positive(x), h), xs, xs[0], backend="numpy")


def logging(name, log):
    def forward(x):
        log.append((name, x.item()))
        return x

    return mg.primitive(name, forward, lambda g, y, x: log.append((f"{name}'", x.item())) or g)


@pytest.mark.parametrize("backend", [None, "numpy", "auto"])
@pytest.mark.parametrize("reverse", [False, True])
def test_it_runs_once_for_each_step_and_in_order_whoever_looks(backend, reverse):
    def step(x, h):
        unused(x)
        return h, h + on_input(x) * on_weight(w) * on_weight(w)

    log = []
    unused, on_input, on_weight = (logging(name, log) for name in ("unused", "x", "w"))
    w, xs = mg.tensor(7.0, requires_grad=True), mg.tensor([1.0, 2, 3], requires_grad=True)
    times = [3, 2, 1] if reverse else [1, 2, 3]
    _, h = mg.scan(step, xs, 0.0, reverse=reverse, backend=backend)
    assert log == [each for t in times for each in [("unused", t), ("x", t), ("w", 7), ("w", 7)]]

    rules = [each for t in times[::-1] for each in [("w'", 7), ("w'", 7), ("x'", t)]]
    for look, expected in [
        (h.backward, rules),
        (lambda: mg.history(h)[0].values, []),
        (lambda: mg.history(h)[0].grads, rules),
        (lambda: mg.grad(h, [w, xs], create_graph=True), rules),
    ]:
        log.clear()
        look()
        assert log == expected


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_nonlinear_rule_sees_each_steps_share(create_graph):
    clipped = mg.primitive("clipped", lambda x: x, lambda g, y, x: mg.clip(g, -2.5, 2.5))
    w = mg.ones((), requires_grad=True)
    ys, _ = mg.scan(lambda x, h: (h + x * clipped(w),) * 2, mg.ones(4), 0.0, backend="numpy")
    assert mg.grad(ys.sum(), w, create_graph=create_graph)[0].item() == 2.5 + 2.5 + 2 + 1


def test_a_rule_gets_no_zeros_for_a_result_that_has_no_gradient():
    leaking = mg.primitive("leaking", lambda x: x, lambda g, y, x: g + 1)
    xs = mg.ones(3, requires_grad=True)
    ys, _ = mg.scan(lambda x, h: (h, leaking(x)), xs, 0.0, backend="numpy")
    assert mg.grad(ys.sum(), xs)[0].numpy().tolist() == [2, 2, 0]


def test_its_random_numbers_are_drawn_anew_at_each_step_and_shown_as_drawn():
    rng, draws = np.random.default_rng(0), np.random.default_rng(0).random(5)
    noisy = mg.primitive("noisy", lambda x: x + rng.random(), lambda g, y, x: g)
    w = mg.tensor(0.0, "float64")
    _, h = mg.scan(lambda x, h: ((), h + noisy(w)), np.ones(5), np.zeros(()), backend="numpy")
    assert program_of(h).backend == "numpy"
    assert h.item() == draws.cumsum()[-1]
    np.testing.assert_array_equal(mg.history(h)[0].values["h"], draws.cumsum())


def keep_the_mask(x, ctx):
    ctx["mask"] = x > 0
    return x * ctx["mask"]


def relu_made_at_each_step(x):
    ctx = {}
    return mg.primitive("relu", lambda x: keep_the_mask(x, ctx), lambda g, y, x: g * ctx["mask"])(x)


relu_with_ctx = mg.primitive("relu", keep_the_mask, lambda g, y, x, ctx: g * ctx["mask"])


@pytest.mark.parametrize("relu", [relu_made_at_each_step, lambda x: relu_with_ctx(x, ctx={})])
def test_what_a_forward_keeps_for_its_rule_is_kept_for_each_step(relu):
    xs = mg.tensor([1.0, -1, 1, -1], requires_grad=True)
    ys, _ = mg.scan(lambda x, h: (relu(x), h), xs, 0.0, backend="numpy")
    assert mg.grad(ys.sum(), xs)[0].numpy().tolist() == [1, 0, 1, 0]


def test_one_that_the_step_makes_and_that_starts_to_keep_things_late_is_refused():
    def step(x, h):
        seen = []
        count = mg.primitive("count", lambda x: x * 0 + len(seen.append(0) or seen) if x else x)
        return count(x), h

    with pytest.raises(mg.compiler.CompileError, match="changed something"):
        mg.scan(step, [0.0, 1, 1], 0.0, backend="numpy")


def test_one_that_the_step_makes_and_that_keeps_nothing_is_compiled(data):
    def step(x, h):
        return h, mg.primitive("twice", lambda x: 2 * x, lambda g, y, x: 2 * g)(h) * x

    assert_same_scan(step, *data, "numpy")


def test_a_step_and_its_primitive_that_share_a_counter_take_turns():
    clock = itertools.count()
    stamped = mg.primitive("stamped", lambda x: x + next(clock))
    ys, _ = mg.scan(lambda x, h: (stamped(x) * next(clock), h), mg.zeros(3), 0.0, backend="numpy")
    assert ys.numpy().tolist() == [0 * 1, 2 * 3, 4 * 5]


def test_one_that_changes_what_the_step_reads_at_a_late_step_is_refused():
    alarms = []
    watch = mg.primitive("watch", lambda x: x if x < 2 else alarms.append(0) or x)
    with pytest.raises(mg.compiler.CompileError, match="changed something"):
        mg.scan(lambda x, h: (watch(x) + len(alarms), h), [1.0, 2, 3], 0.0, backend="numpy")
