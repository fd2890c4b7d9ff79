"""Backpropagation through time for the LSTM, derived by hand.

    i, f, o = σ(U_• x_t + W_• h_{t-1} + b_•)      g = tanh(U_g x_t + W_g h_{t-1} + b_g)
    c_t = f ⊙ c_{t-1} + i ⊙ g                     h_t = o ⊙ tanh(c_t)

The rows of U, W and b are those of i, f, g and o, in that order.
"""

import numpy as np

from .losses import sigmoid


def bptt(weights, x, state, from_outputs, from_final):
    """The outputs, the final state, and the gradients of weights, input and initial state.

    `from_outputs[t]` is the gradient that the loss sends straight to h_t, and `from_final` what it
    sends to the final (h, c). Going back, with a_• the gradient of what enters a gate:

        dc  = dc from step t + 1, plus dh ⊙ o ⊙ (1 − tanh² c_t)
        a_i = dc ⊙ g ⊙ i(1 − i)        a_f = dc ⊙ c_{t-1} ⊙ f(1 − f)
        a_g = dc ⊙ i ⊙ (1 − g²)        a_o = dh ⊙ tanh(c_t) ⊙ o(1 − o)

    Step t − 1 receives dh = Wᵀ a and dc ⊙ f.
    """
    U, W = weights["weight_ih"], weights["weight_hh"]
    b = weights["bias_ih"] + weights["bias_hh"]

    h, c = state
    outputs, saved = [], []
    for x_t in x:
        i, f, g, o = np.split(U @ x_t + W @ h + b, 4)
        i, f, g, o = sigmoid(i), sigmoid(f), np.tanh(g), sigmoid(o)
        h_before, c_before = h, c
        c = f * c_before + i * g
        h = o * np.tanh(c)
        outputs.append(h)
        saved.append((h_before, c_before, i, f, g, o, np.tanh(c)))

    dU, dW, db, dx = map(np.zeros_like, (U, W, b, x))
    dh, dc = from_final
    for t in reversed(range(len(x))):
        h_before, c_before, i, f, g, o, tanh_c = saved[t]
        dh = dh + from_outputs[t]
        dc = dc + dh * o * (1 - tanh_c**2)
        a_i = dc * g * i * (1 - i)
        a_f = dc * c_before * f * (1 - f)
        a_g = dc * i * (1 - g**2)
        a_o = dh * tanh_c * o * (1 - o)
        a = np.concatenate([a_i, a_f, a_g, a_o])
        dU += np.outer(a, x[t])
        dW += np.outer(a, h_before)
        db += a
        dx[t] = U.T @ a
        dh, dc = W.T @ a, dc * f

    by_weight = {"weight_ih": dU, "weight_hh": dW, "bias_ih": db, "bias_hh": db}
    return np.array(outputs), (h, c), by_weight, dx, (dh, dc)
