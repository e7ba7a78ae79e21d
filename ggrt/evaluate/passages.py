"""Passages: texts of any length that start with an empty cache, and of which some tokens are scored."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggrt.evaluate.windows import MAX_MEAN_LOSS, broken_model
from ggrt.jobs.job import MAX_CHUNKS_IN_BATCH, Chunk, Head, Job, Partial
from ggrt.runtime.header import Header

_MOST_RECURRENT_RECORDS = 8  # in a batch. Each takes two recurrent states, which can be 150 MiB each.


class Passage(NamedTuple):
    tokens: list[int]
    first_scored: int  # at least 1, since nothing predicts the first token
    skipped: frozenset[int] = frozenset()  # later positions that are not scored, such as a user's turns

    @property
    def scored(self) -> list[int]:
        return [at for at in range(self.first_scored, len(self.tokens)) if at not in self.skipped]

    @property
    def targets(self) -> list[int]:
        return [self.tokens[at] for at in self.scored]


class Record(NamedTuple):
    """A task's candidates, or the passages of a chat. The start that they share is run once."""

    place: str  # in its file
    passages: list[Passage]

    @property
    def scored_tokens(self) -> int:
        return sum(len(passage.scored) for passage in self.passages)


def log_probabilities(head: Head, hidden: NDArray[np.float32], passages: list[Passage]) -> list[NDArray[Any]]:
    """Score each passage's targets, in f64, from the hidden states that predict them."""
    targets = [passage.targets for passage in passages]
    scores = head.log_probabilities(hidden, list(itertools.chain(*targets)))
    return np.split(scores.astype(np.float64), list(itertools.accumulate(map(len, targets[:-1]))))


class PassageJob(Job[Partial]):
    """A job over records. Each passage is a chunk, and those of one record take turns in a sequence."""

    def __init__(self, models: list[Header], records: list[Record], batch_tokens: int) -> None:
        self.models, self.records = models, records
        self.longest = max(len(passage.tokens) for record in records for passage in record.passages)
        most = _MOST_RECURRENT_RECORDS if models[0].graph.states else MAX_CHUNKS_IN_BATCH
        self._records_in_batch = min(max(1, batch_tokens // self.longest), most)
        self.batches = [
            [Chunk(each.tokens[:-1], each.first_scored - 1, record) for record, each in self._turns(index)]
            for index in range(math.ceil(len(records) / self._records_in_batch))
        ]

    def settings(self) -> dict[str, object]:
        passages = [record.passages for record in self.records]
        skipped = [sorted(passage.skipped) for own in passages for passage in own]
        return {
            "scored tokens": [[passage.tokens[-1] for passage in own] for own in passages],
            **({"scored turns": skipped} if any(skipped) else {}),
        }

    def records_of(self, batch: int) -> list[Record]:
        return self.records[batch * self._records_in_batch : (batch + 1) * self._records_in_batch]

    def passages_of(self, batch: int) -> list[Passage]:
        return [passage for record in self.records_of(batch) for passage in record.passages]

    def scored_rows(self, batch: int) -> list[int]:
        """Return the rows of a batch's hidden states that predict its targets, a record after another."""
        rows: list[list[int]] = [[] for _ in self.records_of(batch)]
        start = 0
        for record, passage in self._turns(batch):
            rows[record] += [start + at - passage.first_scored for at in passage.scored]
            start += len(passage.tokens) - passage.first_scored
        return list(itertools.chain(*rows))

    def check(self, batch: int, model: Header, scores: Sequence[NDArray[Any]]) -> None:
        """Refuse what only a broken model gives. There are scores for each of the batch's records."""
        for record, own in zip(self.records_of(batch), scores, strict=True):
            with np.errstate(all="ignore"):
                if not abs(own.mean()) < MAX_MEAN_LOSS:
                    raise broken_model(model, record.place)

    def _turns(self, batch: int) -> list[tuple[int, Passage]]:
        """List a batch's passages with their records' indices: all the first ones, then the second ones."""
        turns = itertools.zip_longest(*(record.passages for record in self.records_of(batch)))
        return [(record, passage) for turn in turns for record, passage in enumerate(turn) if passage]


def by_record(values: NDArray[Any], records: Sequence[Record]) -> list[NDArray[Any]]:
    """Split an array that has a value for each scored token."""
    return np.split(values, list(itertools.accumulate(record.scored_tokens for record in records[:-1])))
