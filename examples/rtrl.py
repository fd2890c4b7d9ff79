"""Real-time recurrent learning: the gradient of BPTT, computed going forward in time.

RTRL carries the derivative of the state by the weights along with the state. It keeps no past, so
its memory does not grow with time; but for H units it takes H³ numbers, and H⁴ work at each step.
Carrying one direction alone is cheap, and gives the Lyapunov exponent: the rate at which a nudge
grows going forward, and so a gradient going back.
"""

import time
import tracemalloc
from collections.abc import Callable

import numpy as np
from common import BLUE, GREEN, GREY, ORANGE, Parser, save
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import minigrad as mg

GAINS = (0.5, 0.7, 0.9, 1.0, 1.25, 1.5, 2.0, 2.5, 3.0)
SHOWN_GAINS = {3.0: ORANGE, 2.0: GREEN, 0.9: BLUE}
CHAOS_UNITS, WARM_UP = 300, 100

Method = Callable[[mg.Tensor, np.ndarray], np.ndarray]


def random_weight(units: int, gain: float = 1.0) -> mg.Tensor:
    """A matrix whose eigenvalues fill the disc of radius `gain`, roughly."""
    values = gain / units**0.5 * mg.randn(units, units, dtype="float64")
    return mg.tensor(values, requires_grad=True)


def step(W: mg.Tensor, x: np.ndarray, h: mg.Tensor) -> tuple[mg.Tensor, mg.Tensor]:
    """The next state, and a loss that asks its first unit to echo the input's second."""
    h = mg.tanh(W @ h + x)
    return h, (h[0] - x[1]) ** 2 / 2


def bptt(W: mg.Tensor, xs: np.ndarray) -> np.ndarray:
    """Record every step, and then go back through them all."""
    h, total = mg.zeros(len(W), dtype="float64"), mg.zeros(dtype="float64")
    for x in xs:
        h, loss = step(W, x, h)
        total = total + loss
    return mg.grad(total, W)[0].numpy()


def rtrl(W: mg.Tensor, xs: np.ndarray) -> np.ndarray:
    """Carry P = dh/dW forward: P ← (∂h/∂h_before) P + ∂h/∂W. No graph outlives its step."""
    h = mg.zeros(len(W), dtype="float64")
    P, gradient = np.zeros((len(W), *W.shape)), np.zeros(W.shape)
    for x in xs:
        before = mg.tensor(h.numpy(), requires_grad=True)
        h, loss = step(W, x, before)
        by_state, by_weight = mg.jacobian(h, [before, W])
        P = np.tensordot(by_state.numpy(), P, 1) + by_weight.numpy()
        gradient += np.tensordot(mg.grad(loss, h)[0].numpy(), P, 1)
    return gradient


def cost(method: Method, steps: int, units: int) -> tuple[float, float]:
    """The milliseconds and the peak megabytes that one gradient takes."""
    W, xs = random_weight(units), mg.randn(steps, units, dtype="float64").numpy()
    start = time.perf_counter()
    method(W, xs)
    seconds = time.perf_counter() - start
    tracemalloc.start()
    method(W, xs)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return 1e3 * seconds, peak / 1e6


def plot_costs(axes: list[Axes], sizes: list[tuple[int, int]], varied: int) -> dict[str, list]:
    """Time and memory as the steps (`varied` is 0) or the units (1) grow. Gives the megabytes."""
    along = [size[varied] for size in sizes]
    fixed = f"{sizes[0][0]} steps" if varied else f"{sizes[0][1]} units"
    memory = {}
    for name, method, colour in [("BPTT", bptt, BLUE), ("RTRL", rtrl, ORANGE)]:
        times, memory[name] = map(list, zip(*(cost(method, *size) for size in sizes)))
        for ax, curve in zip(axes, (times, memory[name])):
            ax.loglog(along, curve, "s-" if method is rtrl else "o-", color=colour, label=name)
        for (steps, units), ms, megabytes in zip(sizes, times, memory[name]):
            print(f"   {name:<8}{steps:>6}{units:>7}{ms:10.1f}{megabytes:9.3f}")
    for ax, what, unit in zip(axes, ("Time", "Memory"), ("milliseconds", "peak megabytes")):
        ax.set(
            title=f"{what} with {fixed}", xlabel=("steps, $T$", "units, $H$")[varied], ylabel=unit
        )
        ax.set_xticks(along, map(str, along))
        ax.set_xticks([], minor=True)
        ax.legend(frameon=False)
    return memory


def lyapunov(W: mg.Tensor, steps: int) -> float:
    """The mean logarithm of the factor by which one step of h ← tanh(W h) stretches a nudge."""
    h, nudge = mg.randn(2, len(W), dtype="float64")
    logs = []
    for _ in range(WARM_UP + steps):
        before = mg.tensor(h.numpy(), requires_grad=True)
        h = mg.tanh(W @ before)
        nudge = mg.jvp(h, before, nudge / mg.norm(nudge))
        logs.append(mg.norm(nudge).log().item())
    return float(np.mean(logs[WARM_UP:]))


def gradient_norms(W: mg.Tensor, steps: int) -> np.ndarray:
    """The norm of the last state's gradient by each earlier one, from the last backwards."""
    start = mg.randn(len(W), dtype="float64")
    _, last = mg.scan(lambda _, h: (h, mg.tanh(W @ h)), np.arange(WARM_UP + steps), start)
    (run,) = mg.history(last.sum() / len(W) ** 0.5)
    return np.linalg.norm(run.grads["h"][WARM_UP:], axis=1)[::-1]


def plot_chaos(axes: list[Axes], steps: int) -> dict[float, float]:
    """The exponent against the gain, and the gradients that it predicts. Gives the exponents."""
    unit, exponents = random_weight(CHAOS_UNITS).detach(), {}
    for gain in GAINS:
        exponents[gain] = lyapunov(gain * unit, steps)
        print(f"   {gain:<8}{exponents[gain]:+10.3f}")
    axes[0].axhline(0, color=GREY, linewidth=1)
    axes[0].plot(GAINS, list(exponents.values()), "o-", color=GREEN, label="measured")
    below_one = np.linspace(GAINS[0], 1)
    axes[0].plot(below_one, np.log(below_one), "--", color=GREY, label="$\\ln g$, at rest")
    axes[0].set(title="Above a gain of 1 the RNN turns chaotic", xlabel="gain, $g$")
    axes[0].set_ylabel("largest Lyapunov exponent, $\\lambda$")
    axes[0].legend(frameon=False, loc="lower right")

    back = np.arange(100)
    for gain, colour in SHOWN_GAINS.items():
        axes[1].semilogy(
            gradient_norms(gain * unit, len(back)), color=colour, label=f"$g$ = {gain}"
        )
        (line,) = axes[1].semilogy(np.exp(exponents[gain] * back), "--", color=GREY, linewidth=1)
    line.set_label("$e^{\\lambda n}$")
    axes[1].set(title="Chaos makes gradients explode", xlabel="steps back, $n$")
    axes[1].set_ylabel("norm of the gradient")
    axes[1].legend(frameon=False)
    return exponents


def main(argv: list[str] | None = None) -> tuple[float, dict[str, list], dict[float, float]]:
    parser = Parser(__doc__)
    parser.add_count("--steps", 640, "length of the longest sequence", least=64)
    parser.add_count("--units", 128, "units of the widest RNN whose cost is measured", least=32)
    args = parser.read(argv)
    mg.manual_seed(args.seed)

    W, xs = random_weight(8), mg.randn(50, 8, dtype="float64").numpy()
    expected = bptt(W, xs)
    gap = float(np.linalg.norm(rtrl(W, xs) - expected) / np.linalg.norm(expected))
    print(f"1. Over 50 steps, RTRL's gradient differs from BPTT's by {gap:.0e} of its norm.")

    figure = Figure(figsize=(13, 7), layout="constrained")
    by_steps, by_units, chaos = figure.subplots(2, 3, squeeze=False).T.tolist()
    print(f"\n2. What a gradient costs\n   {'':<8}{'steps':>6}{'units':>7}{'ms':>10}{'MB':>9}")
    memory = plot_costs(by_steps, [(args.steps // part, 8) for part in (64, 16, 4, 1)], 0)
    plot_costs(by_units, [(10, args.units // part) for part in (16, 8, 4, 2, 1)], 1)
    print(f"\n3. A random RNN of {CHAOS_UNITS} units\n   {'gain':<8}{'exponent':>10}")
    exponents = plot_chaos(chaos, args.steps)
    print()
    save(figure, args.out / "rtrl.png")
    return gap, memory, exponents


if __name__ == "__main__":
    main()
