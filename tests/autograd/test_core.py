"""core.py is the whole idea: a copy of that one file, far from minigrad, does BPTT."""

import shutil
import subprocess
import sys

import numpy as np

from minigrad.autograd import core

SCRIPT = """
import sys
import numpy as np
from core import Primitive, Tensor, apply

add = Primitive("add", np.add, (lambda g, y, a, b: g, lambda g, y, a, b: g))
matmul = Primitive("matmul", np.matmul, (lambda g, y, a, b: g @ b.T, lambda g, y, a, b: a.T @ g))
tanh = Primitive("tanh", np.tanh, (lambda g, y, x: g * (1 - y * y),))

given = np.load("given.npz")
U, W, b = (Tensor(given[name], requires_grad=True) for name in "UWb")
h = np.zeros((2, 4))
for x in given["xs"]:
    h = apply(tanh, apply(add, apply(add, apply(matmul, x, U), apply(matmul, h, W)), b))
h.backward()

assert not any("minigrad" in name for name in sys.modules)
np.savez("found.npz", U=U.grad, W=W.grad, b=b.grad)
"""


def test_the_file_alone_gives_the_gradient_of_an_rnn(tmp_path, rng):
    shapes = {"U": (3, 4), "W": (4, 4), "b": (4,), "xs": (5, 2, 3)}
    given = {name: rng.normal(size=shape) for name, shape in shapes.items()}
    np.savez(tmp_path / "given.npz", **given)
    shutil.copy(core.__file__, tmp_path)
    subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, check=True)

    U, W, b, xs = given.values()
    hs = [np.zeros((2, 4))]
    for x in xs:
        hs.append(np.tanh(x @ U + hs[-1] @ W + b))
    expected, dh = {"U": 0, "W": 0, "b": 0}, np.ones((2, 4))
    for t in reversed(range(len(xs))):
        du = dh * (1 - hs[t + 1] ** 2)
        expected["U"] += xs[t].T @ du
        expected["W"] += hs[t].T @ du
        expected["b"] += du.sum(0)
        dh = du @ W.T
    with np.load(tmp_path / "found.npz") as found:
        for name, gradient in expected.items():
            np.testing.assert_allclose(found[name], gradient, 1e-12)
