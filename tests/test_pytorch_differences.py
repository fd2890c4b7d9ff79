"""Each silent difference in docs/pytorch.md is real, and log-space recursions have none."""

import copy
import multiprocessing
import re
from math import inf, nan
from pathlib import Path

import numpy as np
import pytest

import minigrad as mg

PAGE = Path(__file__).resolve().parents[1] / "docs" / "pytorch.md"

# By the first cell of its row: a program, what PyTorch gives, and what minigrad gives. A program
# is statements and a last expression, parted by "; ". `names` has what it may use.
# fmt: off
DIFFERENCES = {
    "`solve(a, b)` of shapes (n, n, n) and (n, n)": (
        "getattr(lib, 'linalg', lib).solve(lib.eye(2) * lib.ones(2, 1, 1), lib.eye(2)).shape",
        [2, 2], [2, 2, 2]),
    "`t.split(2)`": (
        "t = lib.ones(6); [[len(part) for part in t.split(by)] for by in (2, [1, 5])]",
        [[2, 2, 2], [1, 5]], [[3, 3], [1, 4, 1]]),
    "`t.var()`": ("T([1., 3.]).var()", 2, 1),
    "`t.std()`": ("T([0., 0., 0., 4.]).std() ** 2", 4, 3),
    "`t.repeat(2, 1)`": ("T([[1, 2]]).repeat(2, 1)", [[1, 2], [1, 2]], [[1, 1, 2, 2]]),
    "`pad(t, (1, 0))`": (
        "(getattr(F, 'pad', None) or lib.pad)(T([[5]]), (1, 0))",
        [[0, 5]], [[0, 0], [0, 5]]),
    "`t.max(1)`, `t.min(1)`": (
        "t = T([[3, 4]]); t.max(1), t.min(1)", [[[4], [1]], [[3], [0]]], [[4], [3]]),
    "`t.sum(())`": ("T([1, 2]).sum(())", 3, [1, 2]),
    "`equal(a, b)`": ("lib.equal(T([1]), T([1, 1]))", False, [True, True]),
    "`t[0, :, [1, 2]]`": (
        "t = lib.ones(2, 3, 4); t[0, :, [1, 2]].shape, t[0][:, [1, 2]].shape",
        [[3, 2], [3, 2]], [[2, 3], [3, 2]]),
    "`t[[rows, columns]]`": ("lib.ones(3, 3)[[[0, 1], [1, 2]]].shape", [2], [2, 2, 3]),
    "A uint8 index": ("T([5, 6])[T(np.uint8([1, 0]))]", [5], [6, 5]),
    "`Tensor([1, 2])`, `Tensor(3)`": (
        "dtype(lib.Tensor([1, 2])), lib.Tensor(3).shape", ["float32", [3]], ["int64", []]),
    "Division, `exp`, `log` and the like, of integers or booleans": (
        "ts = [T(np.ones(1, kind)) for kind in (bool, 'uint8', 'int64')]; "
        "{dtype(y) for t in ts for y in (t / 2, t.exp(), t.log(), t.sqrt(), t.sigmoid())}",
        {"float32"}, {"float64"}),
    "A uint8 or int32 tensor plus a Python integer": (
        "T(np.uint8([255])) + 1, dtype(T(np.int32([1])) + 1)", [[0], "int32"], [[256], "int64"]),
    "A float32 tensor times a float64 scalar tensor": (
        "dtype(lib.ones(2) * T(np.float64(2)))", "float32", "float64"),
    "A float32 tensor times a float64 array": (
        "dtype(lib.ones(2) * np.ones(2))", "float64", "float32"),
    "`t.data`, `t.grad`": (
        "p = leaf([[1., 2.]]); p.sum().backward(); "
        "p.data.transpose(0, 1).shape, p.grad.transpose(0, 1).shape",
        [[2, 1], [2, 1]], [[1, 2], [1, 2]]),
    "`t.numpy()`": ("t = T([1]); t.numpy()[0] = 2; t", [2], [1]),
    '`f"{loss}"`': ("f'{T(1.5)}', f'{T(1.5):.1f}'", ["1.5", "1.5"], ["Tensor(1.5)", "1.5"]),
    "Slices, `detach()`, `nn.Parameter(t)`": (
        "t = T([1.]); kin = t[:1], t.detach(), nn.Parameter(t); t.data[0] = 2; kin",
        [[2]] * 3, [[1]] * 3),
    "`t += v`": ("t = u = T([1]); t += 1; row, = t; row += 1; t, u", [[3], [3]], [[2], [1]]),
    "`t.data = v`": (
        "t, v = T([1.]), T(np.float64([2])); t.data = v; v.data[0] = 3; t, dtype(t)",
        [[3], "float64"], [[2], "float32"]),
    "A write to `.data` before `backward()`": (
        "p = leaf([1.]); y = p * p; p.data[0] = 5; y.backward(); p.grad", [10], [2]),
    "`g = t.grad`, kept across a `backward()`": (
        "p = leaf([1.]); p.sum().backward(); g = p.grad; p.sum().backward(); g, p.grad",
        [[2], [2]], [[1], [2]]),
    "`grad`'s fourth argument": (
        "p = leaf(1.); grad(p * p, p, None, True)[0].requires_grad", False, True),
    "`grad` through a tensor with `retain_grad()`": (
        "p = leaf(1.); h = p * 2; h.retain_grad(); grad(h * 3, p); h.grad", 3, None),
    "Ties in `max` or `min` along an axis": (
        "[slope(f, [[1., 1.]]) for f in (lambda x: x.max(1)[0], lambda x: x.min(1)[0])]",
        [[[1, 0]]] * 2, [[[0.5, 0.5]]] * 2),
    "`logsumexp` of nothing but −∞": ("slope(lambda x: x.logsumexp(0), [-inf])", [nan], [0]),
    "`silu` at −∞": ("(getattr(F, 'silu', None) or lib.silu)(T(-inf))", nan, 0),
    "The gradient at a NaN": (
        "fs = lib.relu, lib.max, lambda x: x.maximum(T(0.)), lambda x: x.clip(0, 1), lib.abs; "
        "[slope(f, nan) for f in fs]", [1, 1, 1, 0, 0], [0, 0, 0, 1, nan]),
    "Layers in a plain list or dict": (
        "m = nn.Module(); m.a, m.b = [nn.Linear(1, 1)], {'c': nn.Linear(1, 1)}; "
        "len(list(m.parameters())), len(m.state_dict())", [0, 0], [4, 4]),
    "A plain tensor that `__init__` sets": (
        "init = lambda self: (nn.Module.__init__(self), setattr(self, 'mask', T(1.)))[0]; "
        "m = type('M', (nn.Module,), {'__init__': init, '__module__': 'mine'})().double(); "
        "list(m.state_dict()), dtype(m.mask)", [[], "float32"], [["mask"], "float64"]),
    "The order of `parameters()`": (
        "m = nn.Module(); m.a = nn.Linear(1, 1, False); m.w = nn.Parameter(T(1.)); "
        "[name for name, _ in m.named_parameters()]", ["w", "a.weight"], ["a.weight", "w"]),
    "A slice of a `Sequential`": (
        "list(nn.Sequential(nn.ReLU(), nn.Linear(1, 1, False))[1:].state_dict())",
        ["1.weight"], ["0.weight"]),
    "`copy.deepcopy` of a parameter": (
        "p = nn.Parameter(T(1.)); p.backward(); copy.deepcopy(p).grad", None, 1),
    "`state_dict()`, an optimiser's too": (
        "m = nn.LayerNorm(1); m.bias.grad = T([1.]); o = optim.SGD([m.bias], 1, 0.5); o.step(); "
        "weights, state = m.state_dict(), o.state_dict(); o.step(); "
        "weights['bias'], state['state'][0]['momentum_buffer']", [[-2.5], [1.5]], [[-1], [1]]),
    "`manual_seed(n)`": ("lib.manual_seed(0); round(lib.rand(1).item(), 2)", 0.5, 0.85),
    "Forked processes that set no seed": (
        "draw = lambda: lib.rand(1).item(); forked(draw) == forked(draw)", True, False),
    "An LSTM's forget biases": (
        "m = nn.LSTM(1, 2); total = (m.bias_ih_l0 + m.bias_hh_l0).detach().numpy(); "
        "np.allclose(total[2:4], 1)", False, True),
    "`layer.modules()`": ("len(list(nn.GRU(1, 1).modules())) > 1", False, True),
    "`pad_sequence`": ("pad([T([5, 6]), T([7])])", [[5, 7], [6, 0]], [[[5, 7], [6, 0]], [2, 1]]),
    "Padding or sequences that the first sequence's dtype cannot hold": (
        "batches = pad([T([True, True]), T([True])], True, -1), pad([T([1]), T([1.5])], True); "
        "[batch[0] if isinstance(batch, tuple) else batch for batch in batches]",
        [[[1, 1], [1, 1]], [[1], [1]]], [[[1, 1], [1, -1]], [[1], [1.5]]]),
    "Classes in `cross_entropy`": (
        "F.cross_entropy(T([[[0., 0.], [-200., -200.]]]), T([[0, 0]])) > 0", False, True),
    "Every target ignored, or an empty batch, in `cross_entropy`": (
        "[F.cross_entropy(lib.ones(n, 2), T(np.full(n, -100))) for n in (1, 0)]",
        [nan, nan], [0, 0]),
    "NaN logits at an ignored target; a logit of −∞ with probability 0": (
        "slope(lambda x: F.cross_entropy(x, T([0, -100])), [[0.], [nan]]), "
        "F.cross_entropy(T([[0., -inf]]), T([[1., 0.]]))", [[[0], [nan]], nan], [[[0], [0]], 0]),
    "`one_hot`": ("dtype(F.one_hot(T([0]), 2))", "int64", "float32"),
    "A parameter frozen after `backward()`": (
        "p = leaf(1.); p.backward(); p.requires_grad = False; optim.SGD([p], 1).step(); p", 0, 1),
    "A parameter listed twice": (
        "p = leaf(1.); p.backward(); optim.SGD([p, p], 1).step(); "
        "p, round(float(clip([p, p], 9)) ** 2)", [-1, 2], [0, 1]),
    "`clip_grad_norm_`": (
        "p = leaf(1.); p.grad = T(1e-6); norm = clip([p], 5e-7); "
        "isinstance(norm, float), round(float(p.grad) * 1e8)", [False, 25], [True, 50]),
    "Clipping float32 gradients whose norm is above about 2e19": (
        "p, q = leaf([1., 1.]), leaf([1., 1.]); p.grad, q.grad = T([1.8e19, 0]), T([2e19, 0]); "
        "clip([p], 1), clip([q], 1); [round(float(each.grad[0]), 3) for each in (p, q)]",
        [1, 0], [1, 1]),
}
# fmt: on


def forked(function):
    """What `function()` gives in a forked process."""
    if "fork" not in multiprocessing.get_all_start_methods():
        pytest.skip("this system cannot fork")
    context = multiprocessing.get_context("fork")
    result = context.Value("d", nan)
    child = context.Process(target=lambda: setattr(result, "value", function()))
    child.start()
    child.join()
    assert child.exitcode == 0
    return result.value


def names(lib):
    def leaf(values):
        return lib.tensor(values, requires_grad=True)

    def slope(function, at):
        x = leaf(at)
        function(x).sum().backward()
        return x.grad

    return {
        "lib": lib,
        "nn": lib.nn,
        "F": lib.nn.functional,
        "optim": lib.optim,
        "T": lib.tensor,
        "grad": mg.grad if lib is mg else lib.autograd.grad,
        "pad": (mg.nn.utils if lib is mg else lib.nn.utils.rnn).pad_sequence,
        "clip": lib.nn.utils.clip_grad_norm_,
        "dtype": lambda t: str(t.dtype).removeprefix("torch."),
        "leaf": leaf,
        "slope": slope,
        "forked": forked,
        "copy": copy,
        "np": np,
        "inf": inf,
        "nan": nan,
    }


def plain(value):
    """`value` in Python's lists and numbers, with NaN as a word that equals itself."""
    if isinstance(value, mg.Tensor):
        value = value.numpy()
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    return "NaN" if value != value else value


def run(program, lib):
    statements, _, expression = program.rpartition("; ")
    namespace = names(lib)
    lib.manual_seed(0)
    exec(statements, namespace)
    return plain(eval(expression, namespace))


def test_every_marked_row_has_a_program():
    rows = re.findall(r"^\| ⚠ (.+?) \|", PAGE.read_text(encoding="utf-8"), re.MULTILINE)
    assert rows == list(DIFFERENCES)


@pytest.mark.filterwarnings("ignore")  # PyTorch warns of some of these habits
@pytest.mark.parametrize("row", DIFFERENCES)
def test_a_marked_row_differs_as_it_says(row, torch):
    program, theirs, ours = DIFFERENCES[row]
    assert plain(theirs) != plain(ours)
    assert run(program, torch) == plain(theirs)
    assert run(program, mg) == plain(ours)


@pytest.fixture
def merge(backend):
    """`merge(ways)` is the logsumexp of a list of (batch, places) tensors, for each place."""

    def by_columns(ways):
        places = zip(*(way.split(way.shape[1], 1) for way in ways))
        return mg.stack([mg.logsumexp(mg.concatenate(each, 1), 1) for each in places], 1)

    if backend == "native":  # it reduces only whole rows
        return by_columns
    return lambda ways: mg.logsumexp(mg.stack(ways, 1), 1)


def assert_same_losses_and_gradients(ours, theirs, arrays, dtype, torch):
    """`ours` and `theirs` each give a batch of losses from the tensors of `arrays`."""
    our_inputs = [mg.tensor(each, dtype, requires_grad=True) for each in arrays]
    their_inputs = [torch.tensor(each, requires_grad=True) for each in arrays]
    losses, expected = ours(*our_inputs), theirs(*their_inputs)
    losses.sum().backward()
    expected.sum().backward()
    tolerance = 1e-5 if dtype == "float32" else 1e-11
    pairs = [(our.grad, their.grad) for our, their in zip(our_inputs, their_inputs)]
    for actual, wanted in [(losses.numpy(), expected.detach()), *pairs]:
        assert actual.dtype == dtype
        assert np.isfinite(actual).all()
        np.testing.assert_allclose(actual, wanted.numpy(), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("lengths", [None, [6, 1, 4]])
def test_a_crf_with_forbidden_transitions(lengths, dtype, merge, scan, torch, rng):
    """A tag may stay or go to the next, so at first the later ones have no way in at all."""
    emissions, transitions, start = (rng.normal(size=shape) for shape in [(6, 3, 4), (4, 4), 4])
    transitions[np.eye(4) + np.eye(4, k=1) == 0] = -inf
    start[1:] = -inf

    def ours(emissions, transitions, start):
        def step(emission, alpha):
            alpha = merge([alpha[:, i : i + 1] + transitions[i] for i in range(4)]) + emission
            return alpha, alpha

        _, alpha = scan(step, emissions, start + mg.zeros(3, 4, dtype=dtype), lengths)
        return mg.logsumexp(alpha, 1)

    def theirs(emissions, transitions, start):
        transitions, start = transitions.clamp(min=-1e4), start.clamp(min=-1e4)  # -inf gives NaN
        totals = []
        for row, length in enumerate(lengths or [6] * 3):
            alpha = start
            for emission in emissions[:length, row]:
                alpha = torch.logsumexp(alpha[:, None] + transitions, 0) + emission
            totals.append(torch.logsumexp(alpha, 0))
        return torch.stack(totals)

    assert_same_losses_and_gradients(ours, theirs, [emissions, transitions, start], dtype, torch)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("lengths", [None, [8, 5, 2, 3]])
def test_ctc(lengths, dtype, merge, scan, torch, rng):
    """The targets are a plain one, one with repeats, a short one and an empty one."""
    targets, sizes = np.array([[1, 2, 3], [2, 2, 2], [3, 0, 0], [0, 0, 0]]), np.array([3, 3, 1, 0])
    labels = np.zeros((4, 7), int)  # with a blank, 0, around each
    labels[:, 1::2] = targets
    may_skip = (labels != 0) & (labels != np.roll(labels, 2, 1))
    rows, places = np.arange(4)[:, None], np.arange(7)
    is_end = (places == 2 * sizes[:, None]) | (places == 2 * sizes[:, None] - 1)

    def ours(logits):
        def step(emission, alpha):
            padded = mg.concatenate([np.full((4, 2), -inf), alpha], 1)
            ways = [alpha, padded[:, 1:-1], mg.where(may_skip, padded[:, :-2], -inf)]
            alpha = merge(ways) + emission
            return alpha, alpha

        start = mg.tensor(np.tile(np.where(places == 0, 0, -inf), (4, 1)), dtype)
        _, alpha = scan(step, logits.log_softmax(2)[:, rows, labels], start, lengths)
        return -mg.logsumexp(mg.where(is_end, alpha, -inf), 1)

    def theirs(logits):
        arguments = map(torch.tensor, [targets, lengths or [8] * 4, sizes])
        return torch.nn.functional.ctc_loss(logits.log_softmax(2), *arguments, reduction="none")

    assert_same_losses_and_gradients(ours, theirs, [rng.normal(size=(8, 4, 4))], dtype, torch)
