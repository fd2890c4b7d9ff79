"""Where pygraphviz has no wheel, it is not required, and a `dot` program draws."""

import re
import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement  # comes with pytest

import minigrad as mg
from minigrad import nn

STARTS = {"png": b"\x89PNG", "pdf": b"%PDF", "svg": b"<?xml", "html": b"<!"}


@pytest.mark.parametrize(
    ("system", "has_wheel"),
    [
        ("CPython linux x86_64", True),
        ("CPython linux aarch64", True),
        ("CPython darwin arm64", True),
        ("CPython win32 AMD64", True),
        ("CPython win32 ARM64", False),
        ("CPython linux armv7l", False),
        ("CPython freebsd14 amd64", False),
        ("PyPy linux x86_64", False),
    ],
)
def test_pygraphviz_is_required_only_where_it_has_a_wheel(system, has_wheel):
    tomllib = pytest.importorskip("tomllib", reason="reading TOML needs Python 3.11")
    settings = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))
    required = {x.name: x for x in map(Requirement, settings["project"]["dependencies"])}
    names = ["platform_python_implementation", "sys_platform", "platform_machine"]
    assert required["pygraphviz"].marker.evaluate(dict(zip(names, system.split()))) == has_wheel


@pytest.fixture
def loss(dot, tmp_path, monkeypatch):
    """Something to draw, on a system that has `dot` and no pygraphviz."""
    (tmp_path / "pygraphviz.py").write_text("raise ImportError")
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    outputs, _ = nn.RNN(2, 3)(mg.randn(2, 1, 2))
    return nn.functional.mse_loss(nn.Linear(3, 1)(outputs[-1]), mg.ones(1, 1)).named("é")


@pytest.mark.parametrize(("view", "suffix"), list(zip(["cell", "folded", "ops", "steps"], STARTS)))
def test_dot_draws_each_view_and_format(view, suffix, loss, tmp_path, capfd):
    mg.draw(loss, view).save(tmp_path / f"a.{suffix}")
    content = (tmp_path / f"a.{suffix}").read_bytes()
    assert content.startswith(STARTS[suffix]) and capfd.readouterr() == ("", "")
    if suffix in ("svg", "html"):
        assert "é".encode() in content and b"baseline-shift" not in content


def test_dot_puts_the_result_above_its_operands(loss):
    source = mg.draw(loss, "ops").digraph.source
    boxes = re.findall(r'\[label=(<.*>) .*pos="[^,]+,([^"]+)"', source)
    assert "é" in max(boxes, key=lambda box: float(box[1]))[0]


def test_an_error_of_dot_is_passed_on(loss, tmp_path):
    picture = mg.draw(loss)
    picture.digraph.node("broken", "<<TABLE>>")
    with pytest.raises(RuntimeError, match=r"could not render this picture \(Error"):
        picture.save(tmp_path / "a.png")
