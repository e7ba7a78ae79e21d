"""From a text to a model's measurements, which are saved after every chunk."""

import hashlib
import logging
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from ggrt.errors import InputError, ModelError, smaller, use
from ggrt.jobs.resuming import Progress, ignore
from ggrt.quantizing.gradients.backpropagation import backpropagate, needs_of
from ggrt.quantizing.gradients.rule import Run
from ggrt.quantizing.gradients.sensitivity import Sensitivities, no_sensitivities
from ggrt.quantizing.matrices import Matrix, check_finite
from ggrt.quantizing.measurements import (
    VERSION,
    Measurements,
    Subject,
    digest_in_version_1,
    ran_alike_in_version_1,
)
from ggrt.quantizing.samples import FEWEST_TOKENS, Chunks, Measured
from ggrt.quantizing.workers import Workers
from ggrt.runtime.header import Header
from ggrt.runtime.machine import resident_bytes
from ggrt.storage import cache_folder, check_writable
from ggrt.system import available_memory

_MARGIN = 192 << 20  # for the kernel compiler, BLAS's buffers, and what the allocator keeps

_log = logging.getLogger("ggrt")


def read_finished(model: Header, matrices: Sequence[Matrix], path: Path) -> Measurements:
    if not path.exists():
        raise InputError(f"{path} does not exist", "give a text with -f, and it will be made")
    found = Measurements.read(path, model, matrices)
    if found.chunks_done < found.subject.chunks:
        raise InputError(
            f"{path} has only {found.chunks_done} of its {found.subject.chunks} chunks",
            "give the -f, -c and --chunks that it was begun with",
        )
    return found


def measure(
    ways: Sequence[tuple[Measured, Chunks]],
    matrices: Sequence[Matrix],
    path: Path | None,
    workers: Workers,
    *,
    memory: int | None = None,
    on_progress: Callable[[Progress], None] = ignore,
) -> Measurements:
    """Measure a model's sensitivities in the first of some `ways`, or in any that `path` has begun with.

    With None, that is a file in the cache folder for this model and text.
    """
    model, subjects = ways[0][0].model, [_subject(*way) for way in ways]
    path = path or _cached(model, subjects)
    found = _so_far(path, model, subjects, matrices)
    used, chunks = ways[subjects.index(found.subject)]
    model = used.model
    if (first := found.chunks_done) == len(chunks):
        _log.info("using the measurements in %s", path)
        return found

    check_writable(path)
    steps = used.steps(chunks)
    longest = max(len(sample.text.tokens) for step in steps for sample in step)
    tapes = _tapes_that_fit(model, found.sums, longest, workers.threads, memory)
    model.file.check_unchanged()
    check_finite(model.file)
    if len(chunks) == 1 and len(chunks[0]) < FEWEST_TOKENS:
        _log.warning("the text makes only one chunk; so short a text gives rough measurements")
    _log.info("measuring %d chunks of %d tokens, into %s", len(chunks), max(map(len, chunks)), path)
    if first:
        _log.info("resuming after chunk %d", first)
    done, start = float(first), time.perf_counter()

    def advance(of_chunk: float, share: float) -> None:
        nonlocal done
        done = min(done + of_chunk * share, len(chunks))
        seconds = (time.perf_counter() - start) / (done - first) * (len(chunks) - done)
        on_progress(Progress(round(done, 6), len(chunks), seconds))

    for index, samples in enumerate(steps[first:], first):
        random, tokens = np.random.default_rng(index), sum(len(sample.text.tokens) for sample in samples)
        try:
            for sample in samples:
                with np.errstate(all="ignore"):
                    backpropagate(
                        model.graph,
                        Run(sample.text.tokens, sample.first_output, workers, found.sums, random),
                        partial(sample.gradient, random),
                        first_size=sample.text.first_size,
                        tapes=tapes,
                        folder=path.parent,
                        on_step=partial(advance, len(sample.text.tokens) / tokens),
                    )
            model.file.check_unchanged()
            _check_sums(model, found.sums, index)
            found = found._replace(chunks_done=index + 1)
            found.write(path)
        except BrokenPipeError:
            raise
        except OSError as error:
            raise InputError(
                f"cannot write {path}: {error.strerror}", "mend that, and the same command will resume"
            ) from None
    return found


def _subject(used: Measured, chunks: Chunks) -> Subject:
    text = hashlib.sha256(np.concatenate([chunk[:-1] for chunk in chunks]).astype("<i4").tobytes())
    scored = sum(sample.scored for chunk in chunks for sample in used.samples(chunk))
    return Subject(used.model.digest, text.hexdigest(), len(chunks), scored)


def _cached(model: Header, subjects: Sequence[Subject]) -> Path:
    """Return the file in the cache folder for a subject. One that an earlier version began keeps its name."""
    folder = cache_folder("measurements")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        remedy = use("name another place with", measurements=None)
        raise InputError(f"{folder}: {error.strerror}", remedy, "set GGRT_CACHE to another folder") from None
    times = [shard.stamp.modified_ns for shard in model.stored.mappings]
    keys: list[tuple[object, ...]] = [(version, *each) for version in (VERSION, 2) for each in subjects]
    alike = (each for each in subjects if ran_alike_in_version_1(model, each))
    keys += [(1, digest_in_version_1(model), *each[1:], times) for each in alike]
    paths = [folder / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.gguf" for key in keys]
    return next(filter(Path.exists, paths), paths[0])


def _so_far(
    path: Path, model: Header, subjects: Sequence[Subject], matrices: Sequence[Matrix]
) -> Measurements:
    if not path.exists():
        return Measurements(subjects[0], 0, no_sensitivities(matrices))
    found = Measurements.read(path, model, matrices)
    if found.subject not in subjects:
        raise InputError(
            f"{path} was measured with another text, -c or --chunks",
            "leave -f out to use it as it is, or name another file",
        )
    return found


def measuring_bytes(model: Header, sums: Sensitivities, tokens: int, threads: int) -> int:
    """Return the least memory that measuring adds to the process's.

    The sums are counted too, since they are mostly untouched so far, and so not yet resident.
    """
    sum_bytes = sum(part.nbytes for sensitivity in sums.values() for part in sensitivity)
    return needs_of(model.graph, tokens, threads).memory + _MARGIN + sum_bytes


def _tapes_that_fit(model: Header, sums: Sensitivities, tokens: int, threads: int, memory: int | None) -> int:
    """Return how many segments have room to keep their tapes, or refuse if memory is too small."""
    needs, least = needs_of(model.graph, tokens, threads), measuring_bytes(model, sums, tokens, threads)
    free, allowed = available_memory(), None if memory is None else memory - resident_bytes()
    if free < least:
        raise InputError(
            f"measuring takes {(least - free >> 20) + 1} MiB more RAM than is free",
            "free some",
            smaller("context", "threads"),
        )
    if allowed is not None and allowed < least:
        # What a process starts with varies a little, so the next run gets some slack.
        enough = ((least + resident_bytes() >> 24) + 2) << 4
        raise InputError(
            "the limit on memory is too small to measure in",
            use(memory=f"{enough}MiB"),
            smaller("context", "threads"),
        )
    # The rest of free RAM is best left to the model's pages.
    return min((free - least) // 2, (free if allowed is None else allowed) - least) // needs.tape


def _check_sums(model: Header, sums: Sensitivities, chunk: int) -> None:
    for matrix, sensitivity in reversed(sums.items()):
        if not all(np.isfinite(part).all() for part in sensitivity):
            raise ModelError(
                f"{model.file.path}: in chunk {chunk + 1}, the gradient of {matrix.name} is not finite",
                "download or convert the model again",
            )
