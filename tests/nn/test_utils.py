"""Gradient clipping and padding."""

import numpy as np
import pytest

from minigrad.nn.utils import clip_grad_norm_, pad_sequence
from tests.autograd.checking import assert_close, leaf


def with_gradient(gradient):
    tensor = leaf(np.zeros_like(gradient), "float32")
    tensor.grad = gradient
    return tensor


@pytest.mark.parametrize("scale", [0, 1e-30, 0.1, 1, 1e30, 8e37])
def test_the_joint_norm_is_returned_and_limited(scale):
    a, b = with_gradient([3.0 * scale, 0]), with_gradient(-4.0 * scale)
    norm = clip_grad_norm_(iter([a, b, a, leaf(1)]), max_norm=1)
    assert norm == pytest.approx(5 * scale, rel=1e-6, abs=0)
    expected = np.array([3, 0, -4]) * min(scale, 1 / 5)
    np.testing.assert_allclose([*a.grad, b.grad], expected, rtol=1e-5)
    assert a.grad.dtype == b.grad.dtype == np.float32


def test_a_scale_factor_too_small_for_float32():
    tensor = with_gradient([1e38])
    clip_grad_norm_(tensor, 1e-9)
    np.testing.assert_allclose(tensor.grad, [1e-9], rtol=1e-6)


def test_one_tensor_is_clipped_as_a_whole():
    tensor = with_gradient([[6.0], [8.0]])
    assert clip_grad_norm_(tensor, 5) == pytest.approx(10)
    assert_close(tensor.grad, [[3], [4]], 1e-6)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_gradient_that_is_not_finite_raises_before_any_change(bad):
    good = with_gradient([100.0])
    with pytest.raises(FloatingPointError, match=r"w holds NaN or infinity"):
        clip_grad_norm_([good, with_gradient([1, bad]).named("w")], 1)
    assert good.grad == 100


@pytest.mark.parametrize(
    ("parameters", "max_norm", "message"),
    [([], 1, "no parameters"), ([leaf(1)], -1, "positive"), ([leaf(1)], np.nan, "positive")],
)
def test_bad_arguments_of_clipping(parameters, max_norm, message):
    with pytest.raises(ValueError, match=message):
        clip_grad_norm_(parameters, max_norm)


@pytest.mark.parametrize("batch_first", [False, True])
def test_ids_are_padded_as_ids(batch_first):
    batch, lengths = pad_sequence([[1], [], [2, 3, 4]], batch_first, padding_value=-100)
    rows = np.array([[1, -100, -100], [-100, -100, -100], [2, 3, 4]])
    assert_close(batch, rows if batch_first else rows.T)
    assert batch.dtype.kind == "i" and list(lengths) == [1, 0, 3]


def test_padding_stays_on_the_graph():
    short, long = leaf([[1, 2]]), leaf([[3, 4], [5, 6]])
    batch, _ = pad_sequence([short, long])
    assert_close(batch, [[[1, 2], [3, 4]], [[0, 0], [5, 6]]])
    batch.backward(np.arange(8).reshape(2, 2, 2))
    assert_close(short.grad, [[0, 1]])
    assert_close(long.grad, [[2, 3], [6, 7]])


@pytest.mark.parametrize(
    ("sequences", "options", "message"),
    [
        ([], {}, "one or more"),
        ([1.0, 2.0], {}, r"\(\)"),
        ([np.ones((2, 3)), np.ones((2, 4))], {}, r"\(2, 3\), \(2, 4\)"),
        ([[1], [1, 2]], {"padding_value": np.nan}, "cannot be padded with nan"),
    ],
)
def test_bad_sequences(sequences, options, message):
    with pytest.raises(ValueError, match=message):
        pad_sequence(sequences, **options)


@pytest.mark.parametrize(
    ("dtype", "padding", "result"),
    [
        ("bool", 0, "bool"),
        ("bool", -100, "int64"),
        ("uint8", 255.0, "uint8"),
        ("uint8", -100, "int64"),
        ("uint8", np.int64(-1), "int64"),
        ("int8", 200, "int64"),
        ("uint64", 2**64 - 1, "uint64"),
        ("float16", -1e9, "float32"),
        ("float16", 2.0**-40, "float32"),
        ("float16", -np.inf, "float16"),
        ("float32", np.nan, "float32"),
    ],
)
def test_the_dtype_is_widened_only_if_it_cannot_hold_the_padding(dtype, padding, result):
    batch, _ = pad_sequence([np.ones(2, dtype), np.ones(1, dtype)], padding_value=padding)
    assert batch.dtype == result
    np.testing.assert_equal(batch.numpy().tolist(), [[1, 1], [1, padding]])


def test_padding_may_be_rounded():
    assert pad_sequence([[1.0], []], padding_value=0.1)[0].numpy()[0, 1] == np.float32(0.1)


@pytest.mark.parametrize(
    ("dtype", "padding"),
    [("bool", 0.5), ("int64", np.inf), ("int64", 2**63), ("uint64", -1), ("float32", 1e300)],
)
def test_padding_that_would_become_another_number_is_refused(dtype, padding):
    with pytest.raises(ValueError, match=f"{dtype} cannot be padded"):
        pad_sequence([np.ones(2, dtype), np.ones(1, dtype)], padding_value=padding)
