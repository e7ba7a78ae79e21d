"""Carry MXFP4 weights from a checkpoint's layout to GGUF's. No value changes."""

import numpy as np
from numpy.typing import NDArray

from ggrt.converting.checkpoint import StoredTensor
from ggrt.errors import ModelError

BLOCK = 32  # weights that share a scale
_NOT_A_NUMBER = 255


def check_mxfp4(codes: StoredTensor, scales: StoredTensor, shape: tuple[int, ...]) -> None:
    """Refuse codes and scales that do not make a tensor of `shape`, which counts weights."""
    *rows, columns = shape
    if columns % BLOCK:
        raise ModelError(
            f"{codes.path}: tensor {codes.name} cannot hold rows of {columns} weights",
            "use the config.json that came with these weights",
        )
    codes.check((*rows, columns // BLOCK, BLOCK // 2), ("U8",))
    scales.check((*rows, columns // BLOCK), ("U8",))


def load_mxfp4(codes: StoredTensor, scales: StoredTensor) -> NDArray[np.uint8]:
    """Read MXFP4 weights as GGUF's blocks, (rows, bytes).

    A byte holds weights 2i and 2i + 1 in a checkpoint, and i and i + 16 in a GGUF.
    """
    pairs, exponents = codes.load(), scales.load()
    if (exponents == _NOT_A_NUMBER).any():
        raise ModelError(
            f"{scales.path}: tensor {scales.name} holds values that are not finite",
            "download the model again",
        )
    first, second = np.split(pairs, 2, axis=-1)  # (rows, blocks, 8) each
    blocks = np.empty((*exponents.shape, 1 + BLOCK // 2), np.uint8)
    blocks[..., 0] = exponents
    blocks[..., 1::2] = (first & 0x0F) | (second << 4)
    blocks[..., 2::2] = (first >> 4) | (second & 0xF0)
    return blocks.reshape(len(blocks), -1)
