"""Steps that draw from minigrad's generator get the explicit graph's numbers."""

import pytest

import minigrad as mg
from minigrad import nn
from minigrad.compiler import running
from tests.cases import in_c_too
from tests.compiler.comparing import (
    assert_agree,
    assert_same,
    history_of,
    variable,
    weighted_sum,
)

drop, locked = nn.Dropout(0.4), nn.LockedDropout(0.4)


def everything(x, h):
    """Zoneout, noise and both kinds of dropout. One draw is not used, and must be made as well."""
    new = mg.tanh(drop(x) + locked(h) + mg.randn(h.shape, dtype=h.dtype).named("noise"))
    mg.rand(2)
    h = mg.where(mg.rand(h.shape) < 0.3, h, new)
    return drop(h), h


def seeded(step, xs, h, **options):
    def run(backend):
        mg.manual_seed(5)
        ys, last = mg.scan(step, xs, h, backend=backend, **options)
        return ys, last + mg.rand(h.shape)  # and the generator's next numbers

    return run


@in_c_too(options=[{}])
@pytest.mark.parametrize("options", [{}, {"reverse": True, "lengths": [40, 3]}], ids=str)
@pytest.mark.parametrize("in_segments", [False, True])
def test_dropout_zoneout_and_noise(options, in_segments, compiled, rng, monkeypatch):
    for limit in ("SAVING_LIMIT", "SEGMENT_BYTES") if in_segments else ():
        monkeypatch.setattr(running, limit, 0)
    xs, h = variable(rng, 40, 2, 3), variable(rng, 2, 3)
    run = seeded(everything, xs, h, **options)
    assert_same(run, compiled, [xs, h])
    assert_agree(lambda backend: history_of(weighted_sum(run(backend))), compiled)


def test_second_derivatives_and_pictures_draw_nothing_again(rng):
    def step(x, h):
        return drop(h), mg.tanh(drop(x) + h * mg.rand(3))

    xs, h = variable(rng, 3, 2, 3), variable(rng, 2, 3)

    def compute(backend):
        loss = weighted_sum(seeded(step, xs, h)(backend))
        (slope,) = mg.grad(loss, xs, create_graph=True)
        pictures.append(mg.draw(loss, view="ops").digraph.source)
        return {"second": mg.grad((slope * slope).sum(), xs)[0].numpy(), "next": mg.rand(3).numpy()}

    pictures = []
    assert_agree(compute, "numpy")
    assert pictures[0] == pictures[1]


def test_a_step_that_runs_as_written_draws_once_for_each(rng):
    def step(x, h):
        log.append(0)
        return everything(x, h)

    log, xs, h = [], variable(rng, 6, 2, 3), variable(rng, 2, 3)
    with pytest.warns(UserWarning, match="runs as written"):
        assert_same(seeded(step, xs, h), "auto", [xs, h])


def test_a_first_step_of_another_dtype_draws_once(rng):
    xs = variable(rng, 4, 2, 3)
    assert_same(seeded(everything, xs, mg.zeros(2, 3)), "numpy", [xs])


@in_c_too(options=[(3, False)])
@pytest.mark.parametrize("options", [(1,), (3, True), (3, False)], ids=str)
def test_multinomial_takes_turns_with_other_draws(options, compiled, rng):
    def step(x, h):
        h = drop(x) + h
        return drop(h), h + mg.multinomial(mg.softmax(h, -1), *options)

    for batch in (2, 4):
        xs, h = variable(rng, 5, batch, 3), variable(rng, batch, 3)
        run = seeded(step, xs, h)
        assert_same(run, compiled, [xs, h])
        assert_agree(lambda backend, run=run: history_of(weighted_sum(run(backend))), compiled)


def test_equations_refuse_noise():
    class Noisy(nn.Cell):
        def forward(self, x, h):
            return h + x + mg.randn(h.shape)

    with pytest.raises(ValueError, match="random numbers"):
        mg.equations(Noisy(2, 2))
