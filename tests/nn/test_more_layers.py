"""`Conv1d`, `RMSNorm` and the plain initialisers, against PyTorch and formulas."""

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from tests.autograd.checking import assert_close, assert_second_order, leaf
from tests.compiler.comparing import assert_same_scan, variable

LAYERS = [
    ("Conv1d", (4, 6, 3), {}, (2, 4, 7)),
    ("Conv1d", (4, 6, (3,), 2, 2, 2, 2), {}, (2, 4, 8)),
    ("Conv1d", (4, 4, 4), {"padding": "same", "groups": 4, "bias": False}, (4, 5)),
    ("Conv1d", (1, 2, 1), {"padding": "valid"}, (0, 1, 3)),
    ("RMSNorm", (4,), {}, (3, 4)),
    ("RMSNorm", ((2, 3), 0.1), {}, (2, 2, 3)),
    ("RMSNorm", (4,), {"elementwise_affine": False}, (4,)),
]
each_layer = pytest.mark.parametrize(("name", "args", "options", "shape"), LAYERS)


@each_layer
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_values_and_gradients_match_pytorch(name, args, options, shape, torch, rng):
    ours, theirs = (getattr(lib, name)(*args, **options).double() for lib in (nn, torch.nn))
    for parameter in ours.parameters():
        nn.init.normal_(parameter)
    theirs.load_state_dict({key: torch.tensor(value) for key, value in ours.state_dict().items()})
    values = rng.normal(size=shape)
    x, their_x = leaf(values), torch.tensor(values, requires_grad=True)
    y, their_y = ours(x), theirs(their_x)
    assert_close(y, their_y.detach().numpy())
    y.sin().sum().backward()
    their_y.sin().sum().backward()
    for mine, other in zip([x, *ours.parameters()], [their_x, *theirs.parameters()], strict=True):
        assert_close(mine.grad, other.grad.numpy())


@each_layer
def test_float32_second_order_and_compiled(name, args, options, shape, rng):
    layer = getattr(nn, name)(*args, **options)
    assert layer(mg.randn(*shape)).dtype == np.float32
    assert_second_order(layer.double(), rng.normal(size=shape))

    def step(x, h):
        y = layer(x + h)
        return y, mg.sin(y.sum())

    assert_same_scan(step, variable(rng, 3, *shape), variable(rng), "numpy", layer.parameters())


def test_rms_norm_runs_on_each_backend(compiled, rng):
    norm = nn.RMSNorm(5, dtype="float64")
    xs, start = variable(rng, 3, 2, 5), variable(rng, 2, 5)
    assert_same_scan(lambda x, h: (norm(x + h),) * 2, xs, start, compiled, [norm.weight])


def test_rms_norms_eps_follows_the_dtype():
    assert_close(nn.RMSNorm(2)([1e-5, 0]), [1e-5 / np.sqrt(5e-11 + 2**-23), 0], 1e-6)


def test_a_convolution_starts_within_one_over_the_root_of_its_fan_in():
    layer = nn.Conv1d(8, 200, 4, groups=2)
    for parameter in layer.parameters():
        assert 0.23 < np.abs(parameter.data).max() <= 0.25
    assert repr(layer) == "Conv1d(8, 200, kernel_size=4, groups=2)"


def test_plain_initialisers():
    p = nn.Parameter(mg.zeros(5000))
    assert nn.init.constant_(p, 2.5) is p and (p.data == 2.5).all()
    assert nn.init.uniform_(p, -1, 3) is p
    assert_close([p.data.min(), p.data.mean(), p.data.max()], [-1, 1, 3], 0.03)
    assert nn.init.normal_(p, 1, 2) is p
    assert_close([p.data.mean(), p.data.std()], [1, 2], 0.03)
    assert p.dtype == np.float32 and p.requires_grad


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.Conv1d(3, 4, 2, groups=2), "groups must divide"),
        (lambda: nn.Conv1d(3, 4, 2, 2, "same"), "stride=1"),
        (lambda: nn.Conv1d(3, 4, 2, padding=(1, 0)), "mg.pad"),
        (lambda: nn.Conv1d(3, 4, 0), "kernel_size"),
        (lambda: nn.Conv1d(3, 4, 2)(mg.ones(9, 2, 3)), "transpose"),
        (lambda: nn.Conv1d(3, 4, 3, dilation=2)(mg.ones(3, 4)), "spans 5 places"),
        (lambda: nn.RMSNorm(3)(mg.ones(3, 4)), r"RMSNorm expects a shape that ends in \(3,\)"),
        (lambda: nn.init.uniform_(mg.ones(2), 1, 0), "a <= b"),
        (lambda: nn.init.normal_(mg.ones(2), 0, -1), "std"),
        (lambda: nn.init.constant_(nn.Linear(2, 2).bias[:1], 0), "slice"),
        (lambda: nn.init.normal_(nn.Linear(2, 2).bias.data), r"not p\.data"),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises(ValueError, match=message):
        call()
