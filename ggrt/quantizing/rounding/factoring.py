"""From the second moments of a matrix's input to the factors that rounding works with."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_DAMPING = 0.05
_PRIOR_TOKENS = 64


class Factored(NamedTuple):
    """One input's moments, regularised. It serves every type, and every matrix that reads the input."""

    importance: NDArray[np.float32]  # (columns,): their diagonal, with a mean of about 1
    upper: NDArray[np.float32]  # (columns, columns): they are upper @ upper.T


def factor_moments(
    sums: NDArray[np.float32], tokens: float, prior: NDArray[np.float32] | None = None
) -> Factored:
    """Factor `sums`, the sum of x xᵀ over some tokens. `prior` is the mean of x xᵀ to expect without them."""
    moments = sums.astype(np.float64) if prior is None else sums + _PRIOR_TOKENS * prior.astype(np.float64)
    moments /= moments.diagonal().mean() or 1.0
    diagonal = moments.diagonal()
    np.fill_diagonal(moments, diagonal + _DAMPING * (diagonal + (np.median(diagonal) or 1.0)))
    upper = np.linalg.cholesky(moments[::-1, ::-1])[::-1, ::-1]
    return Factored(diagonal.astype(np.float32), upper.astype(np.float32))
