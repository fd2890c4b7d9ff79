"""Backpropagation through time for the simple RNN, derived by hand in four ways.

    u_t = U x_t + W h_{t-1} + b      h_t = φ(u_t)      v_t = V h_t + c      L = Σ_t L_t(v_t)

The four differ only in how they find δ_t = ∂L/∂u_t. `gradients` gets the rest from δ.
"""

from types import SimpleNamespace

import numpy as np

from .losses import sigmoid

# φ and its derivative φ′
ACTIVATIONS = {
    "tanh": (np.tanh, lambda u: 1 - np.tanh(u) ** 2),
    "sigmoid": (sigmoid, lambda u: sigmoid(u) * (1 - sigmoid(u))),
    "relu": (lambda u: np.maximum(u, 0), lambda u: 1.0 * (u > 0)),
    "identity": (lambda u: u, np.ones_like),
}


def forward(p, x, h0, targets, loss, activation="tanh"):
    """Run the weights `p`. Keep h_t, h_{t-1}, φ′(u_t) and the output error e_t of each step."""
    phi, phi_prime = ACTIVATIONS[activation]
    run = SimpleNamespace(x=x, h=[], h_before=[], slope=[], e=[], loss=0.0)
    h = h0
    for x_t, d_t in zip(x, targets):
        run.h_before.append(h)
        u = p.U @ x_t + p.W @ h + p.b
        h = phi(u)
        loss_t, e = loss(p.V @ h + p.c, d_t)
        run.h.append(h)
        run.slope.append(phi_prime(u))
        run.e.append(e)
        run.loss += loss_t
    return run


def by_recursion(p, run):
    """δ_t = (Vᵀ e_t + Wᵀ δ_{t+1}) ⊙ φ′(u_t), from δ = 0 beyond the last step."""
    return in_chunks(p, run, size=len(run.x))


def in_chunks(p, run, size):
    """The recursion, with nothing passed back from the first step of a chunk of `size` steps."""
    delta = np.zeros_like(run.h)
    later = np.zeros_like(p.b)
    for t in reversed(range(len(run.x))):
        delta[t] = (p.V.T @ run.e[t] + p.W.T @ later) * run.slope[t]
        later = delta[t] if t % size else np.zeros_like(p.b)
    return delta


def by_double_sum(p, run):
    """δ_k = Σ_{t≥k} φ′(u_k) ⊙ (∂h_t/∂h_k)ᵀ Vᵀ e_t.

    ∂h_t/∂h_k is the product J_t ⋯ J_{k+1} of the one-step Jacobians J_j = diag(φ′(u_j)) W.
    """
    delta = np.zeros_like(run.h)
    for t in range(len(run.x)):
        for k in range(t + 1):
            jacobian = np.eye(len(p.b))
            for j in range(k + 1, t + 1):
                jacobian = np.diag(run.slope[j]) @ p.W @ jacobian
            delta[k] += run.slope[k] * (jacobian.T @ p.V.T @ run.e[t])
    return delta


def truncated_at(p, run, tau):
    """The error of each step t goes back τ steps, or to the first step, and no further.

    It starts as ε_t = Vᵀ e_t ⊙ φ′(u_t), and moves as ε_{k-1} = Wᵀ ε_k ⊙ φ′(u_{k-1}).
    """
    delta = np.zeros_like(run.h)
    for t in range(len(run.x)):
        error = p.V.T @ run.e[t] * run.slope[t]
        delta[t] += error
        for k in range(t, max(t - tau, 0), -1):
            error = p.W.T @ error * run.slope[k - 1]
            delta[k - 1] += error
    return delta


def gradients(p, run, delta):
    """Each weight is shared by all the steps, so its gradient is a sum over them."""
    steps = range(len(run.x))
    return {
        "U": sum(np.outer(delta[t], run.x[t]) for t in steps),
        "W": sum(np.outer(delta[t], run.h_before[t]) for t in steps),
        "b": sum(delta[t] for t in steps),
        "V": sum(np.outer(run.e[t], run.h[t]) for t in steps),
        "c": sum(run.e[t] for t in steps),
        "x": np.array([p.U.T @ delta[t] for t in steps]),
        "h0": p.W.T @ delta[0],
    }
