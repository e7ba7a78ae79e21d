"""The search for MXFP4, whose step is a power of two. Only three are worth a try."""

from itertools import pairwise
from typing import NamedTuple

from ggrt.cpu.vector import F32, I32, Vec
from ggrt.quantizing.encoders import formats
from ggrt.quantizing.encoders.lanes import Best, Lanes, Vectors, inverse, magnitude

_EXPONENT_BITS = 0x7F800000
_SMALLEST_PEAK = 2.0**-60  # a block of zeros needs a step too
# Times the power of two below the peak. The first gives the peak a level from 8 up, as the OCP's rule does.
_STEP_TRIALS = [[1 / 8], [1 / 4], [1 / 16]]


class _Step(NamedTuple):
    error: Vec
    size: Vec


class Fp4Search:
    """Fills a block's slots in each lane. `matters` says how much the error of each of `weights` counts."""

    def __init__(self, lanes: Lanes, slots: Vectors) -> None:
        self._lanes, self._emitter, self._slots = lanes, lanes.emitter, slots

    def choose_units(self, weights: Vectors, matters: Vectors) -> None:
        """Do nothing, since a block is one group."""

    def choose_grid(self, weights: Vectors, matters: Vectors, group: Vec) -> None:
        lanes, size, peak = self._lanes, formats.MXFP4.group_size, self._lanes.zero()
        with self._emitter.loop(0, size) as i:
            peak.value = peak.value.max(magnitude(weights[i]))
        power = (peak.value.max(_SMALLEST_PEAK).view(I32) & _EXPONENT_BITS).view(F32)
        best = Best(lanes, _Step)
        with lanes.each(_STEP_TRIALS) as (factor,):
            step, error = power * factor, lanes.zero()
            per_step = inverse(step)
            with self._emitter.loop(0, size) as i:
                miss = magnitude(weights[i]) - self._nearest(weights[i] * per_step)[0] * step
                error.value = (miss * matters[i]).fma(miss, error.value)
            best.offer(_Step(error.value, step))
        self._step = best.value.size
        self._slots[formats.STEP_UNIT] = (self._step.view(I32) >> 23) + 1  # since the levels are doubled

    def round(self, weights: Vectors, matters: Vectors, position: Vec, decoded: Vectors) -> None:
        level, code = self._nearest(weights[0] * inverse(self._step))
        is_negative = weights[0] < 0
        self._slots[position] = (code + len(formats.MXFP4.levels)).where(is_negative, code)
        decoded[0] = (level * -1).where(is_negative, level) * self._step

    def _nearest(self, values: Vec) -> tuple[Vec, Vec]:
        """Return the level that is nearest to each value's magnitude, and its number."""
        level, code = self._emitter.full(0), self._emitter.full(0, I32)
        for number, (below, above) in enumerate(pairwise(formats.MXFP4.levels), 1):
            is_past = magnitude(values) > (below + above) / 2
            level, code = level.like(above).where(is_past, level), code.like(number).where(is_past, code)
        return level, code
