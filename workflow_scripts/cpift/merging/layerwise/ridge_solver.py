"""Ridge regression for the update to a weight matrix, with frozen elements constrained to a zero update.

For inputs x, residuals r (target output minus current output) and sample weights w, the update C minimizes Σ w·‖C·x −
r‖² + λ‖C‖². Its normal equations are C·(G + λI) = B, with the Gram matrix G = Σ w·x·xᵀ and the right-hand side B = Σ
w·r·xᵀ. Each row of C is a separate system, restricted to that row's unfrozen elements.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from cpift.models.matmul import matmul_transposed

_CHUNK_ELEMENTS = 1 << 25  # bounds the memory of temporaries: an output head has one row per vocabulary token
_GRAM_BLOCK_SIZE = 256
# Added to the Gram matrix's diagonal, relative to it. With a few very large, correlated input features, fp32 rounding
# could otherwise make the matrix indefinite.
_RELATIVE_RIDGE = 1e-5
_MAX_CG_ITERATIONS = 64
_DIRECT_SOLVE_COST_RATIO = 4  # a row is solved directly if frozen_count³ ≤ this ratio · input_size²


class RidgeProblem:
    """Accumulates the normal equations for an update of shape (`output_size`, `input_size`), and solves them."""

    def __init__(self, output_size: int, input_size: int, device: torch.device) -> None:
        self._gram = torch.zeros(input_size, input_size, device=device)  # only the lower triangle is valid
        self._rhs = torch.zeros(output_size, input_size, device=device)
        self._rows_per_chunk = max(1, _CHUNK_ELEMENTS // input_size)

    @classmethod
    def for_matrix(cls, matrix: Tensor) -> RidgeProblem:
        return cls(matrix.shape[0], matrix.shape[1], matrix.device)

    def add_samples(self, inputs: Tensor, residuals: Tensor, sample_weights: Tensor) -> None:
        """Add samples, one per row of `inputs` and `residuals`, to the Gram matrix and the right-hand side.

        The Gram matrix is computed in fp32, and the product for the right-hand side in the dtype of `residuals`.
        """
        scaled = (inputs * sample_weights.sqrt()[:, None]).T.contiguous()
        for start in range(0, len(self._gram), _GRAM_BLOCK_SIZE):
            stop = start + _GRAM_BLOCK_SIZE
            self._gram[start:stop, :stop] += matmul_transposed(scaled[start:stop], scaled[:stop])
        self._rhs += matmul_transposed(residuals.T, (inputs * sample_weights[:, None]).to(residuals.dtype).T)

    def add_covariance(self, covariance: Tensor, target_delta: Tensor) -> None:
        """Add `covariance` to the Gram matrix, and `target_delta @ covariance` to the right-hand side.

        This is equivalent to adding samples with that uncentered covariance whose residuals are `target_delta @ x`.
        """
        self._gram += covariance
        for rhs, rows in zip(
            self._rhs.split(self._rows_per_chunk), target_delta.split(self._rows_per_chunk), strict=True
        ):
            rhs += matmul_transposed(rows, covariance)

    def add_input_moments(self, moments: RidgeProblem, layers: Iterable[tuple[Tensor, Tensor, Tensor | None]]) -> None:
        """Add the samples whose residuals are P·(p − x) + b + (P − F)·x, for each (P, F, b) of `layers` in turn.

        `moments` has the same samples x, with p − x and then a column of ones as their residuals. b may be None.
        """
        gram, start = moments._build_symmetric_gram(), 0
        self._gram += gram
        for target_matrix, matrix, bias_difference in layers:
            rhs = self._rhs[start : (start := start + len(matrix))]
            rhs += matmul_transposed(target_matrix.contiguous(), moments._rhs[:-1].T)
            rhs += matmul_transposed(target_matrix - matrix, gram)
            if bias_difference is not None:
                rhs.addr_(bias_difference, moments._rhs[-1])

    def _build_symmetric_gram(self) -> Tensor:
        return self._gram.tril() + self._gram.tril(-1).T

    def is_finite(self) -> bool:
        return bool((self._gram.sum() + self._rhs.sum()).isfinite())

    def solve(self, frozen_mask: Tensor, ridge: float, tolerance: float = 1e-2) -> Tensor:
        """Return the update, which is zero where `frozen_mask` is true.

        λ is `ridge` times the median positive diagonal entry of the Gram matrix. `tolerance` applies to the rows that
        are solved by conjugate gradients.
        """
        diagonal = self._gram.diagonal()
        if not diagonal.any():
            return torch.zeros_like(self._rhs)
        median_diagonal = diagonal[diagonal > 0].median()
        system = self._build_symmetric_gram() / median_diagonal
        system.diagonal().mul_(1 + _RELATIVE_RIDGE).add_(ridge)
        inverse_fp64 = torch.cholesky_inverse(torch.linalg.cholesky(system.double()))
        inverse, update = inverse_fp64.float(), torch.empty_like(self._rhs)
        for rows, rhs, mask in zip(
            *(matrix.split(self._rows_per_chunk) for matrix in (update, self._rhs, frozen_mask)), strict=True
        ):
            # Above this many frozen elements, a Cholesky factorization per row costs more than conjugate gradients.
            is_iterative = mask.sum(1) > (_DIRECT_SOLVE_COST_RATIO * len(system) ** 2) ** (1 / 3)
            rows[is_iterative] = _solve_with_conjugate_gradients(
                system, inverse, rhs[is_iterative] / median_diagonal, ~mask[is_iterative], tolerance
            )
            rows[~is_iterative] = _solve_with_lagrange_multipliers(
                inverse_fp64, inverse, rhs[~is_iterative] / median_diagonal, mask[~is_iterative]
            )
        return update


def _solve_with_lagrange_multipliers(inverse_fp64: Tensor, inverse: Tensor, rhs: Tensor, frozen_mask: Tensor) -> Tensor:
    """Solve each row without constraints, then apply Lagrange multipliers that make its frozen elements zero.

    With A the system matrix, u a row's unconstrained solution and F its frozen columns, the multipliers μ solve A⁻¹[F,
    F]·μ = u[F], in float64, and the result is u − μ·A⁻¹[F, :]. Rows with equal |F| are solved in one batch.
    """
    solution, frozen_counts = matmul_transposed(rhs, inverse), frozen_mask.sum(1)
    multipliers = torch.zeros_like(solution)
    for frozen_count in frozen_counts[frozen_counts > 0].unique().tolist():
        for rows in (frozen_counts == frozen_count).nonzero().split(max(1, _CHUNK_ELEMENTS // 8 // frozen_count**2)):
            columns = frozen_mask[rows[:, 0]].nonzero()[:, 1].view(-1, frozen_count)
            cholesky_factors = torch.linalg.cholesky(inverse_fp64[columns[:, :, None], columns[:, None, :]])
            row_multipliers = torch.cholesky_solve(solution[rows, columns, None].double(), cholesky_factors)
            multipliers[rows, columns] = row_multipliers[..., 0].float()
    return solution.sub_(matmul_transposed(multipliers, inverse)).masked_fill_(frozen_mask, 0)


def _solve_with_conjugate_gradients(
    system: Tensor, inverse: Tensor, rhs: Tensor, free_mask: Tensor, tolerance: float
) -> Tensor:
    """Solve x · `system` = `rhs` for each row x, over its `free_mask` elements, by preconditioned conjugate gradients.

    A row stops when its preconditioned residual norm has shrunk by the factor `tolerance`. Rows have different masks,
    so they cannot share a factorization. The preconditioner is `inverse`, the inverse of the unmasked system: it is
    exact for a row with no frozen element, and each frozen element adds at most one iteration.
    """
    solution, active_rows = torch.zeros_like(rhs), torch.arange(len(rhs), device=rhs.device)
    residual = rhs * free_mask
    direction = matmul_transposed(residual, inverse) * free_mask
    squared_norm = torch.linalg.vecdot(residual, direction)
    stop_threshold = squared_norm * tolerance**2
    for _ in range(_MAX_CG_ITERATIONS):
        is_active = squared_norm > stop_threshold
        if not is_active.any():
            break
        active_rows, free_mask, residual, direction, squared_norm, stop_threshold = (
            values[is_active] for values in (active_rows, free_mask, residual, direction, squared_norm, stop_threshold)
        )
        system_direction = matmul_transposed(direction, system) * free_mask
        step_size = (squared_norm / torch.linalg.vecdot(direction, system_direction))[:, None]
        solution[active_rows] += step_size * direction
        residual = residual - step_size * system_direction
        preconditioned = matmul_transposed(residual, inverse) * free_mask
        squared_norm, previous_squared_norm = torch.linalg.vecdot(residual, preconditioned), squared_norm
        direction = preconditioned + (squared_norm / previous_squared_norm)[:, None] * direction
    return solution
