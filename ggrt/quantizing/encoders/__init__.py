"""From rows of floats to the bytes of a tensor type, with the least importance-weighted error."""

import ctypes
import hashlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggrt.cpu.compiler import Kernel, kernel_address
from ggrt.cpu.native import pack_arguments
from ggrt.cpu.self_check import chosen_isa
from ggrt.cpu.vector import CACHE_LINE
from ggrt.formats.blocks import TensorType
from ggrt.quantizing.encoders.formats import ALL_FORMATS
from ggrt.quantizing.encoders.kernel import EncodeArguments, encode_rows
from ggrt.quantizing.encoders.lanes import SCRATCH_BYTES

_FLOATS = {TensorType.F32: "float32", TensorType.F16: "float16", TensorType.BF16: "bfloat16"}
_LEAST_EMPHASIS = np.float32(1e-5)
# Where nothing tells the columns apart, favouring large weights lowers KL divergence. Elsewhere it hurts.
_SIZE_SHARE = 0.3
# The kernel cache knows only the backend's sources, so these are part of each kernel's name.
_SOURCES = hashlib.sha256(
    b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py"))))
).hexdigest()
_Task = ctypes.CFUNCTYPE(None, ctypes.c_char_p, *[ctypes.c_int64] * 4)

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
    emphasis = _emphasis(importance, type)
    size_share = _SIZE_SHARE if importance.min() == importance.max() else 0.0
    addresses = [array.ctypes.data for array in (importance, data, sums)]
    arguments = pack_arguments(
        EncodeArguments(weights.ctypes.data, columns, emphasis.ctypes.data, size_share, *addresses)
    )
    isa = chosen_isa()
    run = _Task(kernel_address(Kernel(encode_rows, (isa, type, _SOURCES))))
    scratch = np.empty(SCRATCH_BYTES + CACHE_LINE, np.uint8)
    run(arguments, 0, rows, 0, scratch.ctypes.data + -scratch.ctypes.data % CACHE_LINE)
    error, energy = sums.sum(axis=0)
    return Encoded(data, float(error), float(energy))


def _emphasis(importance: NDArray[np.float32], type: TensorType) -> NDArray[np.float32]:
    """Scale importance for the search: relative to each block's greatest, and never quite zero."""
    blocks = importance.reshape(-1, type.block_size)
    greatest = blocks.max(axis=1, keepdims=True)
    relative: NDArray[np.float32] = np.divide(blocks, greatest, out=np.ones_like(blocks), where=greatest > 0)
    return np.maximum(relative, _LEAST_EMPHASIS, out=relative)
