"""`mg.grad` gives zeros only for a leaf that is unused. Elsewhere they would read as vanished."""

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from tests.autograd.checking import assert_close, leaf


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("pick", [lambda ys, h: ys[1], lambda ys, h: ys.T, lambda ys, h: h])
def test_by_a_computed_tensor_that_is_not_in_the_graph(pick, create_graph, on_backend):
    outputs, h = on_backend(nn.GRU(1, 2))(mg.ones(3, 1, 1))
    loss = outputs.sum()
    assert_close(mg.grad(loss, outputs)[0], np.ones((3, 1, 2)))
    with pytest.raises(ValueError, match=r"reaches input 1, a computed tensor.*mg\.history"):
        mg.grad(loss, [outputs, pick(outputs, h)], create_graph=create_graph)


def thawed_last(x, w):
    loss = (x * w).sum()
    x.requires_grad = True
    return loss


def thawed_half_way(x, w):
    y = x * w
    x.requires_grad = True
    return (y + x).sum()


def thawed_after_work_that_left_no_record(x, w):
    y = x * 2
    x.requires_grad = True
    return (y * w).sum()


def written_to_and_thawed(x, w):
    loss = (x * w).sum()
    x.data += 1
    x.requires_grad = True
    return loss


def frozen_again():
    x = leaf([1, 2])
    x.requires_grad = False
    return x


@pytest.mark.parametrize("make", [lambda: mg.ones(2), lambda: leaf([1, 2]).detach(), frozen_again])
@pytest.mark.parametrize(
    "forward",
    [thawed_last, thawed_half_way, thawed_after_work_that_left_no_record, written_to_and_thawed],
)
def test_by_a_leaf_that_came_to_require_a_gradient_too_late(forward, make):
    x, w = make(), leaf(3)
    loss = forward(x, w)
    with pytest.raises(ValueError, match=r"Input 1 came to require a gradient after"):
        mg.grad(loss, [w, x])
    assert_close(mg.grad((x * w).sum(), x)[0], [3, 3])


def test_by_a_weight_that_was_frozen_while_its_layer_ran(on_backend):
    layer = on_backend(nn.RNN(1, 2))
    layer.weight_hh_l0.requires_grad = False
    outputs, _ = layer(mg.ones(3, 1, 1))
    layer.weight_hh_l0.requires_grad = True
    with pytest.raises(ValueError, match="after the forward pass"):
        mg.grad(outputs.sum(), layer.parameters())


def test_an_unused_leaf_keeps_its_zeros():
    x, thawed_in_time = leaf(3), mg.ones(2)
    thawed_in_time.requires_grad = True
    assert_close(mg.grad(thawed_in_time, thawed_in_time, [3, 4])[0], [3, 4])
    y = x * x
    by_x, *others = mg.grad(y, [x, thawed_in_time, leaf([1, 2])])
    assert (by_x.item(), [each.numpy().tolist() for each in others]) == (6, [[0, 0], [0, 0]])
