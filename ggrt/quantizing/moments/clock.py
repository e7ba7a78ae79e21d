"""Tell how much of a calibrated run is done, and the time that is left."""

import time
from collections import Counter
from collections.abc import Callable, Sequence

from ggrt.jobs.resuming import Progress


class Clock:
    """Times each kind of work at its own pace. `stages` has the amounts; those before `first` are done."""

    def __init__(
        self, stages: Sequence[Counter[str]], first: int, chunks: int, on_time: Callable[[Progress], None]
    ) -> None:
        self._total, self._left = sum(stages, Counter[str]()), sum(stages[first:], Counter[str]())
        self._done, self._seconds = Counter[str](), dict.fromkeys(self._total, 0.0)
        self._chunks, self._on_time, self._last = chunks, on_time, time.perf_counter()

    def count(self, kind: str, amount: int) -> None:
        """Count the work that was done since the last call."""
        if amount:
            start, self._last = self._last, time.perf_counter()
            self._seconds[kind] += self._last - start
            self._done[kind] += amount
            self._left[kind] -= amount
            seconds = sum(self._left[each] * self._seconds[each] / done for each, done in self._done.items())
            share = sum(self._left[each] / total for each, total in self._total.items()) / len(self._total)
            self._on_time(Progress((1 - share) * self._chunks, self._chunks, seconds))
