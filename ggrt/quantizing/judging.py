"""Measure what written quants have lost, through the runner, on chunks that played no part in making them."""

import math
from collections.abc import Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggrt.arch.pooling import Pooling
from ggrt.embedding.embedder import Embedder, embedding_work, normalised
from ggrt.evaluate.comparison import LiveBaseJob
from ggrt.evaluate.windows import Windows
from ggrt.graph.graph import CLASSES
from ggrt.jobs.engine import Engine
from ggrt.jobs.resuming import ignore
from ggrt.quantizing.samples import Chunks, Measured, spread
from ggrt.runtime.header import Header
from ggrt.runtime.loader import open_fitted
from ggrt.runtime.settings import Settings

_FEWEST_CHUNKS, _MOST_HELD_OUT = 8, 8
_ONE_IN = 16
_SUREST = 1e-7  # the nearest to 0 or 1 that an f32 probability is trusted


class Loss(NamedTuple):
    """How far a quant's results are from its source's."""

    name: str  # of the measure
    value: float
    held_out: str | None = None  # what it was measured on. If nothing, it is a prediction.


def hold_out(chunks: Chunks) -> tuple[Chunks, Chunks]:
    """Return the chunks to work with, and a few others to judge by. A short text can spare none."""
    count = min(max(1, len(chunks) // _ONE_IN), _MOST_HELD_OUT) if len(chunks) >= _FEWEST_CHUNKS else 0
    held = spread(range(len(chunks)), 2 * count)[1::2]
    return [each for number, each in enumerate(chunks) if number not in held], [chunks[each] for each in held]


def loss_of(pooling: Pooling | None, divergence: float, held_out: str | None = None) -> Loss:
    """Name a divergence. That of embeddings and scores is half the square of their change."""
    if pooling is Pooling.RANK:
        return Loss("RMS change of a score", math.sqrt(2 * divergence), held_out)
    return Loss("cosine distance" if pooling else "KL divergence", divergence, held_out)


def judge(base: Measured, quants: Sequence[Header], chunks: Chunks, settings: Settings) -> list[Loss]:
    if base.pooling is None:
        return _by_logits(base.model, quants, chunks, settings)
    texts = [sample.text for chunk in chunks for sample in base.samples(chunk)]
    pooling, (result,) = base.pooling, base.model.graph.results

    def results(model: Header) -> NDArray[np.floating[Any]]:
        work = embedding_work(model, settings, max(len(text.tokens) for text in texts))
        with open_fitted(model, work, settings) as (_, runner):
            rows = np.concatenate(list(Embedder(runner).run(texts, pooling)))
        if pooling is not Pooling.RANK:
            return normalised(rows, 2)
        if rows.shape[1] < model.graph.results[CLASSES].width:  # the chance of "yes", whose logit is wanted
            chances = rows.astype(np.float64).clip(_SUREST, 1 - _SUREST)
            return np.asarray(np.log(chances / (1 - chances)))
        return rows

    wanted = results(base.model)
    changes = (np.square(results(quant.making(result)) - wanted).sum(axis=1).mean() for quant in quants)
    return [loss_of(pooling, float(change) / 2, f"{len(texts)} held-out texts") for change in changes]


def _by_logits(base: Header, quants: Sequence[Header], chunks: Chunks, settings: Settings) -> list[Loss]:
    size = min(map(len, chunks))  # sampled texts differ in length
    windows = Windows.halves(np.concatenate([chunk[:size] for chunk in chunks]), size, None, None)
    job = LiveBaseJob(base, list(quants), windows, size, settings.threads)
    with closing(Engine(job, settings)) as engine:
        compared = np.hstack([each.partial for each in engine.run(range(len(job.batches)), ignore)])
    held_out = f"{compared.shape[1]:,} held-out tokens"
    return [loss_of(None, float(rows["divergence"].mean()), held_out) for rows in compared]
