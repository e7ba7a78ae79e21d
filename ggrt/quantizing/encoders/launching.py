"""What the plain and the calibrated kernels share on the way in."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggrt.cpu.compiler import Kernel, kernel_function
from ggrt.cpu.native import pack_arguments
from ggrt.cpu.self_check import chosen_isa
from ggrt.cpu.vector import CACHE_LINE
from ggrt.formats.blocks import TensorType
from ggrt.quantizing.encoders.lanes import SCRATCH_BYTES

_LEAST_EMPHASIS = np.float32(1e-5)
# A digest of the code that decides the bytes. It is part of each kernel's name, because the kernel cache
# knows only the backend's sources.
METHOD = hashlib.sha256(
    b"".join(
        path.read_bytes()
        for package in ("encoders", "rounding")
        for path in sorted((Path(__file__).parents[1] / package).glob("*.py"))
    )
).hexdigest()


def launch(
    make: Callable[..., Callable[..., None]], type: TensorType, arguments: tuple[Any, ...], rows: int
) -> None:
    """Run a type's kernel over all the rows, on this thread and without the GIL."""
    run = kernel_function(Kernel(make, (chosen_isa(), type, METHOD)))
    scratch = np.empty(SCRATCH_BYTES + CACHE_LINE, np.uint8)
    run(pack_arguments(arguments), 0, rows, 0, scratch.ctypes.data + -scratch.ctypes.data % CACHE_LINE)


def emphasis_of(importance: NDArray[np.float32], type: TensorType) -> NDArray[np.float32]:
    """Scale importance for the search: relative to each block's greatest, and never quite zero."""
    blocks = importance.reshape(-1, type.block_size)
    greatest = blocks.max(axis=1, keepdims=True)
    relative: NDArray[np.float32] = np.divide(blocks, greatest, out=np.ones_like(blocks), where=greatest > 0)
    return np.maximum(relative, _LEAST_EMPHASIS, out=relative).ravel()
