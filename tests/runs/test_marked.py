"""The history of a marked loop against `mg.grad`, however its steps read states and inputs."""

import re

import numpy as np
import pytest

import minigrad as mg
from tests.cases import enough
from tests.runs.float64 import close, data

B, H = 2, 3


def learnt(array):
    return mg.tensor(array, requires_grad=True)


KINDS = [learnt, mg.tensor, np.array]


def gradient(output, tensor, seed=None):
    """`mg.grad`, or 0 for a computed tensor that the output does not depend on."""
    return mg.grad(output + 0 * tensor.sum(), tensor, seed)[0].numpy()


class RandomLoop:
    """One or two states with lags, whose steps join what they read or weigh each part."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        pick = self.pick
        self.names = pick("h", "hc")
        self.lags = {x: pick([1], [2], [1, 2], [1, 3], [4, 1], [2, 3]) for x in self.names}
        self.steps = range(pick(5, 7))[:: pick(1, -1)]
        self.layout, self.shape = pick(("rows", (B, H)), ("columns", (H, 1)), ("vectors", (H,)))
        self.join = pick(None, np.concatenate, mg.concatenate, "stacking")
        self.is_named, self.slices_inside = pick(True, False), pick(True, False)
        self.start_kind, self.input_kind = pick(*KINDS), pick(*KINDS)
        self.start_together = pick(True, False)
        first = data(*self.shape)
        self.starts = {x: first if self.start_together else data(*self.shape) for x in self.names}
        width = pick(H, 4)
        self.xs = data(len(self.steps), *(width if size == H else size for size in self.shape))
        widths = [H for name in self.names for _ in self.lags[name]] + [width]
        widths = [sum(widths)] if self.join else widths
        weight_kind = pick(learnt, learnt, mg.tensor) if self.input_kind is learnt else learnt
        self.weights = {x: [weight_kind(data(H, n) / 3) for n in widths] for x in self.names}

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def step(self, name, parts):
        if self.join == "stacking":
            parts = [np.vstack(parts) if self.layout == "columns" else np.hstack(parts)]
        elif self.join:
            parts = [self.join(parts, 1 if self.layout == "rows" else 0)]
        pairs = zip(self.weights[name], parts, strict=True)
        return mg.tanh(sum(x @ W.T if self.layout == "rows" else W @ x for W, x in pairs))

    def run(self, starts, xs, hand_on=lambda state: state):
        """The loss, each step's states, and what later steps read of those."""
        past = {name: [starts[name]] * 4 for name in self.names}
        rows = xs if self.slices_inside else list(xs)
        loss, states, handed_on = 0, {}, {}
        for t in self.steps:
            with mg.timestep(t):
                parts = [past[name][-lag] for name in self.names for lag in self.lags[name]]
                parts.append(rows[t])
                for name in self.names:
                    state = self.step(name, parts)
                    states[name, t] = state.named(name) if self.is_named else state
                    loss = loss + (state**3).sum()
            for name in self.names:
                handed_on[name, t] = hand_on(states[name, t])
                past[name].append(handed_on[name, t])
        return loss, states, handed_on

    def history(self):
        starts = {name: self.start_kind(start) for name, start in self.starts.items()}
        if self.start_together:
            starts = dict.fromkeys(starts, starts["h"])
        (run,) = mg.history(self.run(starts, self.input_kind(self.xs))[0])
        return run


@enough(seed=range(12))
@pytest.mark.parametrize("seed", range(30))
def test_a_random_loop(seed):
    mg.manual_seed(seed)
    loop = RandomLoop(seed)
    run = loop.history()
    starts, xs = {name: learnt(start) for name, start in loop.starts.items()}, learnt(loop.xs)
    loss, states, handed_on = loop.run(starts, xs, hand_on=lambda state: +state)
    close(run.inputs, loop.xs)
    close(run.input_grads, gradient(loss, xs))
    called = dict(zip(loop.names, run.state_names[::-1], strict=True))
    for name, t in states:
        close(run.values[called[name]][t], states[name, t].numpy())
        close(run.grads[called[name]][t], gradient(loss, states[name, t]))
        close(run.future_grads[called[name]][t], gradient(loss, handed_on[name, t]))

    last, seed = loop.steps[-1], data(*loop.shape)
    by_row = np.transpose if loop.layout == "columns" else np.asarray
    for name in loop.names:
        close(run.initial_grads[called[name]], gradient(loss, starts[name]))
        for k, source in [("initial", starts[name]), (2, handed_on[name, 2])]:
            jacobian = run.jacobian(last, k, called["h"], called[name])
            pulled = np.einsum("...i,...ij->...j", by_row(seed), jacobian)
            close(pulled, by_row(gradient(states["h", last], source, seed)))


def unroll(step, starts, xs):
    """`step` takes the states so far and an input. The loss reads every state."""
    states, loss = list(starts), 0
    for t in range(len(xs)):
        with mg.timestep(t):
            states.append(step(states, xs[t]).named("h"))
            loss = loss + (states[-1] ** 3).sum()
    return loss


def history_of(step, starts, xs):
    (run,) = mg.history(unroll(step, starts, xs))
    return run


def expected(step, start, xs):
    """The gradients by one initial state for all lags, and by the inputs."""
    start, xs = learnt(start), learnt(xs)
    return [each.numpy() for each in mg.grad(unroll(step, [start] * 3, xs), [start, xs])]


@pytest.fixture
def W():
    return learnt(data(H, H) / 2)


@pytest.mark.parametrize("kind", KINDS)
def test_a_tensor_for_each_lag_is_refused_and_is_no_input(kind, W):
    def step(states, x):
        return mg.tanh(W @ states[-1] + W @ states[-3] + x)

    starts, xs = data(3, H), learnt(data(5, H))
    run = history_of(step, map(kind, starts), xs.numpy())
    with pytest.raises(KeyError, match=r"several tensors.*mg\.grad"):
        run.initial_grads["h"]
    with pytest.raises(ValueError, match="several tensors"):
        run.jacobian(4, "initial")
    close(run.inputs, xs.numpy())
    close(run.input_grads, gradient(unroll(step, starts, xs), xs))


@pytest.mark.parametrize("steps", [2, 3, 5])
@pytest.mark.parametrize("way", ["lag", "optional lag", "context", "attention"])
def test_every_use_of_a_learnt_initial_state_counts(way, steps, W):
    def further(states):
        if way == "attention":
            memory = mg.stack(states)
            return mg.softmax(memory @ states[-1], 0) @ memory
        if way == "optional lag":
            return 0.5 * states[-3] if len(states) > 5 else mg.zeros(H)
        return 0.5 * states[-3 if way == "lag" else 0]

    def step(states, x):
        return mg.tanh(W @ states[-1] + x + further(states))

    start, xs = data(H), data(steps, H)
    run = history_of(step, [learnt(start)] * 3, xs)
    by_start, by_xs = expected(step, start, xs)
    close(run.initial_grads["h"], by_start)
    close(run.inputs, xs)
    close(run.input_grads, by_xs)


@pytest.mark.parametrize("kind", KINDS)
def test_a_gru_that_joins_twice_and_reads_its_state_directly_too(kind):
    Z, N = (learnt(data(H, 2 * H + 1) / 2) for _ in range(2))

    def step(states, x):
        h = states[-1]
        z = mg.sigmoid(Z @ np.hstack([x, h, np.ones(1)]))
        return z * h + mg.tanh(N @ np.hstack([x, z * h, np.ones(1)]))

    start, xs = data(H), data(4, H)
    run = history_of(step, [kind(start)], xs)
    by_start, by_xs = expected(step, start, xs)
    close(run.initial_grads["h"], by_start)
    close(run.inputs, xs)
    close(run.input_grads, by_xs)


@pytest.mark.parametrize("lag", [1, 3])
def test_what_numpy_made_of_the_initial_state_is_no_input(lag, W):
    def step(states, x):
        return 0.5 * states[-lag] + mg.tanh(W @ states[-1] + x)

    start, xs = data(H), data(5, H)
    run = history_of(step, [start] * 3, xs)
    with pytest.raises(KeyError, match=r"NumPy.*requires_grad=True"):
        run.initial_grads["h"]
    close(run.inputs, xs)
    close(run.input_grads, expected(step, start, xs)[1])


@pytest.mark.parametrize("steps", [2, 4])
def test_an_input_that_numpy_mixed_with_the_state_is_refused_and_the_cure_works(steps, W):
    def step(states, x):
        return mg.tanh(W @ (states[-1] + x))

    start, xs = data(H), data(steps, H)
    for member in ("inputs", "input_grads"):
        with pytest.raises(ValueError, match=r"input of step 0.*requires_grad=True"):
            getattr(history_of(step, [start], xs), member)
    close(history_of(step, [start], learnt(xs)).input_grads, expected(step, start, xs)[1])


def test_an_initial_state_that_is_broadcast_has_a_gradient_but_no_jacobian(W):
    def step(states, x):
        return mg.tanh(states[-1] @ W + x)

    start, xs = data(1, H), data(3, B, H)
    run = history_of(step, [learnt(start)], xs)
    close(run.initial_grads["h"], expected(step, start, xs)[0])
    with pytest.raises(ValueError, match="another shape"):
        run.jacobian(1, "initial")


def test_two_states_from_one_tensor_that_the_steps_also_read_are_refused(W):
    a = b = context = learnt(data(H))
    for t in range(3):
        with mg.timestep(t):
            a, b = mg.tanh(W @ a + context).named("a"), (b * mg.sigmoid(a)).named("b")
    with pytest.raises(KeyError, match="a tensor of its own"):
        mg.history((a * b).sum())[0].initial_grads["a"]


def test_an_input_keeps_its_place_where_the_last_steps_do_not_need_another(W):
    V, early, late = learnt(data(H, H)), data(5, H), data(5, H)
    h, delayed = mg.zeros(H), [mg.zeros(H)] * 2
    for t in range(5):
        with mg.timestep(t):
            delayed.append(mg.tanh(V @ early[t]))
            h = mg.tanh(W @ h + late[t] + delayed[-3])
    (run,) = mg.history(h.sum())
    close(run.inputs[0][:3], early[:3])
    close(run.inputs[1], late)


def test_an_integer_input_has_no_gradient(W):
    run = history_of(lambda states, x: W @ states[-1] + 9 * x, [data(H)], mg.tensor([[1], [2]]))
    assert run.inputs.tolist() == [[1], [2]] and not run.input_grads.any()


def test_an_arrow_carries_only_what_its_own_step_sends_back():
    def step(states, x):
        return 2 * states[-1] + 5 * states[-2] + x

    states = [learnt(1.0)] * 2
    for t, x in enumerate([1.0, 2.0, 3.0]):
        with mg.timestep(t):
            states.append(step(states, x).named("h"))
    assert mg.history(states[-1])[0].future_grads["h"].tolist() == [2 * 2 + 5, 2, 0]
    source = mg.draw(states[-1]).digraph.source
    assert re.search(r">\s*4\s*<", source)  # of the 9 that h₀ gets, 2 * 2 come from step 1


@pytest.mark.parametrize("w", [learnt([0.5]), 0.5])
def test_the_last_steps_of_an_additive_state_are_no_running_total(w):
    states = [learnt([1.0])] * 2
    for t in range(5):
        with mg.timestep(t):
            states.append((states[-1] + w * states[-2]).named("h"))
    (run,) = mg.history(states[-1].sum())
    close(run.future_grads["h"].ravel(), [2.75, 2, 1.5, 1, 0])  # g[t] = g[t + 1] + g[t + 2] / 2
    (run,) = mg.history(mg.stack(states).sum())
    close(run.future_grads["h"].ravel(), [7.25, 4.5, 2.5, 1, 0])


@pytest.mark.parametrize("seed", range(50))
def test_a_random_additive_loop(seed):
    mg.manual_seed(seed)
    random = np.random.default_rng(seed)

    def pick(*options):
        return options[random.integers(len(options))]

    size, steps = pick(1, H), range(pick(4, 5, 7, 9))[:: pick(1, -1)]
    added, weighed = pick((1, 1), (1, 2), (1, 3), (2, 1), (3, 1), (2, 3))  # the two lags
    keep = pick(lambda h: h, lambda h: 0.9 * h, lambda h: h / 2)
    change = pick(lambda u: u, mg.tanh, lambda u: 0.1 * mg.tanh(u))
    name, reads, kind = pick("h", None), pick("last", "stack", "total"), pick(*KINDS)
    w, start, xs = learnt(data(size)), data(size), data(len(steps), size)

    def run(start, hand_on):
        past, total, states, handed_on = [start] * 3, 0, {}, {}
        for t in steps:
            with mg.timestep(t):
                h = keep(past[-added]) + change(w * past[-weighed] + xs[t])
                states[t] = h.named(name) if name else h
                total = total + h
            handed_on[t] = hand_on(h)
            past.append(handed_on[t])
        loss = {"last": h, "stack": mg.stack(list(states.values())), "total": total}[reads]
        return loss.sum(), states, handed_on

    (history,) = mg.history(run(kind(start), lambda h: h)[0])
    start = learnt(start)
    loss, states, handed_on = run(start, lambda h: +h)
    assert history.state_names == ("h",)
    for t in history.steps:
        close(history.values["h"][t], states[t].numpy())
        close(history.grads["h"][t], gradient(loss, states[t]))
        close(history.future_grads["h"][t], gradient(loss, handed_on[t]))
    if kind is not np.array or "h" in history.initial_grads:
        close(history.initial_grads["h"], gradient(loss, start))


@pytest.mark.parametrize("way", ["context", "late context", "float32", "joined", "long lag"])
def test_a_numpy_initial_state_that_may_be_a_context_too_is_refused(way, W):
    def further(states):
        if way == "joined":
            return np.hstack([W, W]) @ np.hstack([states[-1], states[0]])
        if way == "float32":
            return mg.ones(H) * states[0]
        if way == "late context" and len(states) < 6:
            return 0
        return W @ states[-3 if way == "long lag" else 0]

    def step(states, x):
        return mg.tanh(W @ states[-1] + x + further(states))

    start, xs = data(H), data(3 if way == "long lag" else 4, H)
    run = history_of(step, [start] * 3, xs)
    with pytest.raises(KeyError, match=r"NumPy.*requires_grad=True"):
        run.initial_grads["h"]
    with pytest.raises(ValueError, match=r"NumPy.*requires_grad=True"):
        run.jacobian(2, "initial")
    for kind in (learnt, mg.tensor):
        run = history_of(step, [kind(start)] * 3, xs)
        close(run.initial_grads["h"], expected(step, start, xs)[0])


@pytest.mark.parametrize("kind", KINDS)
def test_an_input_that_is_at_times_equal_to_the_initial_state_is_no_context(kind, W):
    def step(states, x):
        return mg.tanh(W @ states[-1] + x)

    start, impulse = np.zeros(H), np.eye(5, 1) * data(H)
    run = history_of(step, [kind(start)], impulse)
    close(run.initial_grads["h"], expected(step, start, impulse)[0])
