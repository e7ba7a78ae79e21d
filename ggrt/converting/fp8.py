"""Checkpoints whose matrices are 8-bit floats, times a scale for each tensor, row or block."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggrt.converting.checkpoint import StoredTensor
from ggrt.converting.config import Config
from ggrt.converting.transforms import Load
from ggrt.errors import ModelError

FP8 = "F8_E4M3"
SCALE_ENDINGS = "_scale_inv", "_scale"  # of a weight's name. Despite the first, both multiply it.


def is_fp8(config: Config) -> bool:
    """Tell whether a config describes FP8 weights, as any of the libraries that make them do."""
    settings = config.section("quantization_config")
    match settings.get("quant_method"):
        case "fp8" | "fbgemm_fp8":
            return True
        case "modelopt":
            return settings.get("quant_algo") == "FP8"
        case "compressed-tensors":
            schemes = _weight_schemes(settings)
            return bool(schemes) and all((s.get("type"), s.get("num_bits")) == ("float", 8) for s in schemes)
    return False


def stated_block(config: Config) -> tuple[int, int] | None:
    """Return the rows and columns that share a scale, if the config gives them."""
    settings = config.section("quantization_config") or config.section("text_config").section(
        "quantization_config"
    )
    for size in (
        settings.get("weight_block_size"),
        *(s.get("block_structure") for s in _weight_schemes(settings)),
    ):
        match size:
            case [int(rows), int(columns)] if min(rows, columns) > 0:
                return rows, columns
    return None


def scaled_loads(codes: StoredTensor, scales: StoredTensor, block: tuple[int, int] | None) -> list[Load]:
    """Return a function that loads the matrix, or one for each expert of a stack."""
    scales.check(scales.shape)
    if len(codes.shape) == 3 and scales.shape[:1] == codes.shape[:1]:
        pairs = list(zip(codes.unstacked(), scales.unstacked(), strict=True))
    else:
        pairs = [(matrix, scales) for matrix in (codes.unstacked() if len(codes.shape) == 3 else [codes])]
    steps = _steps(*pairs[0], block)
    return [partial(_load, *pair, steps) for pair in pairs]


def _weight_schemes(settings: Config) -> list[Config]:
    groups = settings.section("config_groups")
    return [groups.section(name).section("weights") for name in groups]


def _steps(codes: StoredTensor, scales: StoredTensor, block: tuple[int, int] | None) -> tuple[int, int]:
    """Return the rows and columns that each scale covers. The last block of each may be partial."""
    if len(codes.shape) == 2 and len(scales.shape) <= 2 and all(scales.shape):
        (rows, columns), (down, across) = codes.shape, _grid(scales)
        if block and (down, across) == (-(-rows // block[0]), -(-columns // block[1])):
            return min(block[0], rows), min(block[1], columns)
        if rows % down == columns % across == 0:
            return rows // down, columns // across
    raise ModelError(
        f"{scales.path}: tensor {scales.name:.120} has shape {scales.shape!r:.60}, which cannot scale "
        f"weights of {codes.shape}",
        "use the config.json that came with these weights",
    )


def _grid(scales: StoredTensor) -> tuple[int, ...]:
    return (*scales.shape, 1, 1)[:2]


def _load(codes: StoredTensor, scales: StoredTensor, steps: tuple[int, int]) -> NDArray[Any]:
    # A table of the 256 values is much quicker than converting each code.
    stored = codes.load()
    values = np.arange(256, dtype=np.uint8).view(stored.dtype).astype(np.float32)[stored.view(np.uint8)]
    factors = scales.load().astype(np.float32).reshape(_grid(scales))
    for band, row in enumerate(factors):
        values[band * steps[0] :][: steps[0]] *= row.repeat(steps[1])[: values.shape[1]]
    return values
