"""From the second moments of a matrix's input to the order of rounding, and where each error goes.

A row of errors e costs `e @ moments @ e`. Once some columns are rounded, the others have targets that make up
best for those errors, and a remaining cost for missing them. A Cholesky factor gives both.

Errors are passed on at three levels: between panels by BLAS, and by the kernel between a panel's spans and
between a span's columns. Only the last depends on the type.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

PANEL, SPAN = 256, 32  # columns. They are the two sizes of blocks, so no block straddles either.
_PRIOR_TOKENS_PER_COLUMN = 0.5


class Factored(NamedTuple):
    """One input's moments, regularised. It serves every type, and every matrix that reads the input."""

    importance: NDArray[np.float32]  # (columns,): their diagonal, with a mean of 1
    order: NDArray[np.int64]  # the columns as they are visited: whole spans, and whole panels if all are full
    # (columns, columns), in that order. At [i, j] is the share of column i's error that j's target takes.
    # Between panels the error is counted from the weight, and between a panel's spans from the target.
    shares: NDArray[np.float32]
    costs: NDArray[np.float64]  # (spans, SPAN, SPAN): the moments that price a miss of each span's targets


def factoring_bytes(columns: int) -> int:
    """Return the most memory that `factor_moments` takes, with its result and without its arguments."""
    return 4 * columns * (columns + 6 * PANEL)


def factor_moments(
    sums: NDArray[np.float32], tokens: float, prior: NDArray[np.float32] | None = None
) -> Factored:
    """Factor `sums`, the sum of x xᵀ over some tokens. `prior` is the mean of x xᵀ to expect without them."""
    moments = _Regularised(sums, tokens, prior)
    columns = len(sums)
    if columns % SPAN:  # no block type fits such rows
        return Factored(
            moments.diagonal, np.arange(0), np.empty((0, 0), np.float32), np.empty((0, SPAN, SPAN))
        )
    order = order_by(moments.diagonal, [SPAN] if columns % PANEL else [PANEL, SPAN])
    panels = [slice(start, min(start + PANEL, columns)) for start in range(0, columns, PANEL)]
    upper, costs = np.zeros((columns, columns), np.float32), np.empty((columns // SPAN, SPAN, SPAN))
    # Cholesky by panels, from the last. NumPy's own would hold the whole in float64, three times over.
    for panel in reversed(panels):
        start, stop = panel.start, panel.stop
        left = moments.among(order[:stop], order[panel])
        left -= upper[:stop, stop:] @ upper[panel, stop:].T
        upper[panel, panel] = own = upper_factor(left[panel].astype(np.float64))
        upper[:start, panel] = left[:start] @ np.linalg.inv(own).T.astype(np.float32)
    for panel in panels:
        own = upper[panel, panel].astype(np.float64)
        inverse, spans = np.linalg.inv(own), diagonal_blocks(own, SPAN)
        upper[: panel.start, panel] = upper[: panel.start, panel] @ inverse.astype(np.float32)
        upper[panel, panel] = -(spans @ inverse.reshape(len(spans), SPAN, -1)).reshape(own.shape)
        costs[panel.start // SPAN : panel.stop // SPAN] = spans @ spans.mT
    return Factored(moments.diagonal, order, upper, costs)


class _Regularised:
    """Moments with their prior added, and their diagonal raised. It makes no copy of the whole.

    Errors are steered into the directions that the text seems to leave unused. The fewer tokens there are for
    each column, the more of those are only chance, and another text does use them.
    """

    def __init__(self, sums: NDArray[np.float32], tokens: float, prior: NDArray[np.float32] | None) -> None:
        self._terms = [(sums, 1.0)]
        if prior is not None:
            borrowed = _PRIOR_TOKENS_PER_COLUMN * len(sums)
            self._terms.append((prior, borrowed))
            tokens += borrowed
        seen = sum(weight * moments.diagonal().astype(np.float64) for moments, weight in self._terms)
        # Not the mean, which a few massive activations can raise a thousandfold.
        typical = max(float(np.median(seen)), 1e-6 * float(np.mean(seen)), 1e-20)
        doubt = math.sqrt(len(sums) / max(tokens, 1))
        diagonal = np.asarray(seen * (1.01 + 0.25 * doubt) + typical * (0.05 + 0.6 * doubt))
        self._level = float(diagonal.mean())
        self.diagonal: NDArray[np.float32] = (diagonal / self._level).astype(np.float32)

    def among(self, rows: NDArray[np.int64], columns: NDArray[np.int64]) -> NDArray[np.float32]:
        """Gather the moments of `rows` with `columns`, which are whole spans, and the last of `rows`."""
        result = np.zeros((len(rows), len(columns)), np.float32)
        for moments, weight in self._terms:
            spans = moments.reshape(len(moments), -1, SPAN)[rows[:, None], columns[::SPAN] // SPAN]
            result += spans.reshape(result.shape) * np.float32(weight / self._level)
        np.fill_diagonal(result[-len(columns) :], self.diagonal[columns])
        return result


def order_by(importance: NDArray[np.floating], sizes: list[int]) -> NDArray[np.int64]:
    """Order the last axis by falling importance, but keep together runs of each of `sizes`, which nest."""
    keys = [
        np.repeat(key, size, axis=-1)
        for size in sizes
        for totals in [importance.reshape(*importance.shape[:-1], -1, size).sum(axis=-1)]
        for key in (-totals, np.broadcast_to(np.arange(totals.shape[-1]), totals.shape))
    ]
    return np.lexsort(keys[::-1]).astype(np.int64)


def upper_factor(moments: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the upper triangular U for which `U @ U.T` is `moments`, or one for each of a stack."""
    return np.linalg.cholesky(moments[..., ::-1, ::-1])[..., ::-1, ::-1].astype(np.float64)


def diagonal_blocks(matrices: NDArray[np.float64], size: int) -> NDArray[np.float64]:
    """Cut (..., n, n) to its (..., n / size, size, size) blocks along the diagonal."""
    count = matrices.shape[-1] // size
    blocks = matrices.reshape(*matrices.shape[:-2], count, size, count, size)
    return np.ascontiguousarray(np.einsum("...aiaj->...aij", blocks))
