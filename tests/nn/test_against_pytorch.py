"""With the same weights, layers and cells give PyTorch's values and gradients."""

import numpy as np
import pytest

from minigrad import nn
from tests.autograd.checking import assert_close, leaf, members
from tests.nn.models import HIDDEN, INPUTS, STEPS, as_state, random_states

KINDS = [("RNN", {}), ("RNN", {"nonlinearity": "relu"}), ("LSTM", {}), ("GRU", {})]
each_kind = pytest.mark.parametrize(("name", "options"), KINDS, ids=["tanh", "relu", "lstm", "gru"])


@pytest.fixture
def compare(torch, rng):
    """Run `name(*args, **options)` of both libraries on `arrays`, and compare everything."""

    def compare(name, args, options, arrays, run, run_theirs=None, prepare=lambda module: module):
        ours = prepare(getattr(nn, name)(*args, **options, dtype=np.float64))
        theirs = getattr(torch.nn, name)(*args, **options, dtype=torch.float64)
        assert list(ours.state_dict()) == list(theirs.state_dict())
        weights = {key: rng.normal(size=each.shape) / 2 for key, each in ours.state_dict().items()}
        ours.load_state_dict(weights)
        theirs.load_state_dict({key: torch.tensor(each) for key, each in weights.items()})

        our_inputs = [leaf(each) for each in arrays]
        their_inputs = [torch.tensor(each, requires_grad=True) for each in arrays]
        our_results = run(ours, *our_inputs)
        their_results = (run_theirs or run)(theirs, *their_inputs)
        for a, b in zip(our_results, their_results, strict=True):
            assert_close(a, b.detach().numpy())

        seeds = [rng.normal(size=each.shape) for each in our_results]
        sum((a * seed).sum() for a, seed in zip(our_results, seeds)).backward()
        sum((b * torch.tensor(seed)).sum() for b, seed in zip(their_results, seeds)).backward()
        for a, b in zip([*our_inputs, *ours.parameters()], [*their_inputs, *theirs.parameters()]):
            assert_close(a.grad, b.grad.numpy())

    return compare


def run_layer(layer, x, *state, **options):
    outputs, final = layer(x, as_state(state) if state else None, **options)
    return [outputs, *members(final)]


@each_kind
@pytest.mark.parametrize("lengths", [None, [2, STEPS, 1]], ids=["full", "ragged"])
@pytest.mark.parametrize("bias", [True, False], ids=["bias", "no_bias"])
@pytest.mark.parametrize("batch_first", [False, True], ids=["time_first", "batch_first"])
@pytest.mark.parametrize("bidirectional", [False, True], ids=["one_way", "both_ways"])
@pytest.mark.parametrize("num_layers", [1, 2])
def test_layers(
    name,
    options,
    num_layers,
    bidirectional,
    batch_first,
    bias,
    lengths,
    torch,
    compare,
    on_backend,
    rng,
):
    def packed(layer, x, *state):
        utils = torch.nn.utils.rnn
        x = utils.pack_padded_sequence(x, lengths, batch_first, enforce_sorted=False)
        outputs, *final = run_layer(layer, x, *state)
        return [utils.pad_packed_sequence(outputs, batch_first)[0], *final]

    args = INPUTS, HIDDEN, num_layers
    options = {**options, "bidirectional": bidirectional, "batch_first": batch_first, "bias": bias}
    x = rng.normal(size=(3, STEPS, INPUTS) if batch_first else (STEPS, 3, INPUTS))
    states = random_states(getattr(nn, name)(*args, **options), rng, batch=3)
    compare(
        name,
        args,
        options,
        [x, *states],
        lambda *inputs: run_layer(*inputs, lengths=lengths),
        packed if lengths else run_layer,
        on_backend,
    )


@each_kind
@pytest.mark.parametrize("given_state", [False, True])
def test_unbatched_layers(name, options, given_state, compare, on_backend, rng):
    options = {**options, "bidirectional": True, "batch_first": True}
    states = rng.normal(size=(given_state * (2 if name == "LSTM" else 1), 4, HIDDEN))
    arrays = [rng.normal(size=(STEPS, INPUTS)), *states]
    compare(name, (INPUTS, HIDDEN, 2), options, arrays, run_layer, prepare=on_backend)


@each_kind
@pytest.mark.parametrize("batch", [(), (2,)], ids=["unbatched", "batched"])
@pytest.mark.parametrize("given_state", [False, True])
def test_cells(name, options, batch, given_state, compare, rng):
    def run(cell, x, *state):
        return members(cell(x, as_state(state) if state else None))

    states = rng.normal(size=(given_state * (2 if name == "LSTM" else 1), *batch, HIDDEN))
    compare(
        f"{name}Cell", (INPUTS, HIDDEN), options, [rng.normal(size=(*batch, INPUTS)), *states], run
    )


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("Linear", (3, 5)),
        ("Linear", (3, 5, False)),
        ("LayerNorm", (3,)),
        ("LayerNorm", ((2, 3), 0.1)),
        ("LayerNorm", (3, 1e-5, False)),
        ("LayerNorm", (3, 1e-5, True, False)),
    ],
)
def test_other_layers(name, args, compare, rng):
    compare(name, args, {}, [rng.normal(size=(4, 2, 3))], lambda layer, x: [layer(x)])


@pytest.mark.parametrize("padding_idx", [None, 1])
def test_embedding(padding_idx, torch, compare):
    ids = np.array([[1, 3], [3, 0]])
    compare(
        "Embedding",
        (4, 3, padding_idx),
        {},
        [],
        lambda layer: [layer(ids)],
        lambda layer: [layer(torch.tensor(ids))],
    )
