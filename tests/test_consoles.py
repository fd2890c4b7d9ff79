"""Printing where standard output is not UTF-8, as in a pipe on Windows."""

import io
from contextlib import redirect_stdout

import pytest

import minigrad as mg
from minigrad import nn
from minigrad.__main__ import main

pytestmark = pytest.mark.parametrize("encoding", ["ascii", "cp1252", "cp932"])


def printed(encoding, function, *arguments):
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), encoding)) as console:
        assert not function(*arguments)
    console.seek(0)
    return console.read()


def test_equations_are_spelt_in_ascii(encoding):
    equations = mg.equations(nn.LSTMCell(2, 3))
    text = printed(encoding, print, equations)
    assert "dh_t * o_t * (1 - tanh(c_t)^2)" in text and "sum_t da_{f,t} h_{t-1}^T" in text
    assert text.isascii() and "\\" not in text
    assert printed(encoding, main, ["equations", "lstm"]).count("sigmoid(") == 3
    assert "δh_t ⊙ o_t" in printed("utf-8", print, equations)


def test_a_program_and_a_name_that_the_console_lacks(encoding):
    x = mg.ones(2, 4, 3)
    ys, _ = mg.scan(lambda x, h: (h, (h + x).named("ħ")), x, x[0], backend="numpy")
    assert r"\u0127 = add(" in printed(encoding, print, mg.compiler.programs(ys)[0])


def test_the_command_line_names_any_file(encoding, tmp_path):
    words = ["draw", "rnn", "-o", str(tmp_path / "ħ.dot")]
    assert printed(encoding, main, words).endswith("\\u0127.dot\n")
