"""Random cells give the explicit graph's values, gradients and history."""

import pytest

from tests.compiler.random_cells import EdgeCell, RandomCell


@pytest.mark.parametrize("seed", range(120))
def test_any_cell_on_numpy(seed):
    RandomCell(seed, wild=True).check("numpy")


@pytest.mark.parametrize("seed", range(1000, 1016))
def test_cells_whose_rows_never_mix_run_native(seed, c_compiler):
    RandomCell(seed, wild=False).check("native")


@pytest.mark.parametrize("seed", range(2000, 2010))
def test_any_cell_on_auto_whether_or_not_it_is_native(seed):
    RandomCell(seed, wild=True).check("auto")


@pytest.mark.parametrize("seed", range(60))
def test_values_at_the_edges_on_numpy(seed):
    EdgeCell(seed, wild=True).check("numpy")


@pytest.mark.parametrize("seed", range(1000, 1008))
def test_values_at_the_edges_in_c(seed, c_compiler):
    EdgeCell(seed, wild=False).check("native")
