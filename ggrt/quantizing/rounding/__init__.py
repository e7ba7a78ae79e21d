"""Calibrated rounding, which passes each rounding error on to the columns that are still to be rounded."""

from ggrt.quantizing.rounding.factoring import Factored, factor_moments, factoring_bytes
from ggrt.quantizing.rounding.sweep import calibrated_slab_rows, encode_calibrated

__all__ = [
    "Factored",
    "calibrated_slab_rows",
    "encode_calibrated",
    "factor_moments",
    "factoring_bytes",
]
