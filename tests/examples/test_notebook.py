"""The handout runs in a real kernel, and shows each picture, plot and derivation once."""

import os
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

ROOT = Path(__file__).parents[2]


@pytest.mark.filterwarnings("ignore:Proactor event loop")  # from ZeroMQ, on Windows
def test_the_notebook_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(ROOT / "examples" / "bptt.ipynb", as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    NotebookClient(notebook, timeout=120, resources={"metadata": {"path": tmp_path}}).execute()

    outputs = [each for cell in notebook.cells for each in cell.get("outputs", [])]
    printed = "".join(each.get("text", "") for each in outputs)
    assert "0.000 + 0.087 + 0.380 = 0.467" in printed and printed.count("agrees") == 4
    assert "dW first differs" in printed and "Σ_t δu_t h_t\n" in printed
    assert not any(each.get("name") == "stderr" for each in outputs)
    kinds = [kind for each in outputs for kind in each.get("data", {})]
    assert [kinds.count(x) for x in ("image/svg+xml", "image/png", "text/latex")] == [4, 1, 3]
