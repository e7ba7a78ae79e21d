"""The points that the search tries. More trials buy less error, at a falling rate."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ggrt.quantizing.encoders.formats import Format

Pair = tuple[float, float]


class Trials(NamedTuple):
    """Pairs of changes to a starting point: the `wide` ones to a first guess, the `close` to the best yet."""

    wide: Sequence[Pair]
    close: Sequence[Pair]

    @property
    def all(self) -> list[Pair]:
        return [*self.wide, *self.close]


ROUND = 4  # neighbouring grids often round alike, so only the best of this many in a row is kept


def grid_trials(format: Format) -> Trials:
    """List (stretch, slide) pairs: the weights are stretched about the middle level, then slid by levels."""
    levels = format.levels
    one_level = 2 / len(levels)  # the stretch that moves the ends so far
    if format.has_base:
        ends = _scattered(32, (-1, 1), (-1, 1))
        wide = sorted((1 + (low + high) * one_level / 2, (high - low) / 2) for low, high in ends)
        return Trials(wide, _scattered(8, (1 - one_level / 4, 1 + one_level / 4), (-0.25, 0.25)))
    stretches = [1 + one_level * step / 3 for step in range(-6, 6)]
    wide = [(stretch * side, 0.0) for side in (1, levels[-1] / levels[0]) for stretch in stretches]
    return Trials(wide, _scattered(4, (1 - one_level / 6, 1 + one_level / 6), (0, 0)))


def unit_trials(format: Format) -> Trials:
    """List the factors to try on the unit of the steps, and on that of the bases."""
    wide, close = (0.97, 1.15), (0.995, 1.005)
    return Trials([(1.0, 1.0), *_scattered(23, wide, wide)], _scattered(8, close, close))


def _scattered(count: int, first: Pair, second: Pair) -> list[Pair]:
    """Return points that cover a rectangle evenly, and each of its sides too, beginning in the middle."""
    fractions = (0.5 + np.arange(count)[:, None] * np.array([1 / count, 0.6180339887])) % 1
    return [(float(np.interp(a, (0, 1), first)), float(np.interp(b, (0, 1), second))) for a, b in fractions]
