"""Threads for work that lets go of the interpreter: encoders, decoders and NumPy's products."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np
from threadpoolctl import threadpool_limits

from ggrt.cpu.backend import MAX_THREADS
from ggrt.errors import InputError
from ggrt.system import find_cores

Item = TypeVar("Item")
Result = TypeVar("Result")


def thread_count(threads: int | None) -> int:
    if threads and threads > MAX_THREADS:
        raise InputError(f"{threads} threads is out of range", f"use 1 to {MAX_THREADS}")
    return threads or min(find_cores().for_independent_work, MAX_THREADS)


class Workers:
    def __init__(self, threads: int | None) -> None:
        self.threads = thread_count(threads)
        # BLAS's own threads would compete with these, and their number would change the last bits.
        self._blas = threadpool_limits(1, "blas")
        # An overflow shows in the results, which are checked.
        self._pool = ThreadPoolExecutor(self.threads, "ggrt-quantize", lambda: np.seterr(all="ignore"))

    def map(self, work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Yield the results in order. Work is never far ahead of the reader, so few results are in memory."""
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(self._pool.submit(work, item))
            if len(pending) > 2 * self.threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._blas.restore_original_limits()
