"""`einsum` against NumPy's, and what it costs."""

import random

import numpy as np
import pytest

import minigrad as mg
from minigrad.autograd.core import topological
from tests.autograd.checking import assert_close, assert_first_order, assert_second_order
from tests.cases import in_c_too
from tests.compiler.comparing import assert_same_scan, variable
from tests.viz.equations.cells import a_problem, bptt_of, cell, engines_gradients


def random_problem(draw):
    """Subscripts and shapes, with repeats, ellipses, and sizes of 0 and 1. Some do not fit."""
    sizes = {letter: draw.choice([0, 1, 2, 2, 3, 3, 3, 4]) for letter in "abZij"}
    terms, shapes = [], []
    for _ in range(draw.randint(1, 4)):
        own = {letter: 1 if draw.random() < 0.15 else size for letter, size in sizes.items()}
        letters = draw.choices("abZij", k=draw.randint(0, 3))
        shape = [own[letter] + (draw.random() < 0.02) for letter in letters]
        if draw.random() < 0.3:
            at = draw.randint(0, len(letters))
            letters.insert(at, "...")
            shape[at:at] = draw.choice([(), (3,), (1,), (2, 3), (2, 1)])
        terms.append(letters)
        shapes.append(shape)
    used = sorted({letter for term in terms for letter in term})
    output = " -> " + "".join(draw.sample(used, draw.randint(0, len(used))))
    return ",".join(map("".join, terms)) + draw.choice(["", output, output]), shapes


def test_random_subscripts_give_what_numpy_does_or_both_refuse(rng):
    draw, worked = random.Random(0), 0
    for _ in range(1500):
        subscripts, shapes = random_problem(draw)
        dtype = draw.choice(["float64", "float32", "int8", "bool"])
        arrays = [rng.integers(0, 3, shape).astype(dtype) for shape in shapes]
        try:
            expected = np.einsum(subscripts, *arrays)
        except ValueError:
            with pytest.raises(ValueError, match=r"einsum\("):
                mg.einsum(subscripts, *arrays)
            continue
        for operands in (arrays, map(mg.tensor, arrays)):
            result = np.asarray(mg.einsum(subscripts, *operands))
            np.testing.assert_array_equal(result, expected, f"{subscripts} {shapes}", strict=True)
        worked += 1
    assert 1000 < worked < 1500


FORMS = [
    ("bij,bj->bi", [(2, 3, 2), (2, 2)]),
    ("bi,bj->bij", [(2, 3), (2, 2)]),
    ("bi,ijk,bj->bk", [(2, 3), (3, 2, 2), (2, 2)]),
    ("...hi,hij->...hj", [(2, 2, 3), (2, 3, 2)]),
    ("iji,j", [(2, 3, 2), (3,)]),
    ("ij,ij->j", [(1, 3), (2, 1)]),
]


@pytest.mark.parametrize(("subscripts", "shapes"), FORMS)
def test_derivatives(subscripts, shapes, rng):
    arrays = [rng.uniform(-1, 1, shape) for shape in shapes]
    assert_first_order(lambda *operands: mg.einsum(subscripts, *operands), *arrays)
    assert_second_order(lambda *operands: mg.einsum(subscripts, *operands), *arrays)


@in_c_too(subscripts=["bij,bj->bi"])
@pytest.mark.parametrize("backend", ["numpy", "auto"])
@pytest.mark.parametrize(("subscripts", "shapes"), FORMS)
def test_in_a_compiled_step(subscripts, shapes, backend, rng):
    weights = [variable(rng, *shape) for shape in shapes[1:]]

    def step(x, h):
        y = mg.einsum(subscripts, x * h, *(each * h for each in weights))
        return (y, mg.einsum(subscripts, x, *weights)), mg.sin(h + y.sum())

    assert_same_scan(step, variable(rng, 3, *shapes[0]), variable(rng), backend, weights)


def test_a_matrix_memory_has_equations():
    def step(self, x, y, S):
        k, v = mg.einsum("bi,ij->bj", x, self.K), mg.einsum("ji,bi->bj", self.V, x)
        S = S + mg.einsum("bi,bj->bij", v - mg.einsum("bij,bj->bi", S, k), k)
        return mg.tanh(mg.einsum("bij,bj,bi->bi", S, k, y)), S

    memory = cell(step, ("y", "S"), [(4,), (4, 2)], K=(3, 2), V=(4, 3))
    problem = a_problem(memory)
    grads = bptt_of(memory)(memory.state_dict(), *problem)
    for name, expected in engines_gradients(memory, *problem).items():
        assert_close(grads[name], expected)


@pytest.mark.parametrize(
    "subscripts", ["ij,jk->ik", "ij,kl,jk->il", "i,j,ij->", "bi,bj,ij->b", "ij,kl->", "bij,bjk"]
)
def test_nothing_larger_than_an_operand_is_built(subscripts):
    terms = subscripts.partition("->")[0].split(",")
    operands = [mg.ones(*[10] * len(term), requires_grad=True) for term in terms]
    nodes = topological(mg.einsum(subscripts, *operands).node)
    assert max(node.value.size for node in nodes) == max(each.size for each in operands)


def test_all_operands_take_the_float_tensors_dtype_first():
    mask = np.ones((2, 2), bool)
    result = mg.einsum("ij,jk,kl->il", mask, mg.tensor(mask), mg.ones(2, 9))
    assert result.dtype == np.float32
    assert_close(result, np.full((2, 9), 4))


@pytest.mark.parametrize(
    ("subscripts", "message"),
    [
        ("ij", r"names 1 operand\(s\) and got 2"),
        ("i,jk", "'i' does not fit shape"),
        ("ij,jk", "'j' need one size"),
        ("i1,jk", "with letters"),
        ("ij,kl->m", "'m' must occur once"),
        ("ij,kl->ii", "'i' must occur once"),
        ("...j,kj->k", "in the output too"),
    ],
)
def test_bad_subscripts_are_explained(subscripts, message):
    with pytest.raises(ValueError, match=message):
        mg.einsum(subscripts, mg.ones(2, 3), mg.ones(2, 3))
