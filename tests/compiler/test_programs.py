"""What a user can learn about a program: its text, its source, its backend and the reason."""

import re

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from tests.cases import in_c_too
from tests.compiler.comparing import assert_same_scan, program_of, variable
from tests.nn.models import make


def stages(program, loop):
    """The names of the operations under each heading of the printed forward or backward loop."""
    (text,) = [part for part in str(program).split("\n\n") if part.startswith(loop)]
    sections = re.findall(r"^  (\w[^:,\n]*).*:\n((?:    .*\n)+)", text, re.MULTILINE)
    return {heading: re.findall(r"= (\w+)\(", lines) for heading, lines in sections}


def test_the_printed_program_has_the_users_names_and_shapes(compiled):
    outputs, _ = make("lstm").compile(compiled)(mg.randn(6, 2, 3))
    program = program_of(outputs)
    assert str(program).startswith(f"backend: {compiled} (asked for)\n")
    assert compiled in repr(program)
    assert re.search(r"^ +c = add\(.*\) +# batch×5$", str(program), re.MULTILINE)
    assert "state: h_before, c_before" in str(program)


def test_on_numpy_one_product_is_left_in_each_loop():
    outputs, _ = make("lstm").compile("numpy")(mg.randn(6, 2, 3, requires_grad=True))
    forward, backward = (stages(program_of(outputs), loop) for loop in ("forward", "backward"))
    assert forward["before the loop"].count("matmul") == 1  # the input's
    assert forward["at each step"].count("matmul") == 1
    assert backward["at each step"].count("matmul") == 1
    assert backward["after the loop"].count("total_of_products") == 2  # the weights' gradients


@in_c_too()
def test_work_on_weights_alone_is_in_no_loop(compiled, rng):
    w, xs = variable(rng, 3, 3), variable(rng, 4, 2, 3)
    ys, _ = mg.scan(lambda x, h: (h, h @ mg.softplus(w) + x), xs, xs[0], backend=compiled)
    assert "softplus(" not in str(program_of(ys))
    assert {"matmul", "sum"} & {*stages(program_of(ys), "forward")["at each step"]}


def test_a_program_without_gradients_has_no_backward_loop(compiled):
    with mg.no_grad():
        outputs, _ = make("rnn").compile(compiled)(mg.randn(6, 2, 3))
    assert "\nforward\n" in str(program_of(outputs))
    assert "backward" not in str(program_of(outputs))


@pytest.mark.parametrize("dtype", ["bool", "int64", "float16"])
def test_a_program_of_any_dtype_can_be_printed(dtype):
    xs = np.ones((3, 2), dtype)
    ys, _ = mg.scan(lambda x, h: (h * x, h), xs, xs[0], backend="numpy")
    assert "multiply(h_before, x)" in str(program_of(ys))


def test_programs_lists_each_compiled_scan_in_order(c_compiler):
    first, plain = make("rnn").compile("native"), nn.RNN(5, 5)
    last = nn.GRU(5, 2, bidirectional=True).compile("numpy")
    outputs, _ = last(plain(first(mg.randn(6, 2, 3))[0])[0])
    backends = [each.backend for each in mg.compiler.programs(outputs.sum())]
    assert backends == ["native", "numpy", "numpy"]
    assert mg.compiler.programs(plain(mg.randn(6, 2, 5))[0]) == []
    with pytest.raises(TypeError, match="got tuple"):
        mg.compiler.programs(plain(mg.randn(6, 2, 5)))


def test_compile_is_in_place_reaches_inner_layers_and_defaults_to_auto(c_compiler):
    model = nn.Sequential(nn.Linear(3, 3, dtype="float64"), make("rnn"))
    assert model.compile() is model
    program = program_of(model(mg.randn(6, 2, 3))[0])
    assert (program.backend, program.reason) == ("native", "a C compiler works")
    assert mg.compiler.programs(model.compile(None)(mg.randn(6, 2, 3))[0]) == []


@pytest.mark.parametrize("name", ["c", "NumPy", "", True])
def test_an_unknown_backend_is_refused(name):
    with pytest.raises(ValueError, match="'auto', 'numpy', 'native'"):
        make("rnn").compile(name)
    with pytest.raises(ValueError, match="'auto', 'numpy', 'native'"):
        mg.scan(lambda x, h: (h, h), mg.ones(2), 0.0, backend=name)


def test_compiling_a_module_without_a_recurrent_layer_warns():
    with pytest.warns(UserWarning, match="no recurrent layer"):
        nn.LSTMCell(2, 3).compile()


def test_auto_takes_numpy_for_what_c_lacks_and_native_refuses_and_both_say_why(rng, monkeypatch):
    monkeypatch.setattr("minigrad.compiler.native.tasks.RUNNING", {})

    def step(x, h):
        return h, mg.tanh(h.cumsum(1) + x)

    xs, h = variable(rng, 4, 2, 3), variable(rng, 2, 3)
    program = program_of(mg.scan(step, xs, h, backend="auto")[0])
    assert program.backend == "numpy"
    assert "lacks cumsum" in program.reason
    assert program.reason in str(program).splitlines()[0]
    with pytest.raises(mg.compiler.CompileError, match=r"cumsum.*backend='auto'"):
        mg.scan(step, xs, h, backend="native")


@in_c_too()
def test_no_text_or_number_of_the_users_reaches_the_source(compiled, rng):
    def source(label, number):
        w = mg.tensor(np.eye(7), requires_grad=True, name=label)

        def step(x, h):
            return h, mg.tanh((h @ w).named(label) * number + x).named(f"{label}2")

        xs = variable(rng, 3, 2, 7).named(label)
        ys, _ = assert_same_scan(step, xs, np.ones((2, 7)), compiled, state_names=label, name=label)
        return program_of(ys).source

    text = source('zebra */ "\n#error ünï {0} %s', 0.8125)
    assert ("count run(" if compiled == "native" else "def run(") in text
    assert not re.search("zebra|#error|8125", text)
