"""Why gradients vanish or explode on their way back through time, and what helps.

Four small experiments. The engine measures every gradient; formulas are only for comparison.
"""

import numpy as np
from common import BLUE, COLOURS, GREEN, GREY, ORANGE, Parser, save
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import minigrad as mg
from minigrad import nn, optim

UNITS = 16
CLIPPING_STEPS = 50  # the learning rate of that experiment suits this length

Curves = dict[float, np.ndarray]


def linear_rnn(w: float, steps: int) -> tuple[mg.Tensor, mg.Tensor]:
    """A weight, and the last state of h = w h from h = 1."""
    weight = mg.tensor(w, dtype="float64", requires_grad=True)
    start = mg.ones(1, dtype="float64")
    _, last = mg.scan(lambda x, h: (h, weight * h + x), np.zeros((steps, 1)), start)
    return weight, last.sum()


def powers(ax: Axes, steps: int) -> Curves:
    """Each step back multiplies the gradient by w."""
    print(f"1. Linear RNN: the gradient {steps} steps back\n   {'w':<8}{'measured':>12}{'w^T':>12}")
    back, curves = np.arange(steps + 1), {}
    for w, colour, marker in [(1.1, ORANGE, "^"), (1.0, GREEN, "o"), (0.9, BLUE, "v")]:
        (run,) = mg.history(linear_rnn(w, steps + 1)[1])
        curves[w] = run.grads["h"][::-1, 0]
        print(f"   {w:<8}{curves[w][-1]:12.4g}{w**steps:12.4g}")
        ax.semilogy(curves[w], marker, color=colour, markevery=steps // 20 + 1, label=f"$w$ = {w}")
        (formula,) = ax.semilogy(w**back, color=GREY, linewidth=1, zorder=1)
    formula.set_label("$w^n$")
    ax.set(title="1. A linear RNN's gradient is a power of $w$", xlabel="steps back, $n$")
    ax.set_ylabel(r"$\partial h_T / \partial h_{T-n}$")
    ax.legend(frameon=False, loc="upper left")
    return curves


def spectral_bound(ax: Axes, steps: int) -> Curves:
    """tanh's slope is at most 1, so n steps stretch a gradient by at most |W|^n."""
    print(f"\n2. tanh RNN: the Jacobian's norm\n   {'|W|':<8}{'measured':>12}{'bound':>12}")
    back, curves = np.unique(np.linspace(0, steps, 11).astype(int)), {}
    for norm, colour, marker in [(3.0, ORANGE, "^"), (1.2, GREEN, "o"), (0.8, BLUE, "v")]:
        layer = nn.RNN(1, 4 * UNITS, dtype="float64")
        nn.init.orthogonal_(layer.weight_hh_l0, gain=norm)
        (run,) = mg.history(layer(3 * mg.randn(steps + 1, 1, 1))[0])
        jacobians = [run.jacobian(steps, steps - n)[0] for n in back]
        curves[norm] = np.linalg.norm(jacobians, ord=2, axis=(1, 2))
        print(f"   {norm:<8}{curves[norm][-1]:12.4g}{np.power(norm, steps):12.4g}")
        ax.semilogy(back, curves[norm], marker + "-", color=colour, label=rf"$\|W\|_2$ = {norm}")
        ax.semilogy(back, norm**back, "--", color=colour, linewidth=1)
    ax.plot([], "--", color=GREY, linewidth=1, label=r"bound, $\|W\|_2^n$")
    ax.set(title="2. Below 1 it must vanish; above 1 it may explode", xlabel="steps back, $n$")
    ax.set_ylabel(r"$\|\partial h_T / \partial h_{T-n}\|_2$ in a tanh RNN")
    ax.legend(frameon=False, loc="upper left")
    return curves


def gates(ax: Axes, steps: int) -> dict[tuple[str, int], np.ndarray]:
    """A gate that is nearly 1 passes the gradient on. A half-open one does not."""
    print("\n3. Untrained cells: the gradient that far back, relative to the last step's")
    x, curves = mg.randn(steps + 1, 32, 1), {}
    for name, bias in [("LSTM", 4), ("GRU", 4), ("LSTM", 0), ("GRU", 0), ("RNN", 0)]:
        layer = getattr(nn, name)(1, UNITS, dtype="float64")
        label = "tanh RNN"
        if name != "RNN":  # the second block of rows is the gate that keeps the state: f, or z
            layer.bias_ih_l0.data[UNITS : 2 * UNITS] = bias
            label = f"{name}, gate bias {bias}"
        (run,) = mg.history(layer(x)[0][-1].sum())
        memory = run.grads["c" if name == "LSTM" else "h"]
        norms = np.linalg.norm(memory, axis=(1, 2))[::-1]
        curves[name, bias] = norms / norms[0]
        print(f"   {label:<20}{curves[name, bias][-1]:12.2g}")
        dashes = ":" if name == "RNN" else "-" if bias else "--"
        style = {"color": COLOURS[name], "marker": "s" * (name == "GRU"), "markevery": 0.15}
        ax.semilogy(curves[name, bias], dashes, label=label, **style)
    ax.set(title="3. Gates carry it, if they start open", xlabel="steps back, $n$")
    ax.set_ylabel("relative norm of the memory's gradient")
    ax.legend(frameon=False, loc="lower left")
    return curves


def descend(w: float, clip: bool) -> list[float]:
    """Train the linear RNN to keep its state, for which w = 1 is right. The path of w."""
    path = [w]
    while len(path) <= 40 and abs(path[-1]) < 10:
        weight, last = linear_rnn(path[-1], CLIPPING_STEPS)
        ((last - 1) ** 2 / 2).backward()
        if clip:
            nn.utils.clip_grad_norm_([weight], max_norm=10)
        optim.SGD([weight], lr=5e-4).step()
        path.append(weight.item())
    return path


def clipping(ax: Axes) -> dict[tuple[float, bool], float]:
    """Clipping shortens a huge step, and never lengthens a tiny one."""
    print(f"\n4. Learning w = 1 through {CLIPPING_STEPS} steps: where w ends")
    print(f"   {'from':<8}{'unclipped':>12}{'clipped':>12}")
    ends = {}
    for w in (1.1, 0.8):
        plain, clipped = descend(w, clip=False), descend(w, clip=True)
        ends[w, False], ends[w, True] = plain[-1], clipped[-1]
        print(f"   {w:<8}{plain[-1]:12.4f}{clipped[-1]:12.4f}")
        ax.plot(clipped, color=BLUE, linewidth=3, label="clipped")
        ax.plot(plain, "--", color=ORANGE, label="not clipped")
    ax.axhline(1, color=GREY, linewidth=1, zorder=1)
    ax.text(1, 0.93, f"one update throws $w$ to {ends[1.1, False]:.0f}", color=ORANGE)
    ax.text(40, 0.81, "vanished gradient: stuck either way", ha="right")
    ax.text(40, 1.01, "the answer, $w$ = 1", ha="right")
    ax.set(title="4. Clipping cures explosion only", xlabel="updates", ylabel="$w$")
    ax.set_ylim(0.76, 1.14)
    ax.legend(handles=ax.lines[:2], frameon=False, loc="upper right")
    return ends


def main(argv: list[str] | None = None) -> dict[str, dict]:
    parser = Parser(__doc__)
    parser.add_count("--steps", 50, "how far back to follow the gradient", least=2)
    args = parser.read(argv)
    if args.steps > 300:
        parser.error("--steps must be 300 or less, or the gradients leave float64's range")

    mg.manual_seed(args.seed)
    figure = Figure(figsize=(11, 7.5), layout="constrained")
    axes = figure.subplots(2, 2, squeeze=False, gridspec_kw={"hspace": 0.08, "wspace": 0.05}).flat
    results: dict[str, dict] = {
        "powers": powers(axes[0], args.steps),
        "spectral bound": spectral_bound(axes[1], args.steps),
        "gates": gates(axes[2], args.steps),
        "clipping": clipping(axes[3]),
    }
    print()
    save(figure, args.out / "rnn_gradient.png")
    return results


if __name__ == "__main__":
    main()
