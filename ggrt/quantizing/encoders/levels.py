"""Rounding to a format's levels, which may be unevenly spaced."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from ggrt.cpu.vector import F32, I32, Vec
from ggrt.cpu.vector_math import ROUNDING_BIAS
from ggrt.quantizing.encoders.formats import stored_offset
from ggrt.quantizing.encoders.lanes import Lanes, as_integers, clamped, nearest_whole


def near_level(lanes: Lanes, levels: Sequence[int], values: Vec) -> Vec:
    """Round to a level quickly.

    Right beside the midpoint of two uneven levels, it may give the farther one.
    """
    if isinstance(levels, range):
        return nearest_whole(values, levels)
    # A cubic through the midpoints counts the levels below a value.
    cubic = np.polyfit(_midpoints(levels), np.arange(len(levels) - 1) + 0.5, 3).round(10)
    inside, count = clamped(values, levels[0], levels[-1]), values.like(cubic[0])
    for coefficient in cubic[1:]:
        count = count.fma(inside, coefficient)
    return _look_up(lanes, levels, (count + ROUNDING_BIAS).view(I32) & 15)


def nearest_level(lanes: Lanes, levels: Sequence[int], values: Vec) -> tuple[Vec, Vec]:
    """Return the nearest level, and the code that is stored for it."""
    if isinstance(levels, range):
        level = nearest_whole(values, levels)
        return level, as_integers(level) + stored_offset(levels)
    code = lanes.emitter.full(0, I32)
    for midpoint in _midpoints(levels):
        code = (code + 1).where(values > midpoint, code)
    return _look_up(lanes, levels, code), code


def _midpoints(levels: Sequence[int]) -> list[float]:
    return [(below + above) / 2 for below, above in pairwise(levels)]


def _look_up(lanes: Lanes, levels: Sequence[int], codes: Vec) -> Vec:
    return (lanes.isa.look_up(lanes.emitter, levels, codes) << 24).shift_right_signed(24).to(F32)
