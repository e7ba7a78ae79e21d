"""`ggrt.perplexity`, `multiple_choice` and `imatrix`: the commands' jobs, over a loaded model or a file."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from ggrt.api import arguments
from ggrt.api.arguments import StrPath
from ggrt.api.boundary import PublicCall, check_compiler, reporting
from ggrt.api.model import Model
from ggrt.api.resource import finish_closing
from ggrt.calibration.collection import Collection
from ggrt.calibration.coverage import measure_coverage, warn_of_gaps
from ggrt.calibration.request import ImatrixRequest
from ggrt.datasets.corpus import Corpus
from ggrt.errors import InputError, refuse
from ggrt.evaluate.perplexity import PerplexityJob
from ggrt.evaluate.replies import RepliesJob, scored_replies
from ggrt.evaluate.statistics import Moments
from ggrt.evaluate.tasks import SUITES, TaskJob, accuracy
from ggrt.evaluate.texts import scored_windows
from ggrt.jobs.resuming import Progress, run_job
from ggrt.runtime.header import Header
from ggrt.runtime.settings import Settings
from ggrt.runtime.sharing import SharedModel

Text: TypeAlias = str | os.PathLike[str] | Sequence[os.PathLike[str]]
OnProgress: TypeAlias = Callable[[float, int], object]

CHUNK_TOKENS = 512
_LONGEST_PATH = 4096


@dataclass(frozen=True, kw_only=True)
class Perplexity:
    value: float
    uncertainty: float  # one standard error
    chunks: int
    scored_tokens: int
    records: Sequence[dict[str, Any]] = field(default=(), hash=False, repr=False)  # with `assistant_only`


@dataclass(frozen=True, kw_only=True)
class Accuracy:
    value: float  # the share of the tasks that were answered rightly
    uncertainty: float  # one standard error
    answers: Sequence[dict[str, Any]] = field(hash=False, repr=False)


def perplexity(
    model: Model | StrPath,
    text: Text,
    *,
    context: int | None = None,
    chunks: int | None = None,
    assistant_only: bool = False,
    progress: OnProgress | None = None,
) -> Perplexity:
    """Score up to `chunks` chunks of `context` tokens, by default 512, as `ggrt perplexity` does.

    `text` is the text itself, or the Path of a file, or several Paths.
    With `assistant_only` each chat is a chunk, by default as long as the model was trained on.
    `progress` gets the chunks done and their total. If it raises, the same call later resumes.
    """
    context, chunks = arguments.optional_count("context", context), arguments.optional_count("chunks", chunks)
    on_progress = _reporting(progress)
    finish_closing()
    with PublicCall():
        corpus, (header, loaded) = corpus_of(text), _header_of(model)
        context = context or (header.hyperparameters.trained_context if assistant_only else CHUNK_TOKENS)
        settings = _settings(context, loaded)
        run = partial(run_job, settings=settings, loaded=loaded, on_progress=on_progress)
        if assistant_only:
            replies = RepliesJob([header], scored_replies(header, corpus, context, chunks), settings.batch)
            totals = run(replies)
            loss, records = sum(replies.losses(totals), Moments()), replies.figures(totals)
            return _perplexity(loss, len(records), records)
        job = PerplexityJob([header], scored_windows(header, corpus, context, chunks), settings.batch)
        *_, loss = job.estimates(run(job), Moments())
        return _perplexity(loss, len(job.windows), ())


def multiple_choice(
    model: Model | StrPath,
    tasks: StrPath | Sequence[StrPath],
    *,
    context: int = CHUNK_TOKENS,
    count: int | None = None,
    progress: OnProgress | None = None,
) -> Accuracy:
    """Score a file of tasks, or several, as `ggrt perplexity --multiple-choice` does.

    A task may take four times `context` tokens. `count` draws so many tasks, and `progress` counts choices.
    """
    context, count = arguments.whole("context", context, 1), arguments.optional_count("count", count)
    paths, on_progress, suite = task_paths(tasks), _reporting(progress), SUITES["multiple-choice"]
    finish_closing()
    with PublicCall():
        chosen, (header, loaded) = suite.tasks(paths, count), _header_of(model)
        settings = _settings(context, loaded)
        job = TaskJob(header, suite, chosen, settings.batch, context)
        answers = list(job.answers(run_job(job, settings, loaded=loaded, on_progress=on_progress)))
    return Accuracy(**accuracy(answers)._asdict(), answers=[answer.figures() for answer in answers])


def imatrix(
    model: Model | StrPath,
    text: Text,
    output: StrPath,
    *,
    context: int = CHUNK_TOKENS,
    chunks: int | None = None,
    process_output: bool = False,
    parse_special: bool = False,
    progress: OnProgress | None = None,
) -> None:
    """Write an importance matrix to `output`, as `ggrt imatrix` does. See `perplexity` for the arguments.

    `process_output` collects for the output layer too. `parse_special` lets the text spell control tokens.
    """
    context, on_progress = arguments.whole("context", context, 1), _reporting(progress)
    request = ImatrixRequest(
        arguments.path("output", output),
        chunks=arguments.optional_count("chunks", chunks),
        process_output=bool(process_output),
        parse_special=bool(parse_special),
    )
    finish_closing()
    with PublicCall():
        corpus, (header, loaded) = corpus_of(text), _header_of(model)
        written = Collection(header, corpus, request, _settings(context, loaded)).run(
            loaded=loaded, on_progress=on_progress
        )
    warn_of_gaps(measure_coverage(written, header.graph))


def task_paths(tasks: StrPath | Sequence[StrPath]) -> list[Path]:
    several = isinstance(tasks, list | tuple) and tasks
    return [arguments.path("tasks", each) for each in several or [tasks]]


def _perplexity(loss: Moments, chunks: int, records: Sequence[dict[str, Any]]) -> Perplexity:
    figure = loss.mean.exponential()._asdict()
    return Perplexity(**figure, chunks=chunks, scored_tokens=loss.count, records=records)


def _settings(context: int, loaded: SharedModel | None) -> Settings:
    """Return a job's settings, with the cache types of a model that is loaded."""
    own = loaded.settings if loaded else Settings()
    return Settings(context=context, key_type=own.key_type, value_type=own.value_type)


def _header_of(model: Model | StrPath) -> tuple[Header, SharedModel | None]:
    """Return a model's header, and the model itself if it is loaded."""
    if isinstance(model, Model):
        shared = model._loaded.shared
        return shared.header, shared
    check_compiler()
    return Header.read(arguments.model("model", model)), None


def corpus_of(text: Text) -> Corpus:
    if isinstance(text, str):
        # Scoring the name of a file would give a figure that looks like any other.
        if len(text) < _LONGEST_PATH and os.path.isfile(text):  # noqa: PTH113  (it never raises)
            raise InputError(f"a str is the text itself, but {text!r:.80} names a file", "give it as a Path")
        return Corpus(texts=[text])
    files = list(text) if isinstance(text, Sequence) else [text]
    if not files or not all(isinstance(file, os.PathLike) for file in files):
        refuse("text", text, "a str, the Path of a file, or a list of Paths")
    return Corpus([arguments.path("text", file) for file in files])


def _reporting(progress: OnProgress | None) -> Callable[[Progress], None]:
    report = reporting(progress)
    return lambda now: report(now.done, now.chunks)
