"""The same forward and backward pass in minigrad, PyTorch and JAX.

Each contender starts from the same weights and input, sums the outputs of all steps, takes the
gradient of every weight, and returns that of `weight_hh` so that they can be compared.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import harness
import numpy as np

import minigrad as mg
from minigrad import nn

Contender = Callable[[], Any]
KINDS = ("RNN", "GRU", "LSTM")
CUSTOM = "layer-norm LSTM"


class LayerNormLSTMCell(nn.Cell):
    state_names = ("h", "c")

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__(input_size, hidden_size)
        scale = hidden_size**-0.5
        self.weight_ih = nn.Parameter(scale * mg.randn(4 * hidden_size, input_size))
        self.weight_hh = nn.Parameter(scale * mg.randn(4 * hidden_size, hidden_size) / 4)
        self.gates, self.memory = nn.LayerNorm(4 * hidden_size), nn.LayerNorm(hidden_size)

    def forward(self, x: mg.Tensor, state: Any) -> tuple[mg.Tensor, mg.Tensor]:
        h, c = state
        i, f, g, o = self.gates(x @ self.weight_ih.T + h @ self.weight_hh.T).split(4, axis=-1)
        c = mg.sigmoid(f) * c + mg.sigmoid(i) * mg.tanh(g)
        return mg.sigmoid(o) * mg.tanh(self.memory(c)), c


class Case:
    """A layer and an input, and each library's way to run them."""

    def __init__(self, kind: str, size: tuple[int, int, int, int]) -> None:
        steps, batch, inputs, hidden = size
        mg.manual_seed(0)
        self.kind, self.hidden, self.x = kind, hidden, mg.randn(steps, batch, inputs).numpy()
        if kind == CUSTOM:
            self.layer = nn.Recurrent(LayerNormLSTMCell, inputs, hidden)
        else:
            self.layer = getattr(nn, kind)(inputs, hidden)
        self.weights = self.layer.cells[0].state_dict()

    def minigrad(self, backend: str | None) -> Contender:
        layer, x = copy.deepcopy(self.layer).compile(backend), mg.tensor(self.x)
        return partial(_forward_and_backward, layer, x)

    def torch_layer(self) -> Contender:
        import torch

        layer, x = getattr(torch.nn, self.kind)(self.x.shape[-1], self.hidden), torch.tensor(self.x)
        layer.load_state_dict({k: torch.tensor(v) for k, v in self.layer.state_dict().items()})
        return partial(_forward_and_backward, layer, x)

    def torch_loop(self) -> Contender:
        import torch

        if self.kind == CUSTOM:
            cell = torch_layer_norm_cell(self.x.shape[-1], self.hidden)
        else:
            cell = getattr(torch.nn, f"{self.kind}Cell")(self.x.shape[-1], self.hidden)
        cell.load_state_dict({name: torch.tensor(value) for name, value in self.weights.items()})
        xs = torch.tensor(self.x)

        def run() -> Any:
            cell.zero_grad()
            state, outputs = None, []
            for x in xs:
                state = cell(x, state)
                outputs.append(state[0] if isinstance(state, tuple) else state)
            torch.stack(outputs).sum().backward()
            return cell.weight_hh.grad

        return run

    def jax(self) -> Contender:
        """A jitted `scan`, with the input's product taken out of the loop."""
        import jax
        import jax.numpy as jnp

        harness.configure_jax()

        def loss(w: Any, xs: Any) -> Any:
            return jax_layer(self.kind, w, xs).sum()

        weights = {name: jnp.array(value.T) for name, value in self.weights.items()}
        xs, gradient = jnp.array(self.x), jax.jit(jax.value_and_grad(loss))
        return lambda: np.asarray(jax.block_until_ready(gradient(weights, xs))[1]["weight_hh"]).T

    def products(self) -> Contender:
        """Only the matrix products that the passes need, by NumPy's BLAS."""
        u, w = self.weights["weight_ih"].T.copy(), self.weights["weight_hh"]
        w_t, (steps, batch, inputs) = w.T.copy(), self.x.shape
        x = self.x.reshape(-1, inputs)
        h, gates = np.ones((len(x), self.hidden), x.dtype), np.ones((len(x), len(w)), x.dtype)
        rows = list(zip(np.split(h, steps), np.split(gates, steps)))
        ahead, back = np.empty((batch, len(w)), x.dtype), np.empty((batch, self.hidden), x.dtype)

        def run() -> None:
            x.dot(u, gates)
            for state, _ in rows:
                state.dot(w_t, ahead)
            for _, grad in rows:
                grad.dot(w, back)
            x.T @ gates, h.T @ gates

        return run


def jax_layer(kind: str, w: Any, xs: Any, unroll: bool = False) -> Any:
    """The outputs of all steps. `w` holds a cell's weights, with the matrices transposed."""
    import jax
    import jax.numpy as jnp

    zeros = jnp.zeros((xs.shape[1], len(w["weight_hh"])))
    state = zeros, zeros if "LSTM" in kind else None
    us = xs @ w["weight_ih"] + w.get("bias_ih", 0)
    return jax.lax.scan(partial(jax_step, kind, w), state, us, unroll=unroll)[1]


def jax_step(kind: str, w: Any, state: Any, u: Any) -> Any:
    """The next state and the output, from the input's product `u`."""
    import jax
    import jax.numpy as jnp
    from jax.nn import sigmoid

    def norm(x: Any, name: str) -> Any:
        centred = x - x.mean(-1, keepdims=True)
        scale = jax.lax.rsqrt((centred * centred).mean(-1, keepdims=True) + 1e-5)
        return centred * scale * w[f"{name}.weight"] + w[f"{name}.bias"]

    h, c = state
    v = h @ w["weight_hh"] + w.get("bias_hh", 0)
    if kind == "RNN":
        h = jnp.tanh(u + v)
    elif kind == "GRU":
        (u_r, u_z, u_n), (v_r, v_z, v_n) = jnp.split(u, 3, -1), jnp.split(v, 3, -1)
        n = jnp.tanh(u_n + sigmoid(u_r + v_r) * v_n)
        h = n + sigmoid(u_z + v_z) * (h - n)
    else:
        is_plain = kind == "LSTM"
        i, f, g, o = jnp.split(u + v if is_plain else norm(u + v, "gates"), 4, -1)
        c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(g)
        h = sigmoid(o) * jnp.tanh(c if is_plain else norm(c, "memory"))
    return (h, c), h


def _forward_and_backward(layer: Any, x: Any) -> Any:
    """The same code serves minigrad's layers and PyTorch's."""
    layer.zero_grad()
    layer(x)[0].sum().backward()
    return layer.weight_hh_l0.grad


def torch_layer_norm_cell(inputs: int, hidden: int) -> Any:
    import torch

    class Cell(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.weight_ih = torch.nn.Parameter(torch.empty(4 * hidden, inputs))
            self.weight_hh = torch.nn.Parameter(torch.empty(4 * hidden, hidden))
            self.gates, self.memory = torch.nn.LayerNorm(4 * hidden), torch.nn.LayerNorm(hidden)

        def forward(self, x: Any, state: Any) -> Any:
            return self.step(x @ self.weight_ih.T, state)

        def step(self, u: Any, state: Any) -> Any:
            """The next state, from the input's product `u`."""
            h, c = state or (torch.zeros(len(u), hidden),) * 2
            i, f, g, o = self.gates(torch.addmm(u, h, self.weight_hh.T)).chunk(4, -1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            return o.sigmoid() * self.memory(c).tanh(), c

    return Cell()


def check_agreement(contenders: dict[str, Contender]) -> None:
    """A time means nothing unless the result is right."""
    results = {
        name: np.asarray(grad) for name, run in contenders.items() if (grad := run()) is not None
    }
    first = next(iter(results.values()))
    for name, grad in results.items():
        error = np.linalg.norm(grad - first) / np.linalg.norm(first)
        if not error < 1e-3:
            raise SystemExit(f"The gradient from {name} differs from the others by {error:.1e}.")
