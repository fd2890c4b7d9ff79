"""`mg.save` and `mg.load`."""

import errno
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, strategies as st
from hypothesis.extra import numpy as arrays

import minigrad as mg
from minigrad import nn
from tests.autograd.checking import assert_close
from tests.cases import enough, in_c_too
from tests.data import training

ROOT = Path(__file__).parents[1]
STORED = ROOT / "tests" / "data" / "checkpoint_v1.safetensors"
GRID = np.arange(12.0).reshape(3, 4)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file.safetensors"


def assert_identical(actual, expected):
    """The same types, structure, dtypes and bits."""
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_identical(actual[key], expected[key])
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_identical(*pair)
    elif isinstance(expected, np.ndarray | np.generic):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert actual.tobytes() == expected.tobytes()
    else:
        assert repr(actual) == repr(expected)


dtypes = st.sampled_from(
    ["bool", "uint8", "int32", "int64", "uint64", "float16", "float32", "float64"]
)
keys = st.sampled_from(["", "a", "a/a", "a'", "0", 0, "array", "dict", "__metadata__", "隠れ"])
values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=3)
    | arrays.arrays(dtypes, arrays.array_shapes(min_dims=0, min_side=0, max_side=2))
    | dtypes.map(lambda dtype: np.ones((), dtype)[()]),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(keys, inner),
    max_leaves=8,
)


@given(state=st.dictionaries(keys, values))
def test_anything_nested_comes_back_as_it_was_saved(state, tmp_path_factory):
    path = tmp_path_factory.getbasetemp() / "nested.safetensors"
    mg.save(state, path)
    assert_identical(mg.load(path), state)


@pytest.mark.parametrize(
    "state",
    [
        {},
        {"a/b": GRID, "a": {"b": GRID + 1}, "a/b'": GRID + 2},
        {0: GRID, "0": GRID + 1},
        {"__metadata__": GRID},
        {"x": {"array": "y"}, "y": GRID},
        {"numbers": [2**128, float("nan"), -float("inf"), -0.0, 0.1, True, np.float64(0.1)]},
    ],
)
def test_awkward_names_and_numbers(state, path):
    mg.save(state, str(path))
    assert_identical(mg.load(str(path)), state)


@pytest.mark.parametrize(
    "array",
    [
        GRID.T,
        GRID[::-1, ::2],
        np.broadcast_to(GRID[0], (2, 4)),
        GRID.astype(">f8"),
        mg.tensor(GRID).T,
        GRID.view(type("Subclass", (np.ndarray,), {})),
    ],
    ids=["transposed", "strided", "broadcast", "big_endian", "tensor", "subclass"],
)
def test_any_memory_layout(array, path):
    mg.save({"x": array}, path)
    assert_identical(mg.load(path), {"x": np.array(array, np.float64)})


def test_loaded_arrays_are_writable_and_outlive_the_file(path):
    mg.save({"x": GRID}, path)
    loaded = mg.load(path)["x"]
    loaded += 1
    assert_close(mg.load(path)["x"], GRID)
    path.write_bytes(b"")
    assert_close(loaded, GRID + 1)


def test_the_file_is_laid_out_as_documented(path):
    mg.save({"w": GRID}, path)
    assert path.read_bytes() == safetensors.numpy.save({"w": GRID})

    mg.save({"model": {"w": GRID}, "more": [7, (np.float32(1), None)]}, path)
    with safetensors.safe_open(path, "np") as file:
        assert sorted(file.keys()) == ["model/w", "more/1/0"]
        description = json.loads(file.metadata()["minigrad"])
    model = {"dict": [["w", {"array": "model/w"}]]}
    more = {"list": [7, {"tuple": [{"scalar": "more/1/0"}, None]}]}
    assert description == {"version": 1, "outline": {"dict": [["model", model], ["more", more]]}}


@pytest.mark.parametrize("name", ["RNN", "LSTM", "GRU"])
@pytest.mark.parametrize("to_pytorch", [True, False])
def test_weights_go_to_and_from_pytorch(name, to_pytorch, path, torch, rng):
    from safetensors.torch import load_file, save_file

    ours = getattr(nn, name)(3, 5, 2, bidirectional=True).double()
    theirs = getattr(torch.nn, name)(3, 5, 2, bidirectional=True).double()
    if to_pytorch:
        mg.save(ours.state_dict(), path)
        theirs.load_state_dict(load_file(path))
    else:
        save_file(theirs.state_dict(), path, metadata={"format": "pt"})
        ours.load_state_dict(mg.load(path))
    x = rng.normal(size=(4, 2, 3))
    assert_close(ours(x)[0], theirs(torch.tensor(x))[0].detach().numpy())


@in_c_too()
@enough(backend=["native"])
def test_a_run_resumed_in_a_new_process_is_the_same_bit_for_bit(backend, tmp_path):
    whole, half, resumed = (tmp_path / name for name in ("whole", "half", "resumed"))
    training.train(whole, 6, backend=backend)
    training.train(half, 3, backend=backend)
    command = [sys.executable, "-m", "tests.data.training", resumed, "6", half]
    subprocess.run(command + [backend] * bool(backend), cwd=ROOT, check=True, timeout=120)
    assert_identical(mg.load(resumed), mg.load(whole))
    assert (mg.load(half)["model"]["embed.weight"] != mg.load(whole)["model"]["embed.weight"]).any()


def test_the_stored_checkpoint_opens_and_trains_on(path):
    checkpoint = mg.load(STORED)
    assert list(checkpoint) == ["model", "optimizer", "rng", "step", "state"]
    assert checkpoint["step"] == 3 and type(checkpoint["state"]) is tuple
    stored = safetensors.numpy.load_file(STORED)
    for name, array in checkpoint["model"].items():
        assert_identical(array, stored[f"model/{name}"])

    training.train(path, 3, source=STORED)  # no update: everything goes in and comes out again
    again = mg.load(path)
    assert_identical(again["rng"], {**checkpoint["rng"], "forks": 0})
    for part in ("model", "state"):
        assert_identical(again[part], checkpoint[part])
    assert_identical(again["optimizer"]["state"], checkpoint["optimizer"]["state"])

    training.train(path, 4, source=STORED)
    optimiser = mg.load(path)["optimizer"]
    assert optimiser["settings"]["lr"] == 0.05 / 2**4
    assert {each["step"] for each in optimiser["state"]} == {4}


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_a_file_cut_short(kept, path):
    path.write_bytes(STORED.read_bytes()[:kept])
    with pytest.raises(ValueError, match=r"file\.safetensors.*cut short"):
        mg.load(path)


def test_a_pickle_is_refused_without_being_run(path, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path.write_bytes(pickle.dumps(MakesAFolder()))
    with pytest.raises(ValueError, match="another format"):
        mg.load(path)
    assert not (tmp_path / "ran").exists()


def test_files_of_pytorch_that_cannot_be_read_say_what_to_do(path, torch):
    from safetensors.torch import save_file

    torch.save({"w": torch.ones(2)}, path)
    with pytest.raises(ValueError, match="save_file"):
        mg.load(path)
    save_file({"w": torch.ones(2).to(torch.float8_e4m3fn), "b": torch.ones(2).bfloat16()}, path)
    # In a process of its own, since other libraries can teach NumPy this dtype.
    script = "import sys, minigrad; minigrad.load(sys.argv[1])"
    result = subprocess.run(
        [sys.executable, "-c", script, path], cwd=ROOT, capture_output=True, text=True
    )
    assert "Save it again as float32" in result.stderr


def test_bfloat16_loads_as_float32_bit_for_bit(path, torch):
    from safetensors.torch import save_file

    every_value = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16).reshape(256, 256)
    stored = {
        "every value": every_value,
        "scalar": torch.tensor(-2.5).bfloat16(),
        "empty": torch.ones(0, 3).bfloat16(),
        "half": torch.ones(3).half(),
        "ids": torch.arange(3),
    }
    save_file(stored, path)
    loaded = mg.load(path)
    assert loaded.keys() == stored.keys()
    for name, tensor in stored.items():
        expected = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
        array = loaded[name]
        assert type(array) is np.ndarray and array.flags.writeable
        assert (array.dtype, array.shape) == (expected.dtype, expected.shape)
        assert array.tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    ("description", "message"),
    [
        ("not JSON", "damaged"),
        ("[]", "damaged"),
        ('{"version": 1, "outline": {"dict": [["x", {"array": "missing"}]]}}', "damaged.*missing"),
        ('{"version": 1, "outline": {"dict": []}}', "damaged.*no place"),
        ('{"version": 1, "outline": {"dict": [["x", {"eval": "1"}]]}}', "damaged"),
        ('{"version": 99}', "format 99.*Upgrade"),
    ],
)
def test_an_outline_that_cannot_be_followed(description, message, path):
    safetensors.numpy.save_file({"x": GRID}, path, {"minigrad": description})
    with pytest.raises(ValueError, match=message):
        mg.load(path)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (nn.Linear(1, 1), r"state_dict\(\)"),
        ({"a": {"model": nn.Linear(1, 1)}}, "a/model.*Linear.*state_dict"),
        ({"a": np.array([None])}, "object"),
        ({"a": np.array(["text"])}, "U4"),
        ({"a": np.ma.array([1.0], mask=[True])}, "Cannot save a: a MaskedArray"),
        ({"a": GRID.view(np.matrix)}, "Cannot save a: a matrix"),
        ({"a": {1, 2}}, "set"),
        ({(1, 2): GRID}, "key"),
    ],
)
def test_what_cannot_be_saved_leaves_the_earlier_file_whole(state, message, path):
    mg.save({"x": GRID}, path)
    with pytest.raises(TypeError, match=message):
        mg.save(state, path)
    assert_identical(mg.load(path), {"x": GRID})


def test_an_outline_that_is_too_large_is_refused_with_its_cure(path):
    mg.save({"x": GRID}, path)
    with pytest.raises(ValueError, match=r"100 MB.*np\.array"):
        mg.save({"log": ["x" * 10**6] * 100}, path)
    assert_identical(mg.load(path), {"x": GRID})


def test_too_many_numpy_numbers_are_refused_before_the_end_of_their_list(path, monkeypatch):
    monkeypatch.setattr("minigrad.serialization.MAX_ARRAYS", 10)
    with pytest.raises(ValueError, match=r"np\.array"):
        mg.save({"losses": [np.float32(1)] * 11 + [object()]}, path)


@pytest.mark.parametrize("call", ["fsync", "replace"])
@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_a_failed_write_leaves_the_earlier_file_and_no_other(call, error, path, monkeypatch):
    def fail(*args):
        raise error

    mg.save({"x": GRID}, path)
    with monkeypatch.context() as patch, pytest.raises(type(error)):
        patch.setattr(os, call, fail)
        mg.save({"x": GRID + 1}, path)
    assert_identical(mg.load(path), {"x": GRID})
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX links and permissions")
def test_saving_again_keeps_links_and_permissions(path, tmp_path):
    link = tmp_path / "latest"
    mg.save({"step": 1}, path)
    path.chmod(0o600)
    link.symlink_to(path)
    mg.save({"step": 2}, link)
    assert link.is_symlink() and mg.load(path) == {"step": 2}
    assert path.stat().st_mode & 0o777 == 0o600


def test_bad_paths(path, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"file\.safetensors"):
        mg.load(path)
    with pytest.raises(FileNotFoundError, match="create the folder"):
        mg.save({}, tmp_path / "missing" / "file")
    with pytest.raises(IsADirectoryError, match="file name"):
        mg.save({}, tmp_path)
