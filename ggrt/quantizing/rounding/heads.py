"""Rounding of queries and keys, in which errors also pass from row to row within a head.

Errors E in a head's rows cost `trace(E.T @ G @ E @ H)`, where H has the moments of the input, and G those of
the gradient of the result. A head's queries matter mostly along a few directions, as its keys do, so G is far
from diagonal, and later rows can cancel most of what earlier ones miss.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggrt.cpu.decoding import decode_rows
from ggrt.formats.blocks import TensorType
from ggrt.quantizing.encoders import Encoded
from ggrt.quantizing.rounding.factoring import Factored, shares_and_costs, upper_factor, upper_inverse
from ggrt.quantizing.rounding.sweep import encode_calibrated

_TURNS = 16  # in which a head's rows are rounded. Those of one turn cannot make up for each other.


class Heads(NamedTuple):
    """The gradient's moments for some heads that lie side by side, factored."""

    order: NDArray[np.int64]  # (heads, size): each head's rows, as they are visited
    shares: NDArray[np.float32]  # (heads, size, size): at [i, j], the share of row i's miss that j takes

    def some(self, heads: slice) -> "Heads":
        return Heads(self.order[heads], self.shares[heads])


def factor_heads(sums: NDArray[np.float64], tokens: int) -> Heads:
    """Factor `sums`, which for each head is the sum of g gᵀ over some tokens."""
    count, size, _ = sums.shape
    seen, doubt = sums.diagonal(axis1=1, axis2=2), math.sqrt(size / tokens)
    typical = seen.mean(axis=1, keepdims=True).clip(min=1e-30)
    # Keys farther off than a chunk reaches are turned by other angles, so the ties are not trusted fully.
    damping = seen * (0.1 + 0.25 * doubt) + typical * (0.05 + 0.25 * doubt)
    moments, order = sums + damping[:, None] * np.eye(size), np.argsort(-seen, kind="stable")
    upper = upper_factor(moments[np.arange(count)[:, None, None], order[:, :, None], order[:, None]])
    shares, _ = shares_and_costs(upper, upper_inverse(upper), _rows_in_turn(size))
    return Heads(order, shares.astype(np.float32))


def encode_heads(weights: NDArray[np.float32], type: TensorType, factored: Factored, heads: Heads) -> Encoded:
    """Quantize the rows of whole heads. The error is that of each row against its target."""
    (count, size), columns = heads.order.shape, weights.shape[1]
    rows = heads.order + size * np.arange(count)[:, None]
    targets, data = weights[rows], np.empty((len(weights), type.row_bytes(columns)), np.uint8)
    error, energy, run = 0.0, 0.0, _rows_in_turn(size)
    for start in range(0, size, run):
        turn, later = slice(start, start + run), slice(start + run, size)
        aims = targets[:, turn].reshape(-1, columns)
        encoded = encode_calibrated(aims, type, factored)
        misses = aims - decode_rows(encoded.data, type, columns, np.arange(len(aims)))
        targets[:, later] += heads.shares[:, turn, later].mT @ misses.reshape(count, run, columns)
        data[rows[:, turn].ravel()] = encoded.data
        error, energy = error + encoded.error, energy + encoded.energy
    return Encoded(data, error, energy)


def _rows_in_turn(size: int) -> int:
    return size // math.gcd(size, _TURNS)
