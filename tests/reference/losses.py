"""The two losses of one step, each with its output error e = ∂L/∂v for the read-out v.

Nothing in this folder uses minigrad. Vectors are 1-D arrays, `W @ h` is the column form W h, a
sequence is an array with time on axis 0, and steps count from 0.
"""

import numpy as np


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def squared_error(v, d):
    """y = σ(v) and L = ½‖y − d‖², so e = (y − d) ⊙ σ′(v), where σ′(v) = y ⊙ (1 − y)."""
    y = sigmoid(v)
    return 0.5 * np.sum((y - d) ** 2), (y - d) * y * (1 - y)


def softmax_cross_entropy(v, d):
    """y = softmax(v) and L = −Σ d log y. If d sums to 1, e = y − d."""
    y = np.exp(v) / np.sum(np.exp(v))
    return -np.sum(d * np.log(y)), y - d
