"""Random cells give the explicit graph's values, gradients and history."""

import pytest

from tests.cases import enough
from tests.compiler.random_cells import EdgeCell, RandomCell
from tests.compiler.random_tensors import TensorCell

pytestmark = pytest.mark.filterwarnings("ignore:This step runs as written.*a primitive of your own")


@enough(seed=range(10))
@pytest.mark.parametrize("seed", range(30))
def test_any_cell_on_numpy(seed):
    RandomCell(seed, wild=True, own=False).check("numpy")


@pytest.mark.parametrize("seed", range(10))
def test_any_cell_with_users_primitives(seed):
    RandomCell(seed, wild=True).check("numpy")


@enough(seed=[1001])
@pytest.mark.parametrize("seed", range(1000, 1004))
def test_any_cell_without_users_primitives_in_c(seed, c_compiler):
    RandomCell(seed, wild=seed % 4 > 0, own=False).check("native")


@enough(seed=range(4))
@pytest.mark.parametrize("seed", range(12))
def test_values_of_any_rank_on_numpy(seed):
    TensorCell(seed).check("numpy", calls=3)


@enough(seed=[0])
@pytest.mark.parametrize("seed", range(4))
def test_values_of_any_rank_in_c(seed, c_compiler):
    TensorCell(seed).check("native")


@pytest.mark.parametrize("seed", [*range(15), 35])
def test_values_at_the_edges_on_numpy(seed):
    EdgeCell(seed, wild=True).check("numpy")


@enough(seed=[1000])
@pytest.mark.parametrize("seed", range(1000, 1003))
def test_values_at_the_edges_in_c(seed, c_compiler):
    EdgeCell(seed, wild=seed % 2, own=False).check("native")
