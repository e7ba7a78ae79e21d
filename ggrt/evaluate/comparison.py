"""Jobs that measure models against a base: one that was saved as logits, or one that runs beside them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggrt.errors import InputError
from ggrt.evaluate.distributions import TOKEN_COMPARISON, Distributions, compare_rows
from ggrt.evaluate.passages import PassageJob, Record, by_record
from ggrt.evaluate.tiles import cut, over_slabs
from ggrt.evaluate.windows import WindowJob, Windows
from ggrt.formats.logits import LOG_RANGE, LogitsFile
from ggrt.jobs.checkpoint import file_digest
from ggrt.jobs.job import ModelOutput, Totals
from ggrt.runtime.header import Header
from ggrt.scheduler.work import Want


class ComparisonJob(WindowJob[NDArray[Any]]):
    """A job that compares models with a base. It gives a TOKEN_COMPARISON for each tested model and token."""

    wants = Want.LOGITS

    def __init__(
        self,
        bases: list[Header],
        tested: list[Header],
        windows: Windows,
        batch_tokens: int,
        threads: int | None,
    ) -> None:
        super().__init__(bases + tested, windows, batch_tokens)
        self._tested, self._threads = len(tested), threads

    def start(self) -> Totals:
        return {"tokens": np.empty((self._tested, 0, self.windows.scored), TOKEN_COMPARISON)}

    def fold(self, totals: Totals, index: int, partial: NDArray[Any]) -> Totals:
        self.check(index, self.models[0], partial[0]["base_loss"])
        for model, rows in zip(self.models[-self._tested :], partial, strict=True):
            self.check(index, model, rows["loss"])
            self.check(index, model, rows["divergence"])
        by_chunk = partial.reshape(len(partial), -1, self.windows.scored)
        return {"tokens": np.concatenate([totals["tokens"], by_chunk], axis=1)}

    @staticmethod
    def comparisons(totals: Totals) -> NDArray[Any]:
        """Return the comparisons so far, as (tested models, chunks, scored tokens)."""
        return totals["tokens"]


class SavedBaseJob(ComparisonJob):
    name = "kl-divergence"

    def __init__(
        self, model: Header, base: LogitsFile, windows: Windows, batch_tokens: int, threads: int | None
    ) -> None:
        super().__init__([], [model], windows, batch_tokens, threads)
        self._base = replace(base, path=base.path.absolute())
        self._digest = file_digest(base.path)

    def settings(self) -> dict[str, object]:
        return super().settings() | {"base logits": [self._digest, self._base.path.stat().st_mtime_ns]}

    def measure(self, index: int, outputs: Sequence[ModelOutput]) -> NDArray[Any]:
        (output,) = outputs
        if not (path := self._base.path).is_file() or file_digest(path) != self._digest:
            raise InputError(f"{path} has changed, or differs on a worker", "keep the same file at that path")
        targets = self.targets(index)
        first = self.first_window(index) * self.windows.scored
        tiles = [
            self._compare(first + tile.start, output.head.logits(output.hidden[tile]), targets[tile])
            for tile in cut(len(targets))
        ]
        return np.concatenate(tiles)[None]

    def raised_targets(self, totals: Totals) -> int:
        """Count the tokens whose loss the file understates. With any, the base's perplexity is a bound."""
        losses = self.comparisons(totals)["base_loss"].reshape(-1)
        targets = self.windows.tokens[:, -self.windows.scored :].reshape(-1)
        suspects = np.flatnonzero(losses > LOG_RANGE - 0.01).tolist()
        return sum(self._base.raises_target(record, targets[record]) for record in suspects)

    def _compare(self, first: int, logits: NDArray[np.float32], targets: NDArray[np.int32]) -> NDArray[Any]:
        records = self._base.records(first, len(logits))

        def compare(rows: slice) -> NDArray[Any]:
            base = Distributions.of_stored(self._base.layout.decode(records[rows]))
            return compare_rows(base, Distributions.of_logits(logits[rows]), targets[rows])

        return np.concatenate(over_slabs(compare, logits.shape, self._threads))


class LiveBaseJob(ComparisonJob):
    """Compares models with a base that runs beside them.

    The base runs once, and each tile of its logits serves every tested model before it is dropped.
    """

    name = "compare"

    def __init__(
        self, base: Header, tested: list[Header], windows: Windows, batch_tokens: int, threads: int | None
    ) -> None:
        super().__init__([base], tested, windows, batch_tokens, threads)

    def measure(self, index: int, outputs: Sequence[ModelOutput]) -> NDArray[Any]:
        return _beside_base(outputs, self.targets(index), self._threads)


class PassageComparisonJob(PassageJob[NDArray[Any]]):
    """Compares models with a base that runs beside them, on the scored tokens of chats or tasks."""

    name = "compare-records"
    wants = Want.LOGITS

    def __init__(
        self, models: list[Header], records: list[Record], batch_tokens: int, threads: int | None
    ) -> None:
        """The first of the `models` is the base."""
        super().__init__(models, records, batch_tokens)
        self._threads = threads

    def start(self) -> Totals:
        return {"tokens": np.empty((len(self.models) - 1, 0), TOKEN_COMPARISON)}

    def measure(self, index: int, outputs: Sequence[ModelOutput]) -> NDArray[Any]:
        rows = self.scored_rows(index)
        targets = np.array([token for each in self.passages_of(index) for token in each.targets], np.int32)
        scored = [output._replace(hidden=output.hidden[rows]) for output in outputs]
        return _beside_base(scored, targets, self._threads)

    def fold(self, totals: Totals, index: int, partial: NDArray[Any]) -> Totals:
        records = self.records_of(index)
        self.check(index, self.models[0], by_record(partial[0]["base_loss"], records))
        for model, rows in zip(self.models[1:], partial, strict=True):
            self.check(index, model, by_record(rows["loss"], records))
            self.check(index, model, by_record(rows["divergence"], records))
        return {"tokens": np.concatenate([totals["tokens"], partial], axis=1)}

    def comparisons(self, totals: Totals) -> list[list[NDArray[Any]]]:
        """Return each tested model's TOKEN_COMPARISON rows for each record, once all are scored."""
        return [by_record(rows, self.records) for rows in totals["tokens"]]


def _beside_base(
    outputs: Sequence[ModelOutput], targets: NDArray[np.int32], threads: int | None
) -> NDArray[Any]:
    """Compare the other outputs with the first: (tested models, targets)."""
    base, *tested = outputs
    compared = np.empty((len(tested), len(targets)), TOKEN_COMPARISON)
    for tile in cut(len(targets)):
        slabs = _slabs(base.head.logits(base.hidden[tile]), threads)
        for rows, output in zip(compared, tested, strict=True):
            rows[tile] = _compare(slabs, output.head.logits(output.hidden[tile]), targets[tile], threads)
    return compared


def _slabs(logits: NDArray[np.float32], threads: int | None) -> dict[int, Distributions]:
    """Return the base's distributions a few rows at a time, keyed by their first row."""
    return dict(
        over_slabs(lambda rows: (rows.start, Distributions.of_logits(logits[rows])), logits.shape, threads)
    )


def _compare(
    slabs: dict[int, Distributions],
    logits: NDArray[np.float32],
    targets: NDArray[np.int32],
    threads: int | None,
) -> NDArray[Any]:
    def compare(rows: slice) -> NDArray[Any]:
        return compare_rows(slabs[rows.start], Distributions.of_logits(logits[rows]), targets[rows])

    return np.concatenate(over_slabs(compare, logits.shape, threads))
