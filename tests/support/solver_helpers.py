"""A reference implementation of ridge regression with frozen elements."""

import numpy as np


def solve_reference(inputs, residuals, weights, frozen_mask, ridge):
    """Solve for the update row by row in float64, expressing the ridge penalty as extra samples."""
    scaled, targets = (values.astype(np.float64) * np.sqrt(weights)[:, None] for values in (inputs, residuals))
    gram_diagonal = (scaled**2).sum(0)
    median_diagonal = np.quantile(gram_diagonal[gram_diagonal > 0], 0.5, method="lower")
    design = np.vstack([scaled, np.diag(np.sqrt(ridge * median_diagonal + 1e-5 * gram_diagonal))])
    update = np.zeros(frozen_mask.shape)
    for row, free_mask in enumerate(~frozen_mask):
        update[row, free_mask] = np.linalg.lstsq(design[:, free_mask], np.pad(targets[:, row], (0, len(free_mask))))[0]
    return update
