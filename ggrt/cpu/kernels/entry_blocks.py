"""The quantized cache types: how each rounds a block of 32 numbers, and reads it back.

A block is laid out as in a GGUF file: an f16 scale, any f16 minimum, any word of fifth bits, and the codes.
"""

import itertools
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from ggrt.cpu.isa import Isa
from ggrt.cpu.vector import F32, I8, I32, Emitter, Vec
from ggrt.cpu.vector_math import ROUNDING_BIAS
from ggrt.formats.blocks import TensorType
from ggrt.formats.codebooks import IQ4_LEVELS

BLOCK = 32


class Format(NamedTuple):
    """A number is scale * level + minimum. Its level is `levels[code]`, or else its code less `offset`."""

    bits: int
    round: Callable[[Vec], tuple[list[Vec], Vec]]  # a block, to its scale and any minimum, and int8 codes
    offset: int = 0
    has_minimum: bool = False
    levels: tuple[int, ...] = ()

    @property
    def halves(self) -> int:
        return 1 + self.has_minimum

    @property
    def code_bytes(self) -> int:
        """The bytes at the end of a block, which hold whole codes, or their low nibbles."""
        return BLOCK if self.bits == 8 else BLOCK // 2

    def packed(self, codes: Vec) -> list[Vec]:
        """Return the fields that follow a block's halves."""
        if self.bits == 8:
            return [codes]
        low = codes & 15 if self.bits == 5 else codes
        nibbles = low.shuffle(range(16)) | low.shuffle(range(16, 32)) << 4
        return [(codes > 15).bits(), nibbles] if self.bits == 5 else [nibbles]

    def unpacked(self, isa: Isa, emitter: Emitter, codes: Vec, fifths: Vec | None) -> list[tuple[int, Vec]]:
        """Return the f32 levels in 16 bytes of codes, with their offsets from their bytes' places.

        Bits 0 and 16 of `fifths` belong to a byte's low and high nibbles.
        """
        if self.bits == 8:
            return [(0, codes.to(F32))]
        if self.levels:
            whole = codes.shuffle([lane % 16 for lane in range(4 * isa.lanes)]).view(I32)
            found = (isa.look_up(emitter, self.levels, each & 0x0F0F0F0F) for each in (whole, whole >> 4))
            low, high = (each.view(I8).shuffle(range(16)) for each in found)
            return [(0, low.to(F32)), (16, high.to(F32))]
        wide = codes.to(I32, signed=False)
        low, high = wide & 15, wide >> 4
        if fifths is not None:
            low, high = low | fifths << 4 & 16, high | fifths >> 12 & 16
        return [(0, (low - self.offset).to(F32)), (16, (high - self.offset).to(F32))]


def _peak(block: Vec) -> Vec:
    # Compared as integers, NaN is the largest magnitude, and so it reaches the scale.
    return (block.view(I32) & 0x7FFFFFFF).reduce(Vec.max).view(F32)


def _inverse(scale: Vec, size: Vec) -> Vec:
    return (scale.like(1) / scale).where(size > 1e-30, 0)


def _nearest(numbers: Vec, factor: Vec) -> Vec:
    return numbers.fma(factor, ROUNDING_BIAS).view(I32).to(I8)


def _lowest_at_peak(block: Vec, peak: Vec, lowest: int) -> Vec:
    """Return the scale that gives the side with the peak the lowest level, which has no positive twin."""
    return (peak / lowest).where(block.reduce(Vec.max) >= peak, peak / -lowest)


def _signed_bytes(block: Vec) -> tuple[list[Vec], Vec]:
    peak = _peak(block)
    scale = peak / 127
    return [scale], _nearest(block, _inverse(scale, peak))


def _around_zero(offset: int, block: Vec) -> tuple[list[Vec], Vec]:
    peak = _peak(block)
    scale = _lowest_at_peak(block, peak, -offset)
    return [scale], (_nearest(block, _inverse(scale, peak)) + offset).min(2 * offset - 1)


def _from_least(largest: int, block: Vec) -> tuple[list[Vec], Vec]:
    peak, least = _peak(block), block.reduce(Vec.min)
    span = (block.reduce(Vec.max) - least).where(peak.equals(peak), peak)  # or NaN
    scale = span / largest
    return [scale, least], _nearest(block - least, _inverse(scale, span))


def _to_levels(levels: tuple[int, ...], block: Vec) -> tuple[list[Vec], Vec]:
    """Take the nearest levels, and then the scale that fits them best."""
    peak = _peak(block)
    scaled = block * _inverse(_lowest_at_peak(block, peak, levels[0]), peak)
    chosen, codes = scaled.like(levels[0]), scaled.view(I32).like(0)
    for code, (below, level) in enumerate(itertools.pairwise(levels), 1):
        is_above = scaled > (below + level) / 2
        chosen, codes = chosen.like(level).where(is_above, chosen), codes.like(code).where(is_above, codes)
    return [(chosen * block).sum() / (chosen * chosen).sum()], codes.to(I8)


FORMATS = {
    TensorType.Q8_0: Format(8, _signed_bytes),
    TensorType.Q4_0: Format(4, partial(_around_zero, 8), offset=8),
    TensorType.Q5_0: Format(5, partial(_around_zero, 16), offset=16),
    TensorType.Q4_1: Format(4, partial(_from_least, 15), has_minimum=True),
    TensorType.Q5_1: Format(5, partial(_from_least, 31), has_minimum=True),
    TensorType.IQ4_NL: Format(4, partial(_to_levels, IQ4_LEVELS), levels=IQ4_LEVELS),
}
