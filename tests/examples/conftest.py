"""Run the example scripts as a user would: from a folder that is not the project's."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


@pytest.fixture
def example(monkeypatch, tmp_path):
    """`example(name)` is that script as a module. The working folder is an empty one."""
    pyplot = pytest.importorskip("matplotlib.pyplot")
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.chdir(tmp_path)
    yield importlib.import_module
    pyplot.close("all")


@pytest.fixture
def launch(tmp_path):
    """`launch(name, *arguments, **environment)` starts that script in a process of its own."""
    processes = []

    def start(name, *arguments, **environment):
        command = [sys.executable, EXAMPLES / f"{name}.py", *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        processes.append(
            subprocess.Popen(command, cwd=tmp_path, env=os.environ | environment, **pipes)
        )
        return processes[-1]

    yield start
    for process in processes:
        with process:
            process.kill()


@pytest.fixture
def refusal(example, capsys):
    """`refusal(name, *arguments)` is the one line with which that script turns them down."""

    def run(name, *arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            example(name).main(list(arguments))
        assert stop.value.code == 2
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return run


@pytest.fixture
def report(capsys, tmp_path):
    """`report(count)` is what was printed. It must name that many pictures, which must exist."""

    def read(count):
        printed = capsys.readouterr().out
        lines = [line for line in printed.splitlines() if line.startswith("Wrote ")]
        named = {Path(line.removeprefix("Wrote ")).resolve() for line in lines}
        assert len(named) == count
        assert named == set(tmp_path.resolve().rglob("*.png"))
        assert all(path.read_bytes().startswith(b"\x89PNG") for path in named)
        return printed

    return read
