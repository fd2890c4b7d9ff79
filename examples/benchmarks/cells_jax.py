"""The eight cells as jitted JAX scans. What needs no state is done first, for all steps at once.

Each function gives a step, its first state and its inputs, which are the arguments of `scan`.
Axes are in the order that ran fastest: a matrix state is kept transposed, and the CRF has its batch
last. The equations are those of modern_cells.py, so the CRF is not recast as a product with exp(A).
"""

from __future__ import annotations

from typing import Any

import harness
import jax
import jax.numpy as jnp
from cell_cases import CellCase, Contender
from jax import Array
from jax.lax import stop_gradient
from jax.nn import log_sigmoid, logsumexp, sigmoid, softmax

harness.configure_jax()

Weights = dict[str, Array]
Scan = tuple[Any, Any, Any]


def linear(w: Weights, name: str, x: Array) -> Array:
    return x @ w[f"{name}.weight"].T + w[f"{name}.bias"]


def outer(a: Array, b: Array) -> Array:
    return a[..., :, None] * b[..., None, :]


def read(matrix: Array, vector: Array) -> Array:
    return jnp.einsum("...ji,...j->...i", matrix, vector)


def selective(w: Weights, us: Array, deltas: Array, bs: Array, cs: Array) -> Scan:
    rates = -jnp.exp(w["A"]).T

    def step(h: Array, inputs: Any) -> Any:
        delta, u, b, c = inputs
        h = jnp.exp(delta[:, None] * rates) * h + outer(b, u)
        return h, read(h, c)

    return step, jnp.zeros((us.shape[1], *rates.shape)), (deltas, deltas * us, bs, cs)


def mlstm(w: Weights, xs: Array) -> Scan:
    def step(state: Any, inputs: Any) -> Any:
        (C, n, m), (q, k, v, log_i, log_f) = state, inputs
        new_m = jnp.maximum(log_f + m, log_i)
        ik, f = jnp.exp(log_i - new_m) * k, jnp.exp(log_f + m - new_m)
        C, n = f[..., None] * C + outer(ik, v), f * n + ik
        scale = jnp.maximum(jnp.abs((n * q).sum(-1, keepdims=True)), jnp.exp(-new_m))
        return (C, n, new_m), read(C, q) / scale

    log_is = linear(w, "input_gate", xs)[..., None]
    log_fs = log_sigmoid(linear(w, "forget_gate", xs))[..., None]
    shape = (*log_is.shape[:3], -1)
    qs, ks, vs = (linear(w, name, xs).reshape(shape) for name in ("query", "key", "value"))
    n, size = jnp.zeros_like(qs[0]), qs.shape[-1]
    state = jnp.zeros((*n.shape, size)), n, jnp.zeros_like(log_is[0])
    return step, state, (qs, ks / size**0.5, vs, log_is, log_fs)


def delta(w: Weights, xs: Array) -> Scan:
    def step(S: Array, inputs: Any) -> Any:
        q, k, v, beta = inputs
        S = S + outer(k, beta * (v - read(S, k)))
        return S, read(S, q)

    qs, ks, vs = (linear(w, name, xs) for name in ("query", "key", "value"))
    ks = ks / jnp.linalg.norm(ks, axis=-1, keepdims=True)
    _, batch, size = qs.shape
    return step, jnp.zeros((batch, size, size)), (qs, ks, vs, sigmoid(linear(w, "rate", xs)))


def attention(w: Weights, xs: Array, keys: Array, values: Array) -> Scan:
    from_x, from_context = jnp.split(w["gru.weight_ih"].T, [xs.shape[-1]])
    query, from_h = w["query.weight"].T, w["gru.weight_hh"].T

    def step(h: Array, u: Array) -> Any:
        scores = jnp.tanh(keys + (h @ query)[:, None]) @ w["score"]
        context = jnp.einsum("bs,bsh->bh", softmax(scores), values)
        u_r, u_z, u_n = jnp.split(u + context @ from_context, 3, -1)
        v_r, v_z, v_n = jnp.split(h @ from_h + w["gru.bias_hh"], 3, -1)
        n = jnp.tanh(u_n + sigmoid(u_r + v_r) * v_n)
        h = n + sigmoid(u_z + v_z) * (h - n)
        return h, h

    return step, jnp.zeros_like(keys[:, 0]), xs @ from_x + w["gru.bias_ih"]


def crf(w: Weights, es: Array) -> Scan:
    def step(alpha: Array, e: Array) -> Any:
        alpha = logsumexp(alpha[:, None] + w["A"][..., None], 0) + e
        return alpha, alpha

    es = es.swapaxes(1, 2)
    return step, jnp.zeros_like(es[0]), es


def spiking(w: Weights, xs: Array) -> Scan:
    us, recurrent = linear(w, "from_input", xs), w["from_spikes.weight"].T

    def step(state: Any, u: Array) -> Any:
        s, v = state
        v = 0.9 * v * (1 - stop_gradient(s)) + u + s @ recurrent
        soft = sigmoid(4 * (v - 1))
        s = soft - stop_gradient(soft) + (v > 1)
        return (s, v), s

    return step, (jnp.zeros_like(us[0]),) * 2, us


def block_diagonal(w: Weights, xs: Array) -> Scan:
    """The heads come before the batch, so that no step swaps axes."""

    def step(state: Any, u: Array) -> Any:
        h, c = state
        i, f, g, o = jnp.split(u + h @ w["R"], 4, -1)
        c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(g)
        h = sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    (steps, batch, _), (heads, size, _) = xs.shape, w["R"].shape
    us = linear(w, "from_input", xs).reshape(steps, batch, heads, -1).swapaxes(1, 2)
    return step, (jnp.zeros((heads, batch, size)),) * 2, us


def ttt(w: Weights, xs: Array) -> Scan:
    """This matrix state ran fastest as it is, not transposed."""

    def model(W: Array, x: Array) -> Array:
        z = jnp.einsum("...ij,...j->...i", W, x)
        z = z - z.mean(-1, keepdims=True)
        return x + z * jax.lax.rsqrt((z * z).mean(-1, keepdims=True) + 1e-5)

    def step(W: Array, inputs: Any) -> Any:
        q, k, v, rate = inputs
        W = W - jax.grad(lambda W: (rate * jnp.square(model(W, k) - v).sum(-1)).sum())(W)
        return W, model(W, q)

    rates, start = sigmoid(linear(w, "rate", xs)), w["start"]
    qs, ks, vs = (linear(w, x, xs).reshape(*rates.shape, -1) for x in ("query", "key", "value"))
    return step, jnp.broadcast_to(start, (xs.shape[1], *start.shape)), (qs, ks, vs, rates)


MODELS: dict[str, Any] = {
    "selective": selective,
    "mLSTM": mlstm,
    "delta": delta,
    "attention": attention,
    "CRF": crf,
    "spiking": spiking,
    "block-diagonal": block_diagonal,
    "TTT": ttt,
}


def contender(case: CellCase, checkpoint: bool) -> Contender:
    """With `checkpoint`, the backward pass computes each step again from its state."""

    def loss(weights: list[Array], inputs: list[Array]) -> Array:
        step, state, xs = MODELS[case.kind](dict(zip(case.weights, weights)), *inputs)
        if checkpoint:
            step = jax.checkpoint(step, prevent_cse=False)  # as JAX advises inside a scan
        return jnp.square(jax.lax.scan(step, state, xs)[1]).sum()

    gradient = jax.jit(jax.value_and_grad(loss, argnums=(0, 1)))
    weights = [jnp.array(each) for each in case.weights.values()]
    inputs = [jnp.array(each) for each in case.inputs]
    return lambda: jax.tree.leaves(jax.block_until_ready(gradient(weights, inputs)))
