"""The sweep along a slab of rows, in which each block makes up for the errors of those before it."""

import numpy as np
from numpy.typing import NDArray

from ggrt.cpu.decoding import decode_rows
from ggrt.formats.blocks import TensorType
from ggrt.quantizing.encoders import Encoded, encode
from ggrt.quantizing.rounding.factoring import Factored


def calibrated_slab_rows(columns: int) -> int:
    """Return how many rows to encode at once. BLAS's last bits depend on it, so nothing else may set it."""
    return max(256, (1 << 20) // columns // 64 * 64)


def encode_calibrated(weights: NDArray[np.float32], type: TensorType, factored: Factored) -> Encoded:
    """Quantize (rows, columns) finite weights, for the least error in their products with the input."""
    if not type.quantized:
        return encode(weights, type, factored.importance)
    rows, columns = weights.shape
    errors, blocks, error = np.empty_like(weights), [], 0.0
    for start in range(0, columns, type.block_size):
        block = slice(start, start + type.block_size)
        own = factored.upper[block, block]
        owed = errors[:, :start] @ factored.upper[:start, block]
        targets = weights[:, block] + owed @ np.linalg.inv(own)
        blocks.append(encode(targets, type, np.square(own).sum(axis=1)).data)
        errors[:, block] = weights[:, block] - decode_rows(blocks[-1], type, type.block_size, np.arange(rows))
        error += float(np.square(errors[:, block] @ own + owed).sum())
    return Encoded(np.hstack(blocks), error, float(np.square(weights).sum(axis=0) @ factored.importance))
