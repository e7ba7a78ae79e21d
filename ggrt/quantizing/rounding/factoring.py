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
_PRIOR_TOKENS_PER_COLUMN = 1
# A column is massive if it outweighs this many whole rows of typical ones. Attention's inputs have columns
# that outweigh ten, and whose errors are well worth passing on.
_MASSIVE_ROWS = 64


class Factored(NamedTuple):
    """One input's moments, regularised. It serves every type, and every matrix that reads the input."""

    importance: NDArray[np.float32]  # (columns,): their diagonal, with a mean of 1
    order: NDArray[np.int64]  # the columns as they are visited: whole spans, and whole panels if all are full
    # (columns, columns), in that order. At [i, j > i] is the share of column i's error that j's target takes.
    # Between panels the error is counted from the weight, and between a panel's spans from the target.
    shares: NDArray[np.float32]
    costs: NDArray[np.float64]  # (spans, SPAN, SPAN): the moments that price a miss of each span's targets


def factoring_bytes(columns: int) -> int:
    """Return the most memory that `factor_moments` takes, with its result and without its arguments."""
    return 4 * columns * (columns + 8 * PANEL)


def factor_moments(
    sums: NDArray[np.float32], tokens: float, prior: NDArray[np.float32] | None = None
) -> Factored:
    """Factor `sums`, the sum of x xᵀ over some tokens. `prior` is the mean of x xᵀ to expect without them."""
    moments = _Regularised(sums, tokens, prior)
    columns = len(sums)
    if columns % SPAN:  # no block type fits such rows
        return Factored(moments.diagonal, np.arange(0), np.empty(0, np.float32), np.empty(0))
    order = order_by(moments.diagonal, [SPAN] if columns % PANEL else [PANEL, SPAN])
    # Cholesky by panels, from the last. NumPy's own would hold the whole in float64, three times over.
    # The factor's transpose fills the triangle that the shares leave free.
    shares, costs = np.zeros((columns, columns), np.float32), np.empty((columns // SPAN, SPAN, SPAN))
    for start in reversed(range(0, columns, PANEL)):
        stop = min(start + PANEL, columns)
        panel = slice(start, stop)
        left = moments.among(order[panel], order[:stop])
        left -= shares[stop:, panel].T @ shares[stop:, :stop]
        upper = upper_factor(left[:, panel].astype(np.float64))
        inverse = upper_inverse(upper)
        shares[panel, :start] = inverse.astype(np.float32) @ left[:, :start]
        shares[:start, panel] = shares[panel, :start].T @ inverse.astype(np.float32)
        shares[panel, panel], costs[start // SPAN : stop // SPAN] = shares_and_costs(upper, inverse, SPAN)
    return Factored(moments.diagonal, order, shares, costs)


class _Regularised:
    """Moments with their prior added, and their diagonal raised. It makes no copy of the whole.

    Errors are steered into the directions that the text seems to leave unused. The fewer tokens there are for
    each column, the more of those are only chance, and another text does use them.

    To make up for a massive column's error, ordinary weights would have to move without bound. So its ties to
    them are weakened by its excess. Those between equally massive columns stay.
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
        diagonal = np.asarray(seen * (1.01 + 0.25 * doubt) + typical * (0.05 + 1.2 * doubt))
        self._excess = np.sqrt(np.maximum(seen / (_MASSIVE_ROWS * len(sums) * typical), 1)).astype(np.float32)
        self._level = float(diagonal.mean())
        self.diagonal: NDArray[np.float32] = (diagonal / self._level).astype(np.float32)

    def among(self, rows: NDArray[np.int64], columns: NDArray[np.int64]) -> NDArray[np.float32]:
        """Gather the moments of `rows` with `columns`, which are whole spans, and end with `rows`."""
        result = np.zeros((len(rows), len(columns)), np.float32)
        for moments, weight in self._terms:
            spans = moments[rows].reshape(len(rows), -1, SPAN).take(columns[::SPAN] // SPAN, axis=1)
            spans *= weight / self._level
            result += spans.reshape(result.shape)
        if self._excess.max() > 1:
            ratios = self._excess[rows, None] / self._excess[columns]
            result *= np.minimum(ratios, 1 / ratios, out=ratios)
        np.fill_diagonal(result[:, -len(rows) :], self.diagonal[rows])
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


def upper_inverse(upper: NDArray[np.float64]) -> NDArray[np.float64]:
    """Invert upper triangular matrices by halves, which takes a fraction of a general inverse's time."""
    half = upper.shape[-1] // 2
    if half < SPAN:
        return np.linalg.inv(upper).astype(np.float64)
    inverse = np.zeros_like(upper)
    inverse[..., :half, :half] = first = upper_inverse(upper[..., :half, :half])
    inverse[..., half:, half:] = last = upper_inverse(upper[..., half:, half:])
    inverse[..., :half, half:] = -first @ upper[..., :half, half:] @ last
    return inverse


def shares_and_costs(
    upper: NDArray[np.float64], inverse: NDArray[np.float64], run: int
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Say how a factor's columns are rounded, `run` at a time.

    Return the shares of each miss that the targets of later runs take, which are (..., n, n), and the moments
    that price each run's misses, which are (..., n / run, run, run).
    """
    *stack, size, _ = upper.shape
    runs = np.einsum("...aiaj->...aij", upper.reshape(*stack, size // run, run, size // run, run))
    shares = -(runs @ inverse.reshape(*stack, -1, run, size)).reshape(upper.shape)
    run_of = np.arange(size) // run
    return shares * (run_of[:, None] < run_of), runs @ runs.mT
