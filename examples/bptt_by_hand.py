"""The gradient of a tiny RNN three ways: BPTT by hand, autograd, and finite differences.

    u_t = U x_t + W h_(t-1) + b     h_t = tanh(u_t)     y_t = V h_t     L = sum |y_t - d_t|^2 / 2

`mg.equations` derives the same backward pass and marks the one by hand, with and without a slip.
Then truncation: what is lost if each step's error goes back only tau steps?
"""

from typing import Any

import numpy as np
from common import BLUE, ORANGE, Parser, save
from matplotlib.figure import Figure

import minigrad as mg

INPUTS, UNITS, OUTPUTS = 2, 3, 2

Arrays = dict[str, np.ndarray]
Homework = dict[str, Any]  # keyword arguments for `check`


def forward(weights: Arrays, x: np.ndarray, d: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
    """The loss, the states and the output errors. h[t] enters step t, and h[t + 1] leaves it."""
    U, W, b, V = weights.values()
    h = np.zeros((len(x) + 1, UNITS))
    for t in range(len(x)):
        h[t + 1] = np.tanh(U @ x[t] + W @ h[t] + b)
    errors = h[1:] @ V.T - d
    return (errors**2).sum() / 2, h, errors


def by_hand(weights: Arrays, x: np.ndarray, d: np.ndarray, slip: bool = False) -> Homework:
    """Full BPTT: one sweep from the last step to the first, carrying du = dL/du.

    The results have the names that `mg.equations` gives them. The slip is W in place of W.T.
    """
    _, W, _, V = weights.values()
    _, h, dy = forward(weights, x, d)
    back = W if slip else W.T
    dh, du = np.zeros((len(x), UNITS)), np.zeros((len(x) + 1, UNITS))
    for t in reversed(range(len(x))):
        dh[t] = V.T @ dy[t] + back @ du[t + 1]
        du[t] = dh[t] * (1 - h[t + 1] ** 2)
    du = du[:-1]
    through_time = {"h": h[1:], "dy": dy, "dh": dh, "du": du}
    return through_time | {"dU": du.T @ x, "dW": du.T @ h[:-1], "db": du.sum(0), "dV": dy.T @ h[1:]}


def truncated_by_hand(weights: Arrays, x: np.ndarray, d: np.ndarray, tau: int) -> np.ndarray:
    """dL/dW when the error of each step goes back tau steps and no further."""
    _, W, _, V = weights.values()
    _, h, errors = forward(weights, x, d)
    grad = np.zeros_like(W)
    for t in range(len(x)):
        arriving = V.T @ errors[t]
        for k in reversed(range(max(t - tau, 0), t + 1)):
            delta = arriving * (1 - h[k + 1] ** 2)
            grad += np.outer(delta, h[k])
            arriving = W.T @ delta
    return grad


def by_finite_differences(weights: Arrays, x: np.ndarray, d: np.ndarray) -> Arrays:
    """Nudge each weight up and down: two forward passes for every number."""
    grads = {name: np.zeros_like(value) for name, value in weights.items()}
    for name, value in weights.items():
        for index in np.ndindex(value.shape):
            nudge = np.zeros_like(value)
            nudge[index] = 1e-5
            above, below = (forward(weights | {name: value + n}, x, d)[0] for n in (nudge, -nudge))
            grads[name][index] = (above - below) / 2e-5
    return grads


class TinyRNN:
    """The same equations on tensors. No derivative is written here."""

    def __init__(self, weights: Arrays) -> None:
        self.weights = {n: mg.tensor(w, requires_grad=True, name=n) for n, w in weights.items()}

    def step(self, x: mg.Tensor, h: mg.Tensor) -> tuple[mg.Tensor, mg.Tensor]:
        U, W, b, V = self.weights.values()
        h = mg.tanh((U @ x + W @ h + b).named("u"))
        return (V @ h).named("y"), h

    def __call__(self, x: np.ndarray, h: mg.Tensor | None = None) -> tuple[mg.Tensor, mg.Tensor]:
        h = mg.zeros(UNITS, dtype="float64") if h is None else h
        return mg.scan(self.step, x, h, name="RNN")


def by_autograd(weights: Arrays, x: np.ndarray, d: np.ndarray) -> tuple[Arrays, mg.Tensor]:
    rnn = TinyRNN(weights)
    y, _ = rnn(x)
    loss = (((y - d) ** 2).sum() / 2).named("L")
    loss.backward()
    return {name: weight.grad for name, weight in rnn.weights.items()}, loss


def truncated_by_autograd(weights: Arrays, x: np.ndarray, d: np.ndarray, tau: int) -> np.ndarray:
    rnn = TinyRNN(weights)
    for y, span in mg.truncated(rnn, x, every=1, depth=tau + 1):
        (((y - d[span]) ** 2).sum() / 2).backward()  # the gradients add up
    return rnn.weights["W"].grad


def compare(hand: Arrays, autograd: Arrays, finite: Arrays) -> dict[str, float]:
    print(f"{'dL/d':<8}{'by hand':>16}{'autograd':>16}{'finite diff.':>16}")
    for name, value in hand.items():
        for index in np.ndindex(value.shape):
            row = "".join(f"{grads[name][index]:16.10f}" for grads in (hand, autograd, finite))
            print(f"{name}{list(index)!s:<7}{row}")
    return {
        method: max(np.abs(grads[name] - hand[name]).max() for name in hand)
        for method, grads in [("autograd", autograd), ("finite differences", finite)]
    }


def plot(lost_by_hand: np.ndarray, lost_by_autograd: np.ndarray) -> Figure:
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    ax = figure.add_subplot()
    ax.plot(100 * lost_by_hand, color=BLUE, label="by hand")
    ax.plot(100 * lost_by_autograd, "o", color=ORANGE, label="mg.truncated")
    ax.set(xlabel=r"$\tau$, the steps that an error goes back", title="What truncation loses")
    ax.set_ylabel(r"error in $\partial L / \partial W$, % of its norm")
    ax.locator_params(axis="x", integer=True)
    ax.grid(alpha=0.3)
    ax.legend(frameon=False)
    return figure


def main(argv: list[str] | None = None) -> tuple[dict[str, float], np.ndarray]:
    parser = Parser(__doc__)
    parser.add_count("--steps", 10, "length of the sequence", least=2)
    args = parser.read(argv)

    rng = np.random.default_rng(args.seed)
    shapes = {"U": (UNITS, INPUTS), "W": (UNITS, UNITS), "b": (UNITS,), "V": (OUTPUTS, UNITS)}
    weights = {name: rng.normal(0, 0.6, shape) for name, shape in shapes.items()}
    x, d = rng.normal(size=(args.steps, INPUTS)), rng.normal(size=(args.steps, OUTPUTS))

    homework, (autograd, loss) = by_hand(weights, x, d), by_autograd(weights, x, d)
    equations = mg.equations(loss)
    print(equations, end="\n\n")
    print("Marking the gradient by hand:", equations.check(**homework), sep="\n", end="\n\n")
    slipped = by_hand(weights, x, d, slip=True)
    print("Marking it with a slip:", equations.check(**slipped), sep="\n", end="\n\n")

    hand = {name: homework[f"d{name}"] for name in weights}
    gaps = compare(hand, autograd, by_finite_differences(weights, x, d))

    taus = range(args.steps)
    cut_hand = np.array([truncated_by_hand(weights, x, d, tau) for tau in taus])
    cut_autograd = np.array([truncated_by_autograd(weights, x, d, tau) for tau in taus])
    gaps["mg.truncated"] = np.abs(cut_autograd - cut_hand).max()
    lost = np.linalg.norm(np.array([cut_hand, cut_autograd]) - hand["W"], axis=(2, 3))
    lost /= np.linalg.norm(hand["W"])
    print(f"\nError in dL/dW when truncated\n{'tau':<8}{'by hand':>16}{'mg.truncated':>16}")
    for tau in taus:
        print(f"{tau:<8}{lost[0, tau]:16.4%}{lost[1, tau]:16.4%}")

    print("\nLargest difference from the hand-derived gradient")
    print(*(f"{method:<20}{gap:.1e}" for method, gap in gaps.items()), sep="\n", end="\n\n")
    save(plot(*lost), args.out / "bptt_truncation.png")
    save(mg.draw(loss), args.out / "bptt_graph.png")
    return gaps, lost[1]


if __name__ == "__main__":
    main()
