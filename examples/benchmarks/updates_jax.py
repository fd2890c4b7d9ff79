"""The cases of updates.py in JAX. Each update, token or scan is one jitted call."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import harness
import jax
import jax.numpy as jnp
import jobs
import numpy as np
from contenders import jax_layer, jax_step
from jax import Array
from jax.flatten_util import ravel_pytree
from update_cases import Case, batches

harness.configure_jax()

Weights = dict[str, Array]
BETA1, BETA2, EPS = 0.9, 0.999, 1e-8
TINY = np.finfo(np.float32).tiny  # keeps 0 out of a logarithm


def converted(weights: jobs.Weights) -> Weights:
    """The cell's weights under its own names, "embed", "head.weight" and "head.bias".

    All matrices but the embedding are transposed, so that no product has to.
    """
    w = {}
    for name, value in weights.items():
        layer, key = name.replace("_l0", "").split(".", 1)
        if layer == "2":
            w["embed"] = jnp.array(value)
        else:
            w[key if layer == "0" else f"head.{key}"] = jnp.array(value.T)
    return w


def head(w: Weights, h: Array) -> Array:
    return h @ w["head.weight"] + w["head.bias"]


def loss_of(case: Case, w: Weights, inputs: Array, targets: Array) -> Array:
    if case.kind == "sine":  # the only case that is clearly faster unrolled
        return jnp.square(head(w, jax_layer(case.cell, w, inputs, unroll=True)) - targets).mean()
    outputs = jax_layer(case.cell, w, w["embed"][inputs])
    logs = jax.nn.log_softmax(head(w, outputs.reshape(-1, case.units)))
    return -jnp.take_along_axis(logs, targets.reshape(-1, 1), -1).mean()


def trainer(case: Case, weights: jobs.Weights) -> Callable[[], float]:
    """The weights are kept in one vector, since each array adds to the time of a call."""
    w, unravel = ravel_pytree(converted(weights))

    @partial(jax.jit, donate_argnums=0)
    def update(state: Any, inputs: Array, targets: Array) -> Any:
        w, mean, square, step = state
        loss, grad = jax.value_and_grad(lambda w: loss_of(case, unravel(w), inputs, targets))(w)
        grad, step = grad * jnp.minimum(1, jobs.MAX_NORM / jnp.linalg.norm(grad)), step + 1
        mean = BETA1 * mean + (1 - BETA1) * grad
        square = BETA2 * square + (1 - BETA2) * grad * grad
        rate, root = jobs.LEARNING_RATE / (1 - BETA1**step), jnp.sqrt(1 - BETA2**step)
        return (w - rate * mean / (jnp.sqrt(square) / root + EPS), mean, square, step), loss

    state = w, jnp.zeros_like(w), jnp.zeros_like(w), jnp.zeros(())
    data = jobs.stream(batches(case), jnp.array)

    def train() -> float:
        nonlocal state
        state, loss = update(state, *next(data))
        return np.asarray(loss).item()

    return train


def predictor(case: Case, weights: jobs.Weights) -> tuple[Callable[..., Any], Any]:
    """A step from a state and a token to the next state and the logits; and the first state.

    The weights are constants, and the input's product is taken beforehand for every token.
    """
    w = converted(weights)
    products = w["embed"] @ w["weight_ih"] + w["bias_ih"]

    def predict(state: Any, token: Array) -> Any:
        state, h = jax_step(case.cell, w, state, products[token])
        return state, head(w, h)

    return predict, (jnp.zeros(case.units),) * 2


def sampler(case: Case, weights: jobs.Weights) -> Callable[[], list[int]]:
    """A token is the largest of the logits plus Gumbel noise, which NumPy draws for all at once."""
    (predict, zeros), rng = predictor(case, weights), np.random.default_rng(0)
    start = zeros, jnp.zeros((), jnp.int32)
    packed_start, unpack = ravel_pytree(start)

    def step(carry: Any, noise: Array) -> Any:
        state, logits = predict(*carry)
        token = (logits + noise).argmax()
        return (state, token), token

    @jax.jit
    def draw(packed: Array) -> tuple[Array, Array]:
        """One vector holds the carry and then the noise, with the next token's first."""
        carry, noise = jnp.split(packed, [len(packed_start)])
        carry, token = step(unpack(carry), noise[: case.vocabulary])
        noise = jnp.roll(noise, -case.vocabulary)
        return jnp.concatenate([ravel_pytree(carry)[0], noise]), token

    @jax.jit
    def draw_all(noise: Array) -> Array:
        return jax.lax.scan(step, start, noise)[1]

    def sample() -> list[int]:
        noise = -np.log(rng.standard_exponential((case.steps, case.vocabulary), np.float32) + TINY)
        if case.kind == "scan":
            return np.asarray(draw_all(noise)).tolist()
        packed, drawn = np.concatenate([packed_start, noise.ravel()]), []
        for _ in range(case.steps):
            packed, token = draw(packed)
            drawn.append(np.asarray(token).item())
        return drawn

    return sample


def log_probabilities(case: Case, weights: jobs.Weights, text: np.ndarray) -> np.ndarray:
    logits = jax.lax.scan(*predictor(case, weights), text.ravel())[1]
    return np.asarray(jax.nn.log_softmax(logits))
