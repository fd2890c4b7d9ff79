"""A step with a primitive of the user's own runs as written, under "auto" and "numpy" alike."""

import itertools

import numpy as np
import pytest

import minigrad as mg

pytestmark = pytest.mark.filterwarnings("ignore:This step runs as written")


@pytest.fixture(params=["numpy", "auto"])
def scan(request):
    return lambda *args, **options: mg.scan(*args, backend=request.param, **options)


def test_it_warns_and_native_refuses_and_both_name_the_primitive(scan):
    cube = mg.primitive("cube", lambda x: x**3, lambda g, y, x: 3 * g * x**2)
    arguments = lambda x, h: (h, cube(h) + x), mg.ones(3), 0.0
    with pytest.warns(UserWarning, match="calls cube, a primitive of your own"):
        assert scan(*arguments)[1].item() == 9
    with pytest.raises(mg.compiler.CompileError, match=r"cube.*backend='auto'"):
        mg.scan(*arguments, backend="native")


def logging(name, log):
    def forward(x):
        log.append((name, x.item()))
        return x

    return mg.primitive(name, forward, lambda g, y, x: log.append((f"{name}'", x.item())) or g)


@pytest.mark.parametrize("reverse", [False, True])
def test_it_runs_once_for_each_step_and_in_order(scan, reverse):
    def step(x, h):
        unused(x)
        return h, h + on_input(x) * on_weight(w) * on_weight(w)

    log = []
    unused, on_input, on_weight = (logging(name, log) for name in ("unused", "x", "w"))
    w, xs = mg.tensor(7.0, requires_grad=True), mg.tensor([1.0, 2, 3], requires_grad=True)
    times = [3, 2, 1] if reverse else [1, 2, 3]
    _, h = scan(step, xs, 0.0, reverse=reverse)
    assert log == [each for t in times for each in [("unused", t), ("x", t), ("w", 7), ("w", 7)]]
    log.clear()
    h.backward()
    assert log == [each for t in times[::-1] for each in [("w'", 7), ("w'", 7), ("x'", t)]]


def test_a_nonlinear_rule_on_a_weight_sees_each_steps_contribution(scan):
    clipped = mg.primitive("clipped", lambda x: x, lambda g, y, x: mg.clip(g, -2.5, 2.5))
    w = mg.ones((), requires_grad=True)
    ys, _ = scan(lambda x, h: (h + x * clipped(w),) * 2, mg.ones(4), 0.0)
    assert mg.grad(ys.sum(), w)[0].item() == 2.5 + 2.5 + 2 + 1


@pytest.mark.parametrize("operand", [mg.tensor(0.0, "float64"), np.zeros(())])
def test_its_random_numbers_are_drawn_anew_at_each_step(scan, operand):
    rng, draws = np.random.default_rng(0), np.random.default_rng(0).random(5)
    noisy = mg.primitive("noisy", lambda x: x + rng.random(), lambda g, y, x: g)
    _, h = scan(lambda x, h: ((), h + noisy(operand)), np.ones(5), np.zeros(()))
    np.testing.assert_array_equal(mg.history(h)[0].values["h"], draws.cumsum())


def test_what_a_forward_keeps_for_its_rule_is_kept_for_each_step(scan):
    def keep_the_mask(x, ctx):
        ctx["mask"] = x > 0
        return x * ctx["mask"]

    relu = mg.primitive("relu", keep_the_mask, lambda g, y, x, ctx: g * ctx["mask"])
    xs = mg.tensor([1.0, -1, 1, -1], requires_grad=True)
    ys, _ = scan(lambda x, h: (relu(x, ctx={}), h), xs, 0.0)
    assert mg.grad(ys.sum(), xs)[0].numpy().tolist() == [1, 0, 1, 0]


def test_a_step_and_its_primitive_that_share_a_counter_take_turns(scan):
    clock = itertools.count()
    stamped = mg.primitive("stamped", lambda x: x + next(clock))
    ys, _ = scan(lambda x, h: (stamped(x) * next(clock), h), mg.zeros(3), 0.0)
    assert ys.numpy().tolist() == [0 * 1, 2 * 3, 4 * 5]


def test_one_that_changes_what_the_step_reads_at_a_late_step(scan):
    alarms = []
    watch = mg.primitive("watch", lambda x: x if x < 2 else alarms.append(0) or x)
    ys, _ = scan(lambda x, h: (watch(x) + len(alarms), h), [1.0, 2, 3], 0.0)
    assert ys.numpy().tolist() == [1, 3, 5]


def test_the_shape_of_its_result_may_depend_on_values(scan):
    positive = mg.primitive("positive", lambda x: x[x > 0])
    ys, _ = scan(lambda x, h: (positive(x).sum(), h), np.array([[1.0, 2.0], [3.0, -1.0]]), 0.0)
    assert ys.numpy().tolist() == [3, 3]
