"""The sweep along a slab of rows, in which each panel makes up for the errors of those before it."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggrt.formats.blocks import TensorType
from ggrt.quantizing.encoders import ENCODED_TYPES, Encoded, encode
from ggrt.quantizing.encoders.coders import runs_of
from ggrt.quantizing.encoders.launching import emphasis_of, launch
from ggrt.quantizing.rounding.factoring import (
    PANEL,
    SPAN,
    Factored,
    order_by,
    shares_and_costs,
    upper_factor,
    upper_inverse,
)
from ggrt.quantizing.rounding.kernel import PanelArguments, round_panel

_MOST_LANES = 16


def calibrated_slab_rows(columns: int) -> int:
    """Return how many rows to encode at once. BLAS's last bits depend on it, so nothing else may set it."""
    return max(512, (1 << 20) // columns // 64 * 64)


def encode_calibrated(weights: NDArray[np.float32], type: TensorType, factored: Factored) -> Encoded:
    """Quantize (rows, columns) finite weights, for the least error in their products with the input."""
    if not type.quantized:
        return encode(weights, type, factored.importance)
    rows, columns = weights.shape
    # The kernel checks no bounds.
    if type not in ENCODED_TYPES or columns % type.block_size or columns != len(factored.order):
        raise ValueError(
            f"cannot encode {weights.shape} as {type.name} for {len(factored.importance)} inputs"
        )
    weights, turns = np.ascontiguousarray(weights, np.float32), _turns(factored, type)
    height = rows + -rows % _MOST_LANES
    errors, sums = np.empty((columns, height), np.float32), np.zeros(height)
    data = np.empty((rows, type.row_bytes(columns)), np.uint8)
    for start in range(0, columns, PANEL):
        panel = slice(start, start + PANEL)
        own = np.matmul(factored.shares[:start, panel].T, errors[:start], out=errors[panel])
        tables = factored.order[panel], factored.shares[panel, panel], *(table[panel] for table in turns), own
        addresses = (array.ctypes.data for array in (weights, *tables, data, sums))
        launch(round_panel, type, PanelArguments(columns, len(own), height, *addresses), rows)
    energy = np.einsum("rc,rc->c", weights, weights) @ factored.importance.astype(np.float64)
    return Encoded(data, float(sums[:rows].sum()), float(energy))


class _Turns(NamedTuple):
    """How a type goes through each span. `PanelArguments` describes the tables."""

    columns: NDArray[np.int64]
    shares: NDArray[np.float32]
    emphasis: NDArray[np.float32]
    costs: NDArray[np.float32]


def _turns(factored: Factored, type: TensorType) -> _Turns:
    group_size, run = runs_of(type)
    order = order_by(factored.costs.diagonal(axis1=1, axis2=2), [group_size, run])
    spans = np.arange(len(order))[:, None, None]
    upper = upper_factor(factored.costs[spans, order[:, :, None], order[:, None, :]])
    shares, moments = shares_and_costs(upper, upper_inverse(upper), run)
    costs = moments.diagonal(axis1=-2, axis2=-1).astype(np.float32).ravel()
    return _Turns(order.ravel(), shares.reshape(-1, SPAN).astype(np.float32), emphasis_of(costs, type), costs)
