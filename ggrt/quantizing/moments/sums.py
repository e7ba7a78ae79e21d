"""Sum x xᵀ over the rows of some inputs, in tiles that threads share."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from ggrt.quantizing.moments.inputs import Input
from ggrt.quantizing.workers import Workers
from ggrt.runtime.runner import Arrays

TILE = 1024  # columns. BLAS's last bits depend on it, so the number of threads must not set it.

_Task = tuple[NDArray[np.float32], NDArray[np.float32], NDArray[np.float32]]


class Sums:
    """The second moments of some inputs so far. Only the tiles on and below the diagonal are summed."""

    def __init__(self, inputs: Iterable[Input]) -> None:
        self._sums = {each: np.zeros((each.columns, each.columns), np.float32) for each in inputs}
        self.tokens = dict.fromkeys(self._sums, 0)

    def add(self, values: Arrays, workers: Workers) -> None:
        for _ in workers.map(_add_product, self._tasks(values)):
            pass

    def is_finite(self, each: Input) -> bool:
        """Tell whether an input's sums are finite. None is larger than the largest on the diagonal."""
        return bool(np.isfinite(self._sums[each].diagonal()).all())

    def whole(self, each: Input) -> NDArray[np.float32]:
        """Return an input's sums, with both triangles: (columns, columns)."""
        sums = self._sums[each]
        for low, high in itertools.combinations(_tiles(each.columns), 2):
            sums[low, high] = sums[high, low].T
        return sums

    def drop(self, each: Input) -> None:
        del self._sums[each]

    def _tasks(self, values: Arrays) -> Iterator[_Task]:
        for each, sums in self._sums.items():
            if len(rows := each.rows(values)):
                self.tokens[each] += len(rows)
                for low, high in itertools.combinations_with_replacement(_tiles(each.columns), 2):
                    yield sums[high, low], rows[:, high], rows[:, low]


def _tiles(columns: int) -> list[slice]:
    return [slice(start, start + TILE) for start in range(0, columns, TILE)]


def _add_product(task: _Task) -> None:
    tile, left, right = task
    tile += left.T @ right  # on the diagonal, NumPy sees that the two are one, and calls syrk
