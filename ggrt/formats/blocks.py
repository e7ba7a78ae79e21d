"""The tensor types that ggrt runs, and the size of their blocks.

The `gguf` package has most of these figures too, but importing it takes longer than reading a header.
A test keeps the two in step.
"""

from enum import Enum


class TensorType(Enum):
    """A ggml tensor type. A row is a run of blocks, each holding `block_size` weights in `block_bytes`."""

    F32 = 0, 1, 4
    F16 = 1, 1, 2
    Q4_0 = 2, 32, 18
    Q4_1 = 3, 32, 20
    Q5_0 = 6, 32, 22
    Q5_1 = 7, 32, 24
    Q8_0 = 8, 32, 34
    Q2_K = 10, 256, 84
    Q3_K = 11, 256, 110
    Q4_K = 12, 256, 144
    Q5_K = 13, 256, 176
    Q6_K = 14, 256, 210
    IQ2_XXS = 16, 256, 66
    IQ2_XS = 17, 256, 74
    IQ3_XXS = 18, 256, 98
    IQ1_S = 19, 256, 50
    IQ4_NL = 20, 32, 18
    IQ3_S = 21, 256, 110
    IQ2_S = 22, 256, 82
    IQ4_XS = 23, 256, 136
    IQ1_M = 29, 256, 56
    BF16 = 30, 1, 2
    TQ1_0 = 34, 256, 54
    TQ2_0 = 35, 256, 66
    MXFP4 = 39, 32, 17
    NVFP4 = 40, 64, 36
    Q1_0 = 41, 128, 18
    Q2_0 = 42, 64, 18

    def __init__(self, code: int, block_size: int, block_bytes: int) -> None:
        self.code = code
        self.block_size = block_size
        self.block_bytes = block_bytes

    def __repr__(self) -> str:
        return self.name

    @property
    def quantized(self) -> bool:
        return self.block_size > 1

    def row_bytes(self, columns: int) -> int:
        return columns // self.block_size * self.block_bytes


TYPES_BY_CODE = {tensor_type.code: tensor_type for tensor_type in TensorType}


def type_name(code: int) -> str:
    """Name any type code, for a message about one that ggrt does not run."""
    from gguf import GGMLQuantizationType

    return next((known.name for known in GGMLQuantizationType if known.value == code), f"number {code}")


# Those that a KV cache can have, from the largest down.
CACHE_TYPES = tuple(
    TensorType[name] for name in ("F32", "F16", "BF16", "Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0", "IQ4_NL")
)
