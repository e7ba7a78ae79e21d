"""Perplexity of the assistant's turns of chats, with a figure for each chat."""

import logging
import math
from collections.abc import Iterable, Sequence
from contextlib import closing
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggrt.datasets.corpus import Corpus
from ggrt.datasets.turns import Reply, replies_in
from ggrt.errors import InputError, Notice, larger
from ggrt.evaluate.passages import Passage, PassageJob, Record, by_record, log_probabilities
from ggrt.evaluate.statistics import Moments
from ggrt.jobs.job import ModelOutput, Totals
from ggrt.runtime.header import Header

_log = logging.getLogger("ggrt")


def scored_replies(header: Header, corpus: Corpus, context: int, most: int | None) -> list[Record]:
    """Return the first `most` chats, or all, to be scored on the replies in their first `context` tokens."""
    records, chats, cut = [], 0, 0
    with closing(replies_in(corpus.documents, header.metadata, header.tokenizer)) as laid_out:
        for place, replies in islice(laid_out, most):
            chats += 1
            passages, whole = _passages(replies, context)
            cut += not whole
            if passages:
                records.append(Record(place, passages))
    if not records:
        where = f" in its first {context} tokens" if cut else ""
        raise InputError(
            f"there is nothing to score: no chat has a turn of the assistant's{where}",
            larger("context") if cut else "give whole chats",
        )
    if cut:
        cause = f"{cut} of {chats} chats are longer than {context} tokens, and the rest of them is not scored"
        _log.warning(Notice(cause, larger("context")))
    if len(records) < chats:
        _log.warning("%d of %d chats have no turn of the assistant's to score", chats - len(records), chats)
    return records


class RepliesJob(PassageJob[list[NDArray[np.float64]]]):
    """Totals each chat's losses, and their squares."""

    name = "replies"

    def start(self) -> Totals:
        return {"sums": np.empty((0, 2))}

    def measure(self, index: int, outputs: Sequence[ModelOutput]) -> list[NDArray[np.float64]]:
        (output,) = outputs
        hidden = output.hidden[self.scored_rows(index)]
        scores = log_probabilities(output.head, hidden, self.passages_of(index))
        return by_record(-np.concatenate(scores), self.records_of(index))

    def fold(self, totals: Totals, index: int, partial: list[NDArray[np.float64]]) -> Totals:
        self.check(index, self.models[0], partial)
        sums = [(losses.sum(), np.square(losses).sum()) for losses in partial]
        return {"sums": np.concatenate([totals["sums"], sums])}

    def losses(self, totals: Totals, first: int = 0) -> list[Moments]:
        """Return the moments of each chat's loss, from chat `first` on, as far as they have been scored."""
        done = zip(self.records[first:], totals["sums"][first:].tolist(), strict=False)
        return [Moments(record.scored_tokens, *sums) for record, sums in done]

    def figures(self, totals: Totals) -> list[dict[str, Any]]:
        """Describe each chat's result, as JSON."""
        return [
            record_figures(record.place, loss.count, loss.total)
            for record, loss in zip(self.records, self.losses(totals), strict=True)
        ]


def record_figures(place: str, tokens: int, loss: float) -> dict[str, Any]:
    """Describe a record's total loss as JSON."""
    return {"place": place, "scored_tokens": tokens, "logprob": -loss, "perplexity": math.exp(loss / tokens)}


def _passages(replies: Iterable[Reply], context: int) -> tuple[list[Passage], bool]:
    """Join the replies that continue one another. Say too whether they all fit in `context` tokens."""
    passages: list[Passage] = []
    for tokens, start in replies:
        if start < len(kept := tokens[:context]):
            before = passages[-1] if passages else None
            if before and len(before.tokens) <= start and kept[: len(before.tokens)] == before.tokens:
                skipped = before.skipped.union(range(len(before.tokens), start))
                passages[-1] = Passage(kept, before.first_scored, skipped)
            else:
                passages.append(Passage(kept, start))
        if len(tokens) > context:
            return passages, False
    return passages, True
