"""What every script does with its arguments."""

import io
import runpy
import sys
from contextlib import redirect_stdout
from pathlib import Path

import pytest

from tests.cases import enough

SCRIPTS = [
    "associative_recall",
    "bptt_by_hand",
    "char_lm",
    "custom_cell",
    "long_memory",
    "modern_cells",
    "rnn_gradient",
    "rtrl",
    "sine_wave",
    "speakers",
    "sunspots",
]


@pytest.mark.parametrize("name", [*SCRIPTS, "gallery"])
def test_help_works_from_another_folder_and_writes_nothing(name, example, monkeypatch, tmp_path):
    path = example(name).__file__
    monkeypatch.setattr(sys, "argv", [path, "--help"])
    console = io.TextIOWrapper(io.BytesIO(), "ascii")
    with redirect_stdout(console), pytest.raises(SystemExit) as stop:
        runpy.run_path(path, run_name="__main__")
    assert stop.value.code == 0
    console.seek(0)
    printed = console.read()
    assert f"usage: {name}.py" in printed
    assert "--out" in printed
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_file_is_refused_as_the_output_folder(name, refusal):
    Path("taken").write_text("mine")
    assert "--out must be a folder" in refusal(name, "--out", "taken")
    assert Path("taken").read_text() == "mine"


@pytest.mark.parametrize(
    ("command", "cure"),
    [
        ("sine_wave --seed -1", "0 or more"),
        ("sine_wave --epochs 3", "--help"),
        ("bptt_by_hand --steps 1", "2 or more"),
        ("rnn_gradient --steps 1000", "300 or less"),
        ("long_memory --length 1", "2 or more"),
        ("long_memory --models transformer", "attention"),
        ("speakers --epochs 2.5", "integer"),
        ("sunspots --epochs 0", "1 or more"),
        ("custom_cell --steps 5", "6 or more"),
        ("associative_recall --pairs 27", "26 or less"),
        ("char_lm --temperature -1", "from 0 up"),
        ("char_lm --temperature nan", "from 0 up"),
        ("char_lm --prompt 猫", "leave it out of --prompt"),
    ],
)
def test_a_bad_argument_gets_one_line_with_the_cure(command, cure, refusal):
    assert cure in refusal(*command.split())


@enough(command=["gallery neuron"])
@pytest.mark.parametrize("command", ["sine_wave --updates 1", "gallery neuron"])
def test_a_folder_whose_name_the_console_lacks(command, launch):
    process = launch(*command.split(), "--out", "猫", PYTHONIOENCODING="ascii")
    printed, errors = process.communicate()
    assert process.returncode == 0, errors
    assert "Wrote " in printed and "?" in printed
