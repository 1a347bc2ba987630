"""This module predicts each bucket's sums from its past, for CUPED (Deng et al., 2013).

The past was over before any bucket had an arm, so dividing by its predictions takes out noise and leaves the lift. The
regression is one for both arms. Each bucket is left out of the fit that predicts it, since a heavy user would otherwise
be fitted exactly, and hide their residual.
"""

from typing import NamedTuple

import numpy as np

from longplay.schemas.columns import Floats

_LEAST_PREDICTION = 0.01
"""No prediction is below this share of the mean, so that an arm's sum can be divided by."""
_MOST_LEVERAGE = 1 - 1e-6


class ExpectedSums(NamedTuple):
    """What each bucket's past predicts of a ratio's two sums, each as a multiple of the mean bucket's."""

    earned: Floats
    counts: Floats

    @classmethod
    def alike(cls, buckets: int) -> "ExpectedSums":
        """Returns what is expected with no past."""
        return cls(earned=np.ones(buckets), counts=np.ones(buckets))


def expected_from(past: Floats, earned: Floats, counts: Floats) -> ExpectedSums | None:
    """Returns the predictions, or None if they leave no less noise. `past` has a row for each covariate."""
    if not (earned.sum() > 0 and counts.sum() > 0):
        return None
    covariates = np.vstack([np.ones(len(earned)), *(row / row.std() for row in past if row.std() > 0)])
    solver = np.linalg.pinv(covariates @ covariates.T, rcond=1e-10, hermitian=True) @ covariates
    leverage = np.sum(covariates * solver, axis=0)
    is_alone = leverage > _MOST_LEVERAGE  # no other bucket has some covariate, and so none can predict this one

    def predicted(sums: Floats) -> Floats:
        residuals = sums - (solver @ sums) @ covariates
        left_out = np.where(is_alone, sums.mean(), sums - residuals / np.where(is_alone, 1, 1 - leverage))
        multiples = np.maximum(left_out / sums.mean(), _LEAST_PREDICTION)
        return np.asarray(multiples / multiples.mean())

    expected = ExpectedSums(earned=predicted(earned), counts=predicted(counts))
    noise = earned / earned.mean() - counts / counts.mean()
    noise_left = noise - (expected.earned - expected.counts)
    return expected if noise_left @ noise_left < noise @ noise else None
