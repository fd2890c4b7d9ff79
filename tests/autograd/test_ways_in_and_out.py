"""Numbers and arrays on their way into a graph and out of it lose no gradient and no mask."""

import math
import operator
import statistics

import numpy as np
import pytest

import minigrad as mg
import minigrad.nn.functional as F
from minigrad import nn
from tests.autograd.checking import assert_close, leaf


def stored(put):
    def number(t):
        array = np.zeros(1)
        put(array, t)
        return array[0]

    return number


AS_NUMBER = {
    "float": float,
    "math": lambda t: math.log(math.exp(t)),
    "complex": lambda t: complex(t).real,
    "percent": lambda t: float("%f" % t),  # noqa: UP031
    "statistics": lambda t: statistics.fmean([t]),
    "float64": np.float64,
    "float32": np.float32,
    "fromiter": lambda t: np.fromiter([t], float)[0],
    "a list": lambda t: np.mean([t, t]),
    "full": lambda t: np.full(1, t)[0],
    "fill": stored(np.ndarray.fill),
    "setitem": stored(lambda array, t: operator.setitem(array, 0, t)),
    "flat": stored(lambda array, t: operator.setitem(array.flat, 0, t)),
    "put": stored(lambda array, t: array.put(0, t)),
}


@pytest.mark.parametrize("name", AS_NUMBER)
def test_a_python_number_is_refused_while_it_would_drop_a_gradient(name):
    number, w = AS_NUMBER[name], leaf(3.0)
    loss = w * w
    for tensor in (w, loss):
        with pytest.raises((TypeError, ValueError)) as caught:
            number(tensor)
        if name != "flat":  # NumPy drops the message there
            message = str(caught.value.__cause__ or caught.value)
            assert "mg.exp" in message and ".item()" in message
    with mg.no_grad():
        assert number(w) == pytest.approx(3)
    assert number(w.detach()) == pytest.approx(3)

    loss.backward()
    assert number(loss) == pytest.approx(9)
    for tensor in (w, loss * 1):
        with pytest.raises((TypeError, ValueError)):
            number(tensor)


def test_logging_needs_no_backward():
    loss = leaf(3.0) ** 2
    assert (loss.item(), f"{loss:.1f}", int(loss), bool(loss > 8)) == (9, "9.0", 9, True)


def test_the_backward_of_many_values_does_not_free_them():
    y = leaf([1.0, 2.0]) * 2
    y.backward([1.0, 1.0])
    with pytest.raises(TypeError, match="gradient"):
        np.sort(y)


def set_data(array):
    t = mg.zeros(3)
    t.data = array
    return t


def set_grad(array):
    t = leaf(np.zeros(3))
    t.grad = array
    return t.grad


def as_seed(array):
    t = leaf(np.zeros(3))
    return mg.grad(t * 1, t, grad=array)[0]


WAYS_IN = {
    "tensor": mg.tensor,
    "Parameter": nn.Parameter,
    "a list": lambda x: mg.tensor([x])[0],
    "a nested list": lambda x: mg.tensor([(x,)])[0, 0],
    "its elements": lambda x: mg.tensor([x[0], x[1], x[2]]),
    "an operand": lambda x: mg.zeros(3) + x,
    "arrays alone": lambda x: mg.stack([x])[0],
    "a sum of them": lambda x: mg.sum(x[None], 0),
    "a product": lambda x: mg.tensor(np.eye(3)) @ x,
    "einsum": lambda x: mg.einsum("i->i", x),
    "pad": lambda x: mg.pad(x, 0),
    "an index": lambda x: mg.tensor([0.0, 1, 2, 3])[x.astype(int)],
    "data": set_data,
    "grad": set_grad,
    "grad=": as_seed,
    "pad_sequence": lambda x: nn.utils.pad_sequence([x])[0][:, 0],
    "a target": lambda x: mg.sqrt(F.mse_loss(mg.zeros(3), x, reduction="none")),
    "a scan": lambda x: mg.scan(lambda x, h: (x, h), x, 0.0)[0],
    "lengths": lambda x: mg.scan(lambda x, h: (x, h + x), mg.ones(3, 3), mg.zeros(3), x)[1],
    "a primitive's result": lambda x: mg.primitive("read", lambda _: x)(mg.zeros(3)),
}


@pytest.mark.parametrize("name", WAYS_IN)
def test_a_masked_array_is_refused_if_it_hides_anything(name):
    values = np.array([1.0, 2.0, 3.0])
    assert_close(WAYS_IN[name](np.ma.array(values, mask=False)), values)
    with pytest.raises(ValueError, match=r"mask=.*\.filled\(\)"):
        WAYS_IN[name](np.ma.masked_equal(values, 2))


@pytest.mark.parametrize(
    "use",
    [
        lambda x: nn.GRU(1, 2)(mg.ones(3, 1), mask=x > 0),
        lambda x: F.mse_loss(mg.ones(3), mg.ones(3), mask=x > 0),
        lambda x: mg.ones(3)[x > 0],
        lambda x: mg.pad(mg.ones(3), 1, constant_values=x[:2]),
        lambda x: mg.pad(mg.ones(3), x[:2].astype(int)),
        lambda x: mg.repeat(mg.ones(3), x.astype(int)),
        lambda x: mg.tile(mg.ones(3), x.astype(int)),
        lambda x: mg.roll(mg.ones(3), x.astype(int), 0),
        lambda x: mg.roll(mg.ones(1, 2, 3, 4), 1, x.astype(int)),
        lambda x: nn.Linear(3, 1, bias=False).load_state_dict({"weight": x[None]}),
        lambda x: list(mg.truncated(nn.GRU(1, 2), x[:, None], every=3)),
    ],
)
def test_so_is_a_mask_a_setting_a_weight_or_a_stream_that_hides_anything(use):
    with pytest.raises(ValueError, match="masked array"):
        use(np.ma.masked_equal([1.0, 2.0, 3.0], 2))


@pytest.mark.parametrize(
    "use",
    [
        lambda n: mg.ones(2, 3).sum(n),
        lambda n: mg.ones(2, 3).sum((0, n)),
        lambda n: mg.stack([mg.ones(2)], n),
        lambda n: mg.ones(3)[n:],
        lambda n: mg.ones(3)[n == 1],
        lambda n: mg.zeros(2, n),
        lambda n: mg.full(2, n),
        lambda n: nn.init.constant_(mg.ones(2), n),
    ],
)
def test_so_is_a_single_masked_number(use):
    assert_close(use(np.ma.array(1, mask=False)), use(1))
    with pytest.raises(ValueError, match="masked array"):
        use(np.ma.array(1, mask=True))


USES = {
    "a product": lambda h, matrix: h @ matrix,
    "a transpose": lambda h, matrix: h @ matrix.T,
    "another dtype": lambda h, matrix: h.astype("float32") @ matrix,
    "from the left": lambda h, matrix: np.dot(matrix, h[0])[None],
    "linear": F.linear,
    "einsum": lambda h, matrix: mg.einsum("bi,ji->bj", h, matrix),
}


@pytest.mark.parametrize("name", USES)
def test_a_matrix_that_every_step_reads_is_kept_once(name, allocated):
    matrix, states = np.eye(200), [leaf(np.ones((1, 200)))]

    def loop():
        for _ in range(50):
            states.append(mg.tanh(USES[name](states[-1], matrix)))

    assert allocated(loop)[0] < 4 * matrix.nbytes


def test_an_array_that_is_refilled_between_steps_stays_right(rng):
    w, array, expected, total = leaf(np.ones(1000)), np.zeros(1000), np.zeros(1000), 0
    for place in [0, 999, None, 500, None]:
        if place is not None:
            array[place] += 1
        total, expected = total + (w * array).sum(), expected + array
    array.fill(np.nan)
    assert_close(mg.grad(total, w)[0], expected)


def test_a_zero_that_changes_its_sign_is_a_change():
    array, one = np.zeros(1000), mg.ones(1, dtype="float64")
    before = one * array
    array[7] = -0.0
    assert np.signbit((one * array).numpy()).sum() == 1 and not np.signbit(before.numpy()).any()
