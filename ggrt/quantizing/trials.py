"""What each type would cost each matrix, in KL divergence, from encoding a sample of its rows."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ggrt.cpu.decoding import decode_rows
from ggrt.formats.blocks import TensorType
from ggrt.quantizing.encoders import encode
from ggrt.quantizing.gradients.sensitivity import INPUT_BLOCKS, Sensitivity
from ggrt.quantizing.importance import Importance
from ggrt.quantizing.matrices import Matrix, checked_rows

# Every type is tried on the same rows, so the sample's luck does not favour one.
_ROWS, _LEAST_ROWS_OF_EXPERT = 128, 16


def damage_of(
    model: Path, matrix: Matrix, types: list[TensorType], sensitivity: Sensitivity, importance: Importance
) -> dict[TensorType, float]:
    """Estimate the KL divergence that each type would cost a matrix.

    A weight's sensitivity is taken as its row's, shared among the columns as the whole expert's is.

    Every expert is tried. One can have nearly all the sensitivity, in a column that even the coarsest type
    gets right, and then it is the others that do the damage.
    """
    damage = {
        kind: float(sensitivity.rounding[INPUT_BLOCKS.index(kind.block_size)]) / 2
        if kind.block_size in INPUT_BLOCKS
        else 0.0
        for kind in types
    }
    count = max(_LEAST_ROWS_OF_EXPERT, _ROWS // matrix.experts)
    for expert in np.flatnonzero(sensitivity.rows.any(axis=1)).tolist():
        tensor, top = matrix.locate(expert)
        rows, shares = _sample(sensitivity.rows[expert].astype(np.float64), count)
        values = checked_rows(model, tensor, top + rows, min(types, key=matrix.size))
        for kind in types:
            if kind is not matrix.type:
                data = encode(values, kind, importance.of(matrix, expert)).data
                errors = decode_rows(data, kind, matrix.columns, np.arange(count)) - values
                damage[kind] += float(shares @ np.square(errors) @ sensitivity.columns[expert]) / 2
    for tensor in matrix.tensors:
        tensor.release_pages()
    return damage


def _sample(weights: NDArray[np.float64], count: int) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """Sample `count` indices, and return them with the share of the total weight that each stands for.

    They lie at even steps through the running total of the weights' roots, so that no few take them all.
    """
    roots = np.sqrt(weights)
    totals = np.cumsum(roots)
    drawn = np.asarray(np.searchsorted(totals, (np.arange(count) + 0.5) / count * totals[-1]))
    return drawn, roots[drawn] / roots[drawn].sum()
