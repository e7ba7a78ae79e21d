"""From rows of floats to the bytes of a tensor type, with the least importance-weighted error."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggrt.formats.blocks import TensorType
from ggrt.quantizing.encoders.formats import ALL_FORMATS
from ggrt.quantizing.encoders.kernel import EncodeArguments, encode_rows
from ggrt.quantizing.encoders.launching import emphasis_of, launch

_FLOATS = {TensorType.F32: "float32", TensorType.F16: "float16", TensorType.BF16: "bfloat16"}
# Where nothing tells the columns apart, favouring large weights lowers KL divergence. Elsewhere it hurts.
_SIZE_SHARE = 0.3

ENCODED_TYPES = frozenset({*_FLOATS, *ALL_FORMATS})


class Encoded(NamedTuple):
    data: NDArray[np.uint8]  # (rows, bytes)
    error: float  # the sum of importance * (decoded - weight) ** 2
    energy: float  # the sum of importance * weight ** 2


def encode(weights: NDArray[np.float32], type: TensorType, importance: NDArray[np.float32] | None) -> Encoded:
    """Quantize (rows, columns) finite weights. `importance` is each column's mean squared input, or all 1."""
    _, columns = weights.shape
    weights = np.ascontiguousarray(weights, np.float32)
    importance = np.ascontiguousarray(np.ones(columns) if importance is None else importance, np.float32)
    # The kernels check no bounds.
    if type not in ENCODED_TYPES or columns % type.block_size or importance.shape != (columns,):
        raise ValueError(f"cannot encode {weights.shape} as {type.name} with importance {importance.shape}")
    if type in _FLOATS:
        return _encode_floats(weights, type, importance)
    return _encode_blocks(weights, type, importance)


def _encode_floats(
    weights: NDArray[np.float32], type: TensorType, importance: NDArray[np.float32]
) -> Encoded:
    import ml_dtypes  # which can take as long as all the blocks of a small model

    largest = float(ml_dtypes.finfo(_FLOATS[type]).max)
    stored = weights.clip(-largest, largest).astype(_FLOATS[type], order="C")
    error, energy = (
        float(np.einsum("rc,rc,c->", values, values, importance, dtype=np.float64))
        for values in (stored.astype(np.float32) - weights, weights)
    )
    return Encoded(stored.view(np.uint8), error, energy)


def _encode_blocks(
    weights: NDArray[np.float32], type: TensorType, importance: NDArray[np.float32]
) -> Encoded:
    rows, columns = weights.shape
    data, sums = np.empty((rows, type.row_bytes(columns)), np.uint8), np.empty((rows, 2), np.float64)
    emphasis = emphasis_of(importance, type)
    size_share = _SIZE_SHARE if importance.min() == importance.max() else 0.0
    addresses = [array.ctypes.data for array in (importance, data, sums)]
    arguments = EncodeArguments(weights.ctypes.data, columns, emphasis.ctypes.data, size_share, *addresses)
    launch(encode_rows, type, arguments, rows)
    error, energy = sums.sum(axis=0)
    return Encoded(data, float(error), float(energy))
