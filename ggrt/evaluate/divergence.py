"""How far a model's predictions are from a base model's: llama.cpp's statistics."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ggrt.evaluate.statistics import Figure, Moments, proportion


class Divergence:
    """Accumulates the statistics, a chunk of TOKEN_COMPARISON rows at a time.

    A delta is llama.cpp's Δp: how much likelier the right token became.
    """

    def __init__(self) -> None:
        self._divergences: list[NDArray[np.float64]] = []
        self._deltas: list[NDArray[np.float64]] = []
        self.chunk_losses: list[float] = []  # their sums, as are the base's
        self.base_chunk_losses: list[float] = []
        self._loss = self._base_loss = self._excess_loss = Moments()
        self._divergence = self._delta = self._squared_delta = self._same_top = Moments()

    @classmethod
    def of(cls, chunks: Iterable[NDArray[Any]]) -> Self:
        found = cls()
        for rows in chunks:
            found.add(rows)
        return found

    def add(self, rows: NDArray[Any]) -> None:
        loss, base_loss, divergence, same_top = (
            rows[field].astype(np.float64) for field in ("loss", "base_loss", "divergence", "same_top")
        )
        delta = np.exp(-loss) - np.exp(-base_loss)
        self._divergences.append(divergence)
        self._deltas.append(delta)
        self.chunk_losses.append(float(loss.sum()))
        self.base_chunk_losses.append(float(base_loss.sum()))
        self._loss += Moments.of(loss)
        self._base_loss += Moments.of(base_loss)
        self._excess_loss += Moments.of(loss - base_loss)
        self._divergence += Moments.of(divergence)
        self._delta += Moments.of(delta)
        self._squared_delta += Moments.of(np.square(delta))
        self._same_top += Moments.of(same_top)

    @property
    def chunks(self) -> int:
        return len(self._divergences)

    @property
    def chunk_tokens(self) -> NDArray[np.int64]:
        return np.array(list(map(len, self._divergences)), np.int64)

    @property
    def chunk_divergences(self) -> NDArray[np.float64]:
        """The sum of each chunk's divergences."""
        return np.array([divergences.sum() for divergences in self._divergences])

    @property
    def tokens(self) -> int:
        return self._loss.count

    @property
    def perplexity(self) -> Figure:
        return self._loss.mean.exponential()

    @property
    def base_perplexity(self) -> Figure:
        return self._base_loss.mean.exponential()

    @property
    def log_ratio(self) -> Figure:
        """The logarithm of the perplexity over the base's."""
        return self._excess_loss.mean

    @property
    def difference(self) -> Figure:
        """The perplexity less the base's."""
        tested, base = self.perplexity, self.base_perplexity
        shared = self.correlation * tested.uncertainty * base.uncertainty
        variance = tested.uncertainty**2 + base.uncertainty**2 - 2 * shared
        return Figure(tested.value - base.value, math.sqrt(max(0.0, variance)))

    @property
    def correlation(self) -> float:
        """The correlation of the two models' losses."""
        tested, base = self._loss.mean.uncertainty, self._base_loss.mean.uncertainty
        covariance = (tested**2 + base**2 - self.log_ratio.uncertainty**2) / 2
        return max(-1.0, min(1.0, covariance / (tested * base))) if tested * base else 0.0

    @property
    def mean_divergence(self) -> Figure:
        return self._divergence.mean

    @property
    def mean_delta(self) -> Figure:
        return self._delta.mean

    @property
    def rms_delta(self) -> Figure:
        return self._squared_delta.mean.root()

    @property
    def same_top(self) -> Figure:
        return proportion(self._same_top.mean.value, self.tokens)

    def divergence_percentiles(self, percents: Sequence[float]) -> list[float]:
        return list(map(float, np.percentile(np.concatenate(self._divergences), percents)))

    def delta_percentiles(self, percents: Sequence[float]) -> list[float]:
        return list(map(float, np.percentile(np.concatenate(self._deltas), percents)))
