"""Calibrated rounding, which passes each rounding error on to the columns that are still to be rounded."""

from ggrt.quantizing.rounding.factoring import Factored, factor_moments, factoring_bytes
from ggrt.quantizing.rounding.heads import Heads, encode_heads, factor_heads
from ggrt.quantizing.rounding.sweep import calibrated_slab_rows, encode_calibrated

__all__ = [
    "Factored",
    "Heads",
    "calibrated_slab_rows",
    "encode_calibrated",
    "encode_heads",
    "factor_heads",
    "factor_moments",
    "factoring_bytes",
]
