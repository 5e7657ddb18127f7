"""The ridge solver of calibrated and regression fusion, compared with plain least squares."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cpift.merging.layerwise import ridge_solver
from solver_helpers import solve_reference


@given(st.integers(0, 10**6), st.integers(1, 40), st.integers(1, 12), st.sampled_from([0, 0.1, 0.6, 1]), st.booleans())
def test_solver_matches_float64_least_squares(seed, sample_count, input_size, frozen_fraction, is_chunked):
    generator = np.random.default_rng(seed)
    inputs = (
        generator.normal(size=(sample_count, input_size))
        * 10 ** generator.uniform(-1, 1, input_size)
        * 10.0 ** generator.integers(-4, 4)
    )
    inputs[:, 1:][:, generator.random(input_size - 1) < 0.3] = 0
    residuals, weights = generator.normal(size=(sample_count, 5)), generator.uniform(0.01, 1, sample_count)
    frozen_mask = generator.random((5, input_size)) < frozen_fraction
    with pytest.MonkeyPatch.context() as patch:
        if is_chunked:
            patch.setattr(ridge_solver, "_CHUNK_ELEMENTS", 2 * input_size)
            patch.setattr(ridge_solver, "_GRAM_BLOCK_SIZE", 5)
        problem = ridge_solver.RidgeProblem(5, input_size, torch.device("cpu"))
        for half in np.array_split(np.arange(sample_count), 2):
            problem.add_samples(*(torch.tensor(values[half]).float() for values in (inputs, residuals, weights)))
        # These ratios solve few, some or nearly all rows directly, and the rest by conjugate gradients.
        patch.setattr(ridge_solver, "_DIRECT_SOLVE_COST_RATIO", [0, 0.2, 4][seed % 3])
        update = problem.solve(torch.tensor(frozen_mask), 0.03, tolerance=1e-6).numpy()
    expected = solve_reference(inputs, residuals, weights, frozen_mask, 0.03)
    assert not update[frozen_mask].any()
    np.testing.assert_allclose(update, expected, atol=5e-3 * np.abs(expected).max())


def test_default_tolerance_is_near_optimal_for_ill_conditioned_inputs():
    generator = np.random.default_rng(0)
    inputs = generator.normal(size=(400, 12)) @ generator.normal(size=(12, 96)) + 0.3 * generator.normal(size=(400, 96))
    inputs[:, :2] = 300 * generator.normal(size=(400, 1))
    residuals, frozen_mask = inputs[:, 2:] @ generator.normal(size=(94, 8)), generator.random((8, 96)) < 0.1
    problem = ridge_solver.RidgeProblem(8, 96, torch.device("cpu"))
    problem.add_samples(torch.tensor(inputs).float(), torch.tensor(residuals).float(), torch.ones(400))
    updates = (
        problem.solve(torch.tensor(frozen_mask), 0.03).numpy(),
        solve_reference(inputs, residuals, np.ones(400), frozen_mask, 0.03),
    )
    actual_error, optimal_error = (
        ((inputs @ update.T - residuals) ** 2).sum() / (residuals**2).sum() for update in updates
    )
    assert actual_error < optimal_error + 1e-3


def test_update_is_zero_without_samples():
    assert (
        not ridge_solver.RidgeProblem(2, 3, torch.device("cpu")).solve(torch.zeros(2, 3, dtype=torch.bool), 0.03).any()
    )
