"""A write takes effect on later operations, and never on a graph that is already recorded."""

import operator

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from tests.autograd.checking import assert_close, leaf


def set_elements(x):
    x.data[...] = 5


def set_whole(x):
    x.data = [5.0]


def add_in_place(x):
    x.data += 2


def through_a_view(x):
    x.data[:].reshape(1, 1)[0, 0] = 5


@pytest.mark.parametrize("write", [set_elements, set_whole, add_in_place, through_a_view])
def test_a_write_between_forward_and_backward(write):
    x = leaf([3])
    before = x * x
    write(x)
    after = x * x
    assert (before.item(), after.item()) == (9, 25)
    assert mg.grad(before + after, x)[0].item() == 6 + 10
    before.backward()
    assert x.grad == 6


def test_a_held_buffer_stays_connected():
    x = leaf([1])
    view = x.data[:]
    total = 0
    for value in (2, 3, 4):
        view[0] = value
        total = total + x * x
    total.backward()
    assert (total.item(), x.grad) == (29, 18)


def test_data_can_be_put_aside_and_put_back():
    x = leaf([1])
    saved = x.data
    x.data = saved + 5
    assert x.item() == 6
    x.data = saved
    assert x.item() == 1


def test_two_tensors_can_swap_their_data():
    a, b = leaf([1]), leaf([2])
    a.data, b.data = b.data, a.data
    assert (a.item(), b.item()) == (2, 1)


def test_setting_data_copies_and_keeps_shape_and_dtype():
    x, given = leaf([1, 2], "float32"), np.array([3.0, 4.0])
    x.data = given
    given[0] = 0
    with pytest.raises(ValueError, match=r"\(2,\).*\(1,\)"):
        x.data = np.ones(1)
    assert x.dtype == np.float32 and x.requires_grad
    assert_close(x, [3, 4])


def test_a_write_to_a_result_leaves_its_rule_alone():
    x = leaf([0])
    y = x.exp()  # whose rule reads its result
    before = y * 1
    y.data[...] = 50
    before.backward()
    assert (x.grad, y.item()) == (1, 50)


WRITES = {
    "item": lambda t: operator.setitem(t.data, ..., 5),
    "whole": lambda t: setattr(t, "data", np.full(t.shape, 5.0)),
    "in place": lambda t: operator.imul(t.data, 2),
    "through a view": lambda t: operator.setitem(t.data[:], 0, 5),
    "ufunc": lambda t: np.add.at(t.data, 0, 1),
}
VIEWS = [mg.transpose, mg.flip, lambda x: x[:], lambda x: x[[0]], lambda x: x.reshape(2)]


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("derive", VIEWS)
def test_a_write_to_a_slice_is_refused_since_its_source_would_not_get_it(
    derive, write, requires_grad
):
    x = mg.tensor([3.0, 3.0], requires_grad=requires_grad)
    with pytest.raises(ValueError, match=r"p\.data\[rows\] = v"):
        WRITES[write](derive(x))
    assert_close(x, [3, 3])


@pytest.mark.parametrize("part", [lambda p: p[0], lambda p: next(iter(p)), lambda p: p.T[:1]])
def test_an_update_of_a_slice_of_a_parameter_is_refused(part):
    embed = nn.Embedding(2, 3)
    with mg.no_grad():
        with pytest.raises(ValueError, match=r"p\.data\[rows\] = v"):
            operator.imul(part(embed.weight), 0)
        assert not operator.imul(embed([0]), 0).numpy().any()  # a lookup is a result like any other


def test_the_data_of_a_slice_can_be_read_and_copied():
    data = leaf([1, 2, 3])[1:].data
    copy = data.copy()
    copy[0] = 7
    copy += 1
    assert (repr(data), (data * 2).tolist(), copy.tolist()) == ("array([2., 3.])", [4, 6], [8, 4])


def test_a_detached_tensor_takes_a_write_only_if_someone_has_it():
    x = leaf([3, 3])
    y, state = (x * x).sum(), x.detach()
    state.data[0] = 0
    with pytest.raises(ValueError, match="read-only"):
        x.detach().data[0] = 0
    y.backward()
    assert_close(state, [0, 3])
    assert_close(x.grad, [6, 6])


@pytest.mark.parametrize(
    "write",
    [
        lambda t: np.fill_diagonal(t, 1),
        lambda t: np.copyto(t, 1),
        lambda t: np.copyto(dst=t, src=1),
        lambda t: np.put(t, 0, 1),
        lambda t: np.putmask(t, np.eye(2), 1),
        lambda t: np.clip(t, 1, 2, out=t),
        lambda t: np.dot(np.eye(2), np.eye(2), t),
        lambda t: np.cumsum(np.eye(2), 0, out=t),
    ],
)
def test_a_numpy_function_that_writes_is_refused(write):
    t = mg.zeros(2, 2, dtype="float64")
    with pytest.raises(TypeError, match=r"t\.data"):
        write(t)
    assert not t.numpy().any()


@pytest.mark.parametrize("update", [operator.imul, operator.isub, operator.imatmul])
@pytest.mark.parametrize("frozen_at_birth", [False, True])
def test_a_frozen_parameter_changes_in_place_as_a_trained_one_does(update, frozen_at_birth):
    p = nn.Parameter([[3.0]], requires_grad=not frozen_at_birth)
    p.requires_grad, two = False, np.array([[2.0]])
    with pytest.raises(RuntimeError, match="no_grad"):
        update(p, two)
    with mg.no_grad():
        update(p, two)
    assert_close(p, update(np.array([[3.0]]), two))


@pytest.mark.parametrize("as_tensor", [False, True])
def test_an_input_buffer_refilled_at_each_step(as_tensor):
    w, total = leaf([1]), 0
    source = mg.zeros(1) if as_tensor else np.zeros(1)
    buffer = source.data if as_tensor else source
    for value in (1, 2, 4):
        buffer[0] = value
        total = total + w * source
    total.backward()
    assert w.grad == 7


@pytest.mark.parametrize("key", [[0, 0], np.array([0, 0]), np.array([True, False])], ids=repr)
def test_an_index_changed_after_use(key):
    x, key = leaf([1, 1]), key.copy()
    y = x[key].sum()
    key[0], key[1] = 0, 1
    y.backward()
    assert_close(x.grad, [y.item(), 0])


def test_a_condition_changed_after_use():
    x, condition = leaf([1, 1]), np.array([True, False])
    y = mg.where(condition, x, 0).sum()
    condition[:] = False, True
    y.backward()
    assert_close(x.grad, [1, 0])


def step_through_data(p):
    p.data -= 0.25 * p.grad


def step_under_no_grad(p):
    with mg.no_grad():
        p -= 0.25 * p.grad


def step_by_optimiser(p):
    optim.SGD([p], lr=0.25).step()


@pytest.mark.parametrize("step", [step_through_data, step_under_no_grad, step_by_optimiser])
def test_gradient_descent_by_each_spelling(step):
    p = leaf(8)
    for _ in range(3):
        p.grad = None
        (p * p).backward()
        step(p)
    assert p.item() == 1


@pytest.mark.parametrize("step", [step_under_no_grad, step_by_optimiser])
@pytest.mark.parametrize("differentiate", [lambda y, p: y.backward(), mg.grad])
def test_a_graph_from_before_a_step_is_refused_and_no_gradient_changes(step, differentiate):
    other, p, another = leaf(1), leaf(8).named("p"), leaf(1)
    y = other * p * another
    p.grad = 1.0
    step(p)
    with pytest.raises(RuntimeError, match=r"p has been stepped.*mg\.detach"):
        differentiate(y, p)
    assert (other.grad, p.grad, another.grad) == (None, 1, None)


def step_by_assignment(p):
    p.data = p.data - 0.25 * p.grad


def step_element_by_element(p):
    p.data[...] = p.item() - 0.25 * p.grad


@pytest.mark.parametrize("step", [step_through_data, step_by_assignment, step_element_by_element])
@pytest.mark.parametrize("by_backward", [True, False])
def test_a_forgotten_detach_is_caught_with_updates_by_hand(step, by_backward, scan):
    w = leaf(0.5)

    def window(h):
        _, h = scan(lambda x, h: (h, w * h + x), np.ones(3), h)
        if by_backward:
            w.grad = None
            h.backward()
        else:
            w.grad = mg.grad(h, w)[0]
        step(w)
        return h

    h = window(window(np.zeros(())).detach())
    with pytest.raises(RuntimeError, match=r"mg\.detach"):
        window(h)


def test_a_graph_of_two_versions_can_be_differentiated_twice():
    x = leaf(3)
    before = x * x
    x.data = 5.0
    total = before + x * x
    total.backward()
    total.backward()
    assert x.grad == 2 * (6 + 10)


def test_a_stale_graph_is_noticed_after_any_number_of_steps_and_writes():
    p = leaf(8)
    for _ in range(3):
        y, p.grad = p * p, 1.0
        step_by_optimiser(p)
        p.data = 8.0
        with pytest.raises(RuntimeError, match="stepped"):
            y.backward()


def test_a_result_that_was_written_to_collects_the_gradient_of_all_its_uses():
    y = leaf(1) * 3
    before = y * y
    y.data = 5.0
    assert mg.grad(before + y * y, y)[0].item() == 6 + 10


def test_freezing_and_thawing():
    x, w = leaf(2), leaf(3)
    w.requires_grad = False
    (x * w).backward()
    assert (x.grad, w.grad) == (3, None)
    w.requires_grad = True
    (x * w).backward()
    assert (x.grad, w.grad) == (6, 2)
