"""Whether two models differ by more than the noise, by tests that pair their results on the same input."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggrt.evaluate.statistics import Figure, Moments

SIGNIFICANCE = 0.05


class Difference(NamedTuple):
    figure: Figure  # the first model's less the second's
    p_value: float  # two-sided

    @property
    def is_significant(self) -> bool:
        return self.p_value < SIGNIFICANCE


def mean_difference(sums: NDArray[np.float64], counts: NDArray[np.int64]) -> Difference:
    """Test a mean difference per token, given its sum and the number of tokens in each chunk.

    A chunk's tokens share a topic, so only chunks count as independent. With chunks of one size this is the
    paired t-test of their means. Otherwise its standard error is the cluster-robust one.
    """
    chunks, mean = len(sums), float(sums.sum() / counts.sum())
    if chunks < 2:
        return Difference(Figure(mean, 0.0), 1.0)
    error = math.sqrt(np.square(sums - mean * counts).sum() * chunks / (chunks - 1)) / int(counts.sum())
    p_value = _student_tails(mean / error, chunks - 1) if error else float(not mean)
    return Difference(Figure(mean, error), p_value)


def accuracy_difference(first: NDArray[np.bool_], second: NDArray[np.bool_]) -> Difference:
    """Test a difference in the share of right answers by McNemar's exact test.

    If two models are equally good, each task that only one gets right falls to either by a coin's toss.
    """
    wins, losses = int((first & ~second).sum()), int((second & ~first).sum())
    tail, ways = 0, 1
    for heads in range(min(wins, losses) + 1):
        tail, ways = tail + ways, ways * (wins + losses - heads) // (heads + 1)
    gains = first.astype(np.float64) - second
    return Difference(Moments.of(gains).mean, min(1.0, 2 * tail / 2 ** (wins + losses)))


def _student_tails(t: float, freedom: int) -> float:
    """Return the chance that Student's t lies further from 0, to within about 1e-12.

    For whole degrees of freedom it is a finite series in the cosine of an angle.
    """
    angle, odd = math.atan(abs(t) / math.sqrt(freedom)), freedom % 2
    total, term = 0.0, math.cos(angle) ** odd
    for power in range(odd, freedom - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    within = math.sin(angle) * total
    return max(0.0, 1 - ((angle + within) * 2 / math.pi if odd else within))
