"""The text that a model's rounding is calibrated on, and the plan for running the model over it."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from ggrt.calibration.sampled import CannotSampleError, sample_texts
from ggrt.errors import InputError, Notice, smaller
from ggrt.evaluate.texts import bos_of, tokens_of
from ggrt.evaluate.windows import Windows
from ggrt.formats.imatrix import base_name
from ggrt.formats.metadata import MetadataValue
from ggrt.jobs.resuming import Progress, ignore
from ggrt.quantizing.gradients.sensitivity import no_sensitivities
from ggrt.quantizing.matrices import Matrix
from ggrt.quantizing.measuring import measuring_bytes
from ggrt.quantizing.moments.stages import Stages, plan_stages
from ggrt.quantizing.request import ALL_CHUNKS, QuantizeRequest
from ggrt.quantizing.samples import MOST_TOKENS, Chunks, as_used, spread
from ggrt.quantizing.workers import thread_count
from ggrt.runtime.header import Header
from ggrt.runtime.settings import Settings
from ggrt.scheduler.work import check_positions

KEY_PREFIX = "quantize.calibration."
METHOD = "second moments"
SAMPLED = "sampled by the model"  # in place of a dataset's name
USUAL_TOKENS = 32_768  # at most, of a text
USUAL_SAMPLES = 64  # without one
_FEWEST_SAMPLES, _MOST_SAMPLES = 16, 4096
_SAMPLES_PER_CHUNK = 0.6  # Many replies end early, so this gives about half as many tokens as the text has.


@dataclass(frozen=True, eq=False)
class Calibration:
    model: Header
    chunks: Chunks  # each runs from position 0
    datasets: Sequence[str]  # their names, without folders
    settings: Settings
    stages: Stages
    unsampled: int = 0  # texts that the model has yet to sample
    insists: bool = False  # whether the run is refused if the model cannot
    earlier_chunks: Chunks = ()  # those of the text that versions 1 and 2 of the measurements took

    @classmethod
    def of(
        cls, model: Header, matrices: Sequence[Matrix], request: QuantizeRequest, *, measured: bool = False
    ) -> Self:
        """Read the request's text, and refuse what cannot run. This is quick, and samples nothing yet.

        If the model is to be `measured` too, the memory that a refusal asks for does for both.
        """
        settings = Settings(threads=request.threads, memory=request.memory, gpus=request.gpus)
        context = request.context or model.hyperparameters.trained_context
        check_positions(model.graph, context)
        chunks, earlier = _chunks_of(model, request, context) if request.corpus.names else ([], [])
        datasets = [base_name(name) for name in request.corpus.names]
        if samples := _samples_for(model, request, len(chunks)):
            datasets.append(SAMPLED)
        else:
            context = len(chunks[0])
        model.note_context(context)
        threads = thread_count(request.threads)
        other = (
            measuring_bytes(as_used(model).model, no_sensitivities(matrices), context, threads)
            if measured
            else 0
        )
        stages = plan_stages(model.graph, matrices, context, settings, threads, other)
        return cls(model, chunks, datasets, settings, stages, samples, bool(request.sample_text), earlier)

    def sampled(self, on_progress: Callable[[Progress], None] = ignore) -> Self:
        """Return the calibration with the texts that the model is to sample among its chunks."""
        if not self.unsampled:
            return self
        try:
            texts = sample_texts(
                self.model, self.settings, self.stages.work.context, self.unsampled, on_progress
            )
        except CannotSampleError as error:
            if self.insists:
                raise
            cause = f"{error.cause}, so only the given text is used, and other kinds of text will gain little"
            logging.getLogger("ggrt").warning(Notice(cause, *error.remedies, "give a text of many kinds"))
            return replace(self, datasets=self.datasets[:-1], unsampled=0)
        return replace(self, chunks=[*self.chunks, *texts], unsampled=0)

    @property
    def tokens(self) -> int:
        return sum(map(len, self.chunks))

    @cached_property
    def keys(self) -> dict[str, MetadataValue]:
        """What the quantized file says of its calibration."""
        sizes = [len(chunk) for chunk in self.chunks]
        keys: dict[str, MetadataValue] = {
            "method": METHOD,
            "datasets": list(self.datasets),
            "digest": hashlib.sha256(np.concatenate([sizes, *self.chunks]).astype("<i4").data).hexdigest(),
            "tokens": self.tokens,
            "chunks": len(self.chunks),
        }
        return {KEY_PREFIX + key: value for key, value in keys.items()}


def _samples_for(model: Header, request: QuantizeRequest, chunks: int) -> int:
    """Count the texts that the model is to sample.

    Rounding that is fitted to one kind of text can harm other kinds, so by default they join any corpus.
    """
    if not chunks:
        count = USUAL_SAMPLES if request.chunks in (None, ALL_CHUNKS) else request.chunks
        if count > _MOST_SAMPLES:
            raise InputError(f"a model samples at most {_MOST_SAMPLES} texts", smaller("chunks"))
        return count
    wanted = model.writes_text if request.sample_text is None else request.sample_text
    return min(max(_FEWEST_SAMPLES, round(_SAMPLES_PER_CHUNK * chunks)), _MOST_SAMPLES) if wanted else 0


def _chunks_of(model: Header, request: QuantizeRequest, context: int) -> tuple[Chunks, Chunks]:
    """Return the chunks to calibrate on, and the `earlier_chunks`. Each is framed as the model wants."""
    tokens = tokens_of(model, request.corpus, parse_special=request.parse_special)
    whole = Windows.halves(tokens, context, None, None)

    def taken(usual_tokens: int) -> Chunks:
        chunks = whole.tokens[spread(range(len(whole)), request.chunks or max(1, usual_tokens // whole.size))]
        if (bos := bos_of(model)) is not None:
            chunks[:, 0] = bos
        if model.tokenizer.add_eos and model.tokenizer.eos is not None:
            chunks[:, -1] = model.tokenizer.eos
        return list(chunks)

    return taken(USUAL_TOKENS), taken(MOST_TOKENS)
