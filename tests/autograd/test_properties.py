"""Operations over generated shapes, axes and indices: values as in NumPy, gradients as measured."""

import numpy as np
import pytest
from hypothesis import given, strategies as st
from hypothesis.extra import numpy as arrays

import minigrad as mg
from tests.autograd.checking import assert_close, assert_first_order, leaf

SMALL = {"max_dims": 3, "max_side": 3}
any_shape = arrays.array_shapes(min_dims=0, min_side=0, **SMALL)
filled_shape = arrays.array_shapes(min_dims=0, **SMALL)
shape_with_axes = arrays.array_shapes(min_dims=1, min_side=0, **SMALL)


def check(ours, numpy, *shapes):
    rng = np.random.default_rng(3)
    values = [np.asarray(rng.uniform(0.5, 2, shape)) for shape in shapes]
    assert_close(ours(*map(leaf, values)), numpy(*values))
    assert_first_order(ours, *values)


def check_call(name, shape, *args, **kwargs):
    ours, numpy = getattr(mg, name), getattr(np, name)
    check(lambda x: ours(x, *args, **kwargs), lambda x: numpy(x, *args, **kwargs), shape)


def one_axis(ndim):
    return st.integers(-ndim, ndim - 1)


def any_axes(ndim):
    return st.none() | arrays.valid_tuple_axes(ndim) | (one_axis(ndim) if ndim else st.nothing())


def broadcastable(count):
    return arrays.mutually_broadcastable_shapes(num_shapes=count, min_side=0, **SMALL)


@pytest.mark.parametrize(
    "name", ["add", "subtract", "multiply", "divide", "power", "maximum", "minimum"]
)
@given(broadcastable(2))
def test_broadcasting(name, shapes):
    check(getattr(mg, name), getattr(np, name), *shapes.input_shapes)


@given(broadcastable(3))
def test_where_broadcasts_all_three(shapes):
    mask = np.random.default_rng(4).random(shapes.input_shapes[0]) < 0.5
    check(
        lambda a, b: mg.where(mask, a, b),
        lambda a, b: np.where(mask, a, b),
        *shapes.input_shapes[1:],
    )


@given(broadcastable(3))
def test_clip_between_tensors(shapes):
    check(mg.clip, np.clip, *shapes.input_shapes)


@given(broadcastable(3))
def test_one_tensor_broadcast_in_several_ways(shapes):
    def function(x, a, b):
        return (x + a).sum() * (x * b).sum() + (x * a).sum() + x.sum()

    check(function, function, *shapes.input_shapes)


@given(
    arrays.mutually_broadcastable_shapes(
        signature=np.matmul.signature, max_dims=2, min_side=0, max_side=3
    )
)
def test_matmul(shapes):
    check(mg.matmul, np.matmul, *shapes.input_shapes)


@pytest.mark.parametrize("name", ["sum", "mean", "var", "max", "min"])
@given(st.data(), st.booleans())
def test_reductions(name, data, keepdims):
    shape = data.draw(any_shape if name == "sum" else filled_shape)
    check_call(name, shape, axis=data.draw(any_axes(len(shape))), keepdims=keepdims)


@given(st.data(), filled_shape, st.booleans())
def test_logsumexp_and_softmax(data, shape, keepdims):
    axis = data.draw(any_axes(len(shape)))

    def softmax(x):
        return np.exp(x) / np.exp(x).sum(axis, keepdims=True)

    check(lambda x: x.softmax(axis), softmax, shape)
    check(lambda x: x.log_softmax(axis), lambda x: np.log(softmax(x)), shape)
    check(
        lambda x: x.logsumexp(axis, keepdims),
        lambda x: np.log(np.exp(x).sum(axis, keepdims=keepdims)),
        shape,
    )


@given(st.data(), shape_with_axes)
def test_operations_along_axes(data, shape):
    axis = one_axis(len(shape))
    check_call("cumsum", shape, data.draw(st.none() | axis))
    check_call("flip", shape, data.draw(any_axes(len(shape))))
    check_call("swapaxes", shape, data.draw(axis), data.draw(axis))


@given(st.data(), any_shape)
def test_rearranging(data, shape):
    check_call("transpose", shape, data.draw(st.none() | st.permutations(range(len(shape)))))
    check_call("reshape", shape, shape[::-1])
    check_call("squeeze", shape)
    check_call("expand_dims", shape, data.draw(one_axis(len(shape) + 1)))
    check_call("broadcast_to", shape, (2, *(3 if size == 1 else size for size in shape)))


@pytest.mark.parametrize("name", ["stack", "concatenate"])
@given(st.data(), shape_with_axes)
def test_joining(name, data, shape):
    axis = data.draw(one_axis(len(shape) + (name == "stack")))
    ours, numpy = getattr(mg, name), getattr(np, name)
    check(lambda a, b: ours([a, b, a], axis), lambda a, b: numpy([a, b, a], axis), shape, shape)


@given(st.data(), shape_with_axes, st.lists(st.integers(-4, 4), max_size=3))
def test_split_at_any_positions(data, shape, cuts):
    axis = data.draw(one_axis(len(shape)))
    check(
        lambda x: mg.concatenate(mg.split(x, cuts, axis)[::-1], axis),
        lambda x: np.concatenate(np.split(x, cuts, axis)[::-1], axis),
        shape,
    )


@given(st.data(), any_shape)
def test_basic_indexing(data, shape):
    key = data.draw(arrays.basic_indices(shape, allow_newaxis=True))
    check(lambda x: x[key], lambda x: x[key], shape)


@given(st.data(), arrays.array_shapes(**SMALL))
def test_advanced_indexing_mixed_with_slices(data, shape):
    picks = arrays.integer_array_indices(shape, result_shape=arrays.array_shapes(**SMALL))
    key = tuple(
        data.draw(st.sampled_from([part, slice(None, None, -1), -1])) for part in data.draw(picks)
    )
    check(lambda x: x[key], lambda x: x[key], shape)


@given(st.data(), shape_with_axes)
def test_boolean_indexing(data, shape):
    mask = data.draw(arrays.arrays(bool, shape[: data.draw(st.integers(1, len(shape)))]))
    check(lambda x: x[mg.tensor(mask)], lambda x: x[mask], shape)
