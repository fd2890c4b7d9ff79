"""Backpropagation through time for both forms of the GRU, derived by hand.

In both, r, z = σ(U_• x_t + W_• h_{t-1} + b_•), the rows are in the order r, z, n, and a_• is the
gradient of what enters a gate. Arguments and results are those of `lstm.bptt`.
"""

import numpy as np

from .losses import sigmoid


def textbook_bptt(weights, x, state, from_outputs, from_final):
    """The reset gate acts before the product, and z weighs the candidate.

        n = tanh(U_n x_t + W_n (r ⊙ h_{t-1}) + b_n)      h_t = (1 − z) ⊙ h_{t-1} + z ⊙ n

    Going back, with q = W_nᵀ a_n the gradient of r ⊙ h_{t-1}:

        a_n = dh ⊙ z ⊙ (1 − n²)
        a_r = q ⊙ h_{t-1} ⊙ r(1 − r)
        a_z = dh ⊙ (n − h_{t-1}) ⊙ z(1 − z)

    Step t − 1 receives dh ⊙ (1 − z) + q ⊙ r + W_rᵀ a_r + W_zᵀ a_z.
    """
    U, W, W_n, b = (weights[name] for name in ("weight_ih", "weight_hh", "weight_hn", "bias"))
    W_r, W_z = np.split(W, 2)

    (h,) = state
    outputs, saved = [], []
    for x_t in x:
        x_r, x_z, x_n = np.split(U @ x_t + b, 3)
        r, z = sigmoid(x_r + W_r @ h), sigmoid(x_z + W_z @ h)
        n = np.tanh(x_n + W_n @ (r * h))
        saved.append((h, r, z, n))
        h = (1 - z) * h + z * n
        outputs.append(h)

    dU, dW, dW_n, db, dx = map(np.zeros_like, (U, W, W_n, b, x))
    (dh,) = from_final
    for t in reversed(range(len(x))):
        h_before, r, z, n = saved[t]
        dh = dh + from_outputs[t]
        a_n = dh * z * (1 - n**2)
        q = W_n.T @ a_n
        a_r = q * h_before * r * (1 - r)
        a_z = dh * (n - h_before) * z * (1 - z)
        a = np.concatenate([a_r, a_z, a_n])
        dU += np.outer(a, x[t])
        dW += np.outer(np.concatenate([a_r, a_z]), h_before)
        dW_n += np.outer(a_n, r * h_before)
        db += a
        dx[t] = U.T @ a
        dh = dh * (1 - z) + q * r + W_r.T @ a_r + W_z.T @ a_z

    by_weight = {"weight_ih": dU, "weight_hh": dW, "weight_hn": dW_n, "bias": db}
    return np.array(outputs), (h,), by_weight, dx, (dh,)


def pytorch_bptt(weights, x, state, from_outputs, from_final):
    """The reset gate acts after the product m = W_n h_{t-1} + b_hn, and z weighs the old state.

        n = tanh(U_n x_t + b_in + r ⊙ m)      h_t = (1 − z) ⊙ n + z ⊙ h_{t-1}

    Going back:

        a_n = dh ⊙ (1 − z) ⊙ (1 − n²)
        a_r = a_n ⊙ m ⊙ r(1 − r)
        a_z = dh ⊙ (h_{t-1} − n) ⊙ z(1 − z)

    The input's side gets (a_r, a_z, a_n) and the state's side (a_r, a_z, a_n ⊙ r). Step t − 1
    receives dh ⊙ z, plus Wᵀ times the state's side.
    """
    U, W, b_i, b_h = (weights[name] for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh"))

    (h,) = state
    outputs, saved = [], []
    for x_t in x:
        x_r, x_z, x_n = np.split(U @ x_t + b_i, 3)
        h_r, h_z, m = np.split(W @ h + b_h, 3)
        r, z = sigmoid(x_r + h_r), sigmoid(x_z + h_z)
        n = np.tanh(x_n + r * m)
        saved.append((h, r, z, n, m))
        h = (1 - z) * n + z * h
        outputs.append(h)

    dU, dW, db_i, db_h, dx = map(np.zeros_like, (U, W, b_i, b_h, x))
    (dh,) = from_final
    for t in reversed(range(len(x))):
        h_before, r, z, n, m = saved[t]
        dh = dh + from_outputs[t]
        a_n = dh * (1 - z) * (1 - n**2)
        a_r = a_n * m * r * (1 - r)
        a_z = dh * (h_before - n) * z * (1 - z)
        input_side = np.concatenate([a_r, a_z, a_n])
        state_side = np.concatenate([a_r, a_z, a_n * r])
        dU += np.outer(input_side, x[t])
        dW += np.outer(state_side, h_before)
        db_i += input_side
        db_h += state_side
        dx[t] = U.T @ input_side
        dh = dh * z + W.T @ state_side

    by_weight = {"weight_ih": dU, "weight_hh": dW, "bias_ih": db_i, "bias_hh": db_h}
    return np.array(outputs), (h,), by_weight, dx, (dh,)
