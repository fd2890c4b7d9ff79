"""Making tensors, reading them, and their dtypes."""

import copy
import operator
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import minigrad as mg
from tests.autograd.checking import assert_close, leaf


@pytest.mark.parametrize(
    ("data", "dtype"),
    [
        (1.5, "float32"),
        ([[1, 2.5]], "float32"),
        ([], "float32"),
        ([1, 2], int),
        ([True], bool),
        (np.float64(1), "float64"),
        (np.ones(2), "float64"),
        ([np.ones(2), np.ones(2)], "float64"),
        (np.ones(2, "uint8"), "uint8"),
        (np.ones(2, ">f8"), "float64"),
    ],
)
def test_arrays_keep_their_dtype_and_python_floats_are_float32(data, dtype):
    assert mg.tensor(data).dtype == dtype
    assert_close(mg.tensor(data), np.array(data))


def test_python_floats_reach_float64_unrounded():
    assert mg.tensor([0.1], "float64").item() == 0.1
    assert (mg.ones(1, dtype="float64") * 0.1).item() == 0.1
    assert (mg.ones(1, dtype="float64") * [0.1]).item() == 0.1


@pytest.mark.parametrize("data", ["text", None, [1j], {"a": 1}])
def test_only_real_numbers_are_held(data):
    with pytest.raises(TypeError, match="real numbers"):
        mg.tensor(data)


@pytest.mark.parametrize("dtype", ["int64", "bool", "float16"])
def test_gradients_need_float32_or_float64(dtype):
    with pytest.raises(TypeError, match=f"float32 and float64.*{dtype}"):
        mg.tensor([1], dtype, requires_grad=True)


def test_values_are_copied_in_and_out():
    source = np.ones(2)
    tensor = mg.tensor(source)
    source[0] = tensor.numpy()[1] = np.asarray(tensor)[1] = 7
    assert_close(tensor, [1, 1])


def test_description():
    values = np.arange(6.0).reshape(2, 3)
    tensor = mg.tensor(values, name="x")
    assert (tensor.shape, tensor.ndim, tensor.size, len(tensor)) == ((2, 3), 2, 6, 2)
    assert (tensor.name, tensor.requires_grad, tensor.grad) == ("x", False, None)
    assert_close(tensor.T, values.T)
    assert tensor.named("y") is tensor and tensor.name == "y"
    assert repr(leaf([1, 2]).named("w")) == (
        "Tensor([1., 2.], dtype=float64, requires_grad=True, name='w')"
    )


def test_iteration_gives_rows_on_the_graph():
    x = leaf([[1, 2], [3, 4]])
    first, second = x
    (first * second).sum().backward()
    assert_close(x.grad, [[3, 4], [1, 2]])


def test_one_element_is_a_python_number():
    assert type(leaf([[2.5]]).item()) is float
    assert (float(mg.tensor(2.5)), int(leaf(2.5)), f"{leaf(2.5):.2f}") == (2.5, 2, "2.50")
    assert leaf(2) > 1 and not leaf(0)
    assert "abc"[mg.tensor(1)] == "b"


@pytest.mark.parametrize("read", [bool, float, mg.Tensor.item])
def test_several_elements_are_not(read):
    with pytest.raises(ValueError, match=r"one element.*\(2,\)"):
        read(mg.ones(2))


@pytest.mark.parametrize("use", [len, list])
def test_a_scalar_has_no_rows(use):
    with pytest.raises(TypeError, match="scalar"):
        use(mg.tensor(1.0))


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda tensor: pickle.loads(pickle.dumps(tensor))]
)
def test_a_copy_drops_the_graph(clone):
    x = leaf([1, 2])
    twin = clone((x * 3).named("y"))
    twin.sum().backward()
    assert (twin.name, twin.dtype, x.grad) == ("y", np.float64, None)
    assert_close(twin, [3, 6])
    assert_close(twin.grad, [1, 1])
    assert not np.shares_memory(clone(twin).grad, twin.grad)


OTHERS = [
    3,
    3.0,
    True,
    np.float64(3),
    np.full(2, 3.0),
    [3.0, 3.0],
    mg.tensor([3, 3]),
    mg.tensor(True),
]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("other", OTHERS, ids=repr)
def test_the_float_tensor_sets_the_dtype(dtype, other):
    x = leaf([1, 2], dtype)
    for combine in [operator.add, operator.sub, operator.mul, operator.truediv, operator.pow]:
        for result in (combine(x, other), combine(other, x)):
            assert result.dtype == mg.grad(result.sum(), x)[0].dtype == dtype
    assert mg.maximum(x, other).dtype == mg.where([True, False], x, other).dtype == dtype


@pytest.mark.parametrize(
    "function",
    [
        mg.mean,
        mg.max,
        mg.var,
        mg.logsumexp,
        lambda x: x.softmax(0),
        lambda x: x.clip(np.float64(0), 1.5),
        lambda x: x @ np.ones(2),
        lambda x: np.ones((2, 2)) @ x,
        lambda x: mg.stack([x, np.ones(2)]),
        lambda x: mg.concatenate([np.ones(2), x]),
    ],
)
def test_float32_stays_float32(function):
    x = leaf([1, 2], "float32")
    result = function(x)
    result.sum().backward()
    assert result.dtype == x.grad.dtype == np.float32


def test_two_float_tensors_promote_and_each_gradient_keeps_its_dtype():
    narrow, wide = leaf([1, 2], "float32"), leaf(3)
    product = narrow * wide
    product.sum().backward()
    assert (product.dtype, narrow.grad.dtype, wide.grad.dtype) == ("float64", "float32", "float64")
    assert_close(narrow.grad, [3, 3])
    assert_close(wide.grad, 3)


def test_integers_and_a_python_float_give_float32():
    result = mg.tensor([1, 2]) * 0.5
    assert result.dtype == np.float32
    assert_close(result, [0.5, 1])


def test_astype():
    x = leaf([1.5, -2.5], "float32")
    (x.astype("float64") * x.astype(int)).sum().backward()
    assert x.grad.dtype == np.float32
    assert_close(x.grad, [1, -2])
    with pytest.raises(TypeError, match="float16"):
        x.astype("float16")


@pytest.mark.parametrize("make", [mg.zeros, mg.ones, mg.randn, mg.rand])
def test_both_spellings_of_a_shape(make):
    assert make(2, 3).shape == make((2, 3)).shape == (2, 3)
    assert (make().shape, make(0).shape, make(2).dtype) == ((), (0,), np.float32)
    tensor = make(2, dtype="float64", requires_grad=True)
    assert tensor.dtype == np.float64 and tensor.requires_grad


@pytest.mark.parametrize(
    ("make", "like", "value"), [(mg.zeros, mg.zeros_like, 0), (mg.ones, mg.ones_like, 1)]
)
def test_constants(make, like, value):
    assert_close(make(2), [value, value])
    result = like(leaf([[5, 5]]))
    assert_close(result, [[value, value]])
    assert result.dtype == np.float64 and not result.requires_grad


def test_random_distributions():
    normal, uniform = mg.randn(20_000).numpy(), mg.rand(20_000).numpy()
    assert_close([normal.mean(), normal.std()], [0, 1], 0.02)
    assert_close([2 * uniform.mean(), 12 * uniform.var()], [1, 1], 0.01)
    assert uniform.min() >= 0 and uniform.max() < 1


def test_the_seed_decides_the_draws_and_numpy_has_no_part_in_them():
    def draws(seed, numpy_seed):
        np.random.seed(numpy_seed)
        mg.manual_seed(seed)
        ours = mg.randn(3).numpy().tolist()
        assert np.random.random() == np.random.RandomState(numpy_seed).random()
        return ours

    assert draws(1, 0) == draws(1, 5) != draws(2, 0)


def test_the_generator_state_can_be_restored_and_survives_a_bad_one():
    mg.rand(1)  # leaves half of a 64-bit draw waiting
    state = mg.get_rng_state()
    expected = mg.rand(3)
    mg.set_rng_state(state)
    with pytest.raises(ValueError, match="get_rng_state"):
        mg.set_rng_state({"bit_generator": "PCG64"})
    assert_close(mg.rand(3), expected, 0)


FORKING = """
import os, minigrad as mg
{seed}
for _ in range(3):
    if os.fork() == 0:
        print(mg.randn(1).item(), flush=True)
        os._exit(0)
    os.wait()
print(mg.randn(1).item())
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it needs fork")
def test_forked_workers_draw_their_own_numbers_which_follow_from_the_seed():
    def draws(seed):
        command = [sys.executable, "-c", FORKING.format(seed=seed)]
        return subprocess.check_output(command, cwd=Path(mg.__file__).parents[1]).split()

    seeded = draws("mg.manual_seed(0)")
    assert len(set(seeded)) == len(set(draws(""))) == 4
    assert seeded == draws("mg.manual_seed(0)")
    assert float(seeded[-1]) == mg.randn(1).item()  # forking leaves the parent's alone


def drawn_by_a_worker():
    if not hasattr(os, "fork"):
        pytest.skip("it needs fork")
    read, write = os.pipe()
    if not (child := os.fork()):
        try:
            os.write(write, mg.rand(4).numpy().tobytes())
        finally:
            os._exit(0)
    os.close(write)
    os.waitpid(child, 0)
    with open(read, "rb") as pipe:
        return pipe.read()


def test_a_restored_generator_gives_workers_the_same_numbers(tmp_path):
    first = drawn_by_a_worker()
    mg.save({"rng": mg.get_rng_state()}, tmp_path / "run")
    expected = [drawn_by_a_worker(), drawn_by_a_worker(), mg.rand(1).item()]
    mg.manual_seed(99)
    mg.set_rng_state(mg.load(tmp_path / "run")["rng"])
    assert [drawn_by_a_worker(), drawn_by_a_worker(), mg.rand(1).item()] == expected
    assert len({first, *expected}) == 4


def test_a_state_without_a_count_of_forks_is_like_a_new_seed():
    mg.manual_seed(5)
    expected = drawn_by_a_worker()
    mg.set_rng_state(np.random.PCG64(5).state)
    assert drawn_by_a_worker() == expected
    assert mg.rand(1, dtype="float64").item() == np.random.default_rng(5).random()


def test_workers_differ_across_a_trial_run():
    first = drawn_by_a_worker()
    mg.gradcheck(mg.tanh, mg.ones(1, dtype="float64", requires_grad=True))
    assert drawn_by_a_worker() != first


@pytest.mark.parametrize("forks", [-1, 1.5, None])
def test_a_bad_count_of_forks_changes_nothing(forks):
    before = mg.get_rng_state()
    with pytest.raises(ValueError, match="get_rng_state"):
        mg.set_rng_state({**np.random.PCG64(5).state, "forks": forks})
    assert mg.get_rng_state() == before
