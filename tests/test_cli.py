"""The command line."""

import subprocess
import sys
from pathlib import Path

import pytest

from minigrad.__main__ import main


def test_python_m_minigrad_writes_a_picture_and_one_line(tmp_path):
    path = tmp_path / "lstm.png"
    words = "draw lstm --steps 4 --layers 2 --bidirectional --view ops -o"
    done = subprocess.run(
        [sys.executable, "-m", "minigrad", *words.split(), path],
        capture_output=True,
        text=True,
        cwd=Path(__file__).parents[1],
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, f"Wrote {path}\n", "")
    assert path.read_bytes().startswith(b"\x89PNG")


def test_the_options_reach_the_picture(tmp_path):
    def source(*words):
        assert main(["draw", "gru", *words, "-o", str(tmp_path / "a.dot")]) == 0
        return (tmp_path / "a.dot").read_text(encoding="utf-8")

    words = "--steps 30 --input-size 5 --hidden-size 7 --batch-size 9 --variant textbook"
    picture = source(*words.split(), "--show", "11", "-1", "--loss", "all")
    for expected in ["GRU(5, 7", "textbook", "over 30 steps", "h<SUB>11<", "h<SUB>29<", "9×7"]:
        assert expected in picture
    assert picture.count(">Linear</FONT>") == 2
    assert source() == source() != source("--seed", "1")
    assert "δ" in source() and "δ" not in source("--no-gradients")


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("draw transformer", "invalid choice"),
        ("draw rnn --steps 0", "from 1 up"),
        ("draw rnn --layers two", "integer"),
        ("draw rnn -o a.jpg", ".svg, .png"),
        ("draw rnn -o missing/a.dot", "create the folder"),
        ("draw rnn --variant textbook", "for gru"),
        ("draw rnn --show 9", "no step 9"),
        ("draw rnn --view folded --show 1", "Leave out --show"),
    ],
)
def test_an_error_is_one_line(words, expected, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit) as stop:
        sys.exit(main(words.split()))
    (line,) = capsys.readouterr().err.splitlines()
    assert stop.value.code and line.startswith("minigrad: error: ") and expected in line
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("-o missing/a.png", "create the folder"),
        ("--steps 99999999999999999999", "up to 20,000"),
        ("--layers 101", "up to 100"),
        ("--hidden-size 1000000", "up to 4,096"),
        ("--input-size 1000000000", "up to 100,000"),
        ("--batch-size 1000000000", "up to 100,000"),
        ("--steps 5001 --layers 2 --bidirectional", "20,004 cell steps"),
        ("--input-size 1000 --hidden-size 3000", "48,000,000 weights"),
        ("--steps 1000 --batch-size 2000", "22,000,000 inputs and states"),
        ("--steps 1000 --batch-size 15 --hidden-size 1000", "60,180,000,000 multiplications"),
    ],
)
def test_what_cannot_work_is_refused_before_computing(
    words, expected, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("minigrad.__main__._loss", lambda args: pytest.fail("it began to compute"))
    with pytest.raises(SystemExit) as stop:
        sys.exit(main(["draw", "lstm", *words.split()]))
    assert stop.value.code and expected in capsys.readouterr().err


def test_no_arguments_give_help_with_examples(capsys):
    assert main([]) == 0
    assert "minigrad draw rnn" in capsys.readouterr().out


def test_equations_in_each_format(capsys):
    def printed(*words):
        assert main(["equations", *words]) == 0
        return capsys.readouterr().out

    assert "c_t = f_t ⊙ c_{t−1} + i_t ⊙ g_t" in printed("lstm")
    assert r"W_{hn}\, (r_{t} \odot h_{t-1})" in printed(
        "gru", "--variant", "textbook", "--format", "latex"
    )
    assert "W_hh[5:10]" in printed("lstm", "--hidden-size", "5", "--format", "code")


def test_the_circuit_and_the_page(tmp_path):
    assert main(["draw", "lstm", "--view", "cell", "-o", str(tmp_path / "a.html")]) == 0
    assert "One step of LSTM" in (tmp_path / "a.html").read_text(encoding="utf-8")
