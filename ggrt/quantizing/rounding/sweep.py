"""The sweep along a slab of rows, in which each panel makes up for the errors of those before it."""

import hashlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggrt.cpu.compiler import Kernel, kernel_function
from ggrt.cpu.native import pack_arguments
from ggrt.cpu.self_check import chosen_isa
from ggrt.cpu.vector import CACHE_LINE
from ggrt.formats.blocks import TensorType
from ggrt.quantizing.encoders import ENCODED_TYPES, Encoded, _emphasis, encode
from ggrt.quantizing.encoders.coders import runs_of
from ggrt.quantizing.encoders.lanes import SCRATCH_BYTES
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

# It changes whenever the bytes may, so it names both the compiled kernels and work that can be resumed.
METHOD = hashlib.sha256(
    b"".join(
        path.read_bytes()
        for package in ("encoders", "rounding")
        for path in sorted((Path(__file__).parents[1] / package).glob("*.py"))
    )
).hexdigest()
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
    run = kernel_function(Kernel(round_panel, (chosen_isa(), type, METHOD)))
    scratch = np.empty(SCRATCH_BYTES + CACHE_LINE, np.uint8)
    for start in range(0, columns, PANEL):
        panel = slice(start, start + PANEL)
        own = np.matmul(factored.shares[:start, panel].T, errors[:start], out=errors[panel])
        tables = factored.order[panel], factored.shares[panel, panel], *(table[panel] for table in turns), own
        arguments = PanelArguments._make(
            (
                weights.ctypes.data,
                columns,
                len(own),
                *(table.ctypes.data for table in tables),
                height,
                data.ctypes.data,
                sums.ctypes.data,
            )
        )
        run(pack_arguments(arguments), 0, rows, 0, scratch.ctypes.data + -scratch.ctypes.data % CACHE_LINE)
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
    return _Turns(
        order.ravel(), shares.reshape(-1, SPAN).astype(np.float32), _emphasis(costs, type).ravel(), costs
    )
