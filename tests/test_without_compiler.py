"""The compiler is the top storey: with its folder taken out, all but speed is left."""

import shutil
import subprocess
import sys
from pathlib import Path

import minigrad as mg

SCRIPT = """
import os
import numpy as np
import minigrad as mg
import minigrad.nn.functional as F
from minigrad import *

assert mg.__file__.startswith(os.getcwd()) and not hasattr(mg, "compiler")
mg.manual_seed(0)
lstm, head, x = nn.LSTM(3, 8), nn.Linear(8, 2), mg.randn(6, 4, 3)
optimizer, losses = optim.Adam([*lstm.parameters(), *head.parameters()], 0.05), []
for _ in range(40):
    loss = F.cross_entropy(head(lstm(x)[0]), (x[..., 0] > 0).astype(int))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
assert losses[-1] < losses[0] / 5

(run,) = mg.history(loss)
assert np.allclose(run.future_grads["c"][3], run.grads["c"][4] * run.values["f"][4])
assert "LSTM" in mg.draw(loss).digraph.source and "tanh" in mg.draw(lstm).digraph.source
assert "tanh" in str(mg.equations(lstm.cells[0])) and mg.explain_nan(loss) is None

for ask in (lstm.compile, lambda: mg.scan(lambda x, h: (x, h), x, 0.0, backend="numpy")):
    try:
        ask()
    except RuntimeError as error:
        assert "minigrad/compiler" in str(error)
    else:
        raise SystemExit("a backend was had without a compiler")
"""


def test_training_history_pictures_and_equations_need_no_compiler(tmp_path):
    left_out = shutil.ignore_patterns("compiler", "__pycache__")
    shutil.copytree(Path(mg.__file__).parent, tmp_path / "minigrad", ignore=left_out)
    subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path.resolve(), check=True)
