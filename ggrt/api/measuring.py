"""`ggrt.perplexity` and `ggrt.imatrix`: the commands' jobs, over a loaded model or a file."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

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
from ggrt.evaluate.statistics import Moments
from ggrt.evaluate.texts import scored_windows
from ggrt.jobs.resuming import Progress, run_job
from ggrt.runtime.header import Header
from ggrt.runtime.settings import Settings
from ggrt.runtime.sharing import SharedModel

Text: TypeAlias = str | os.PathLike[str] | Sequence[os.PathLike[str]]
OnProgress: TypeAlias = Callable[[float, int], object]

_LONGEST_PATH = 4096


@dataclass(frozen=True, kw_only=True)
class Perplexity:
    value: float
    uncertainty: float  # one standard error
    chunks: int
    scored_tokens: int


def perplexity(
    model: Model | StrPath,
    text: Text,
    *,
    context: int = 512,
    chunks: int | None = None,
    progress: OnProgress | None = None,
) -> Perplexity:
    """Score up to `chunks` chunks of `context` tokens, as `ggrt perplexity` does.

    `text` is the text itself, or the Path of a file, or several Paths.
    `progress` gets the chunks done and their total. If it raises, the same call later resumes.
    """
    context, chunks = arguments.whole("context", context, 1), arguments.optional_count("chunks", chunks)
    settings, on_progress = Settings(context=context), _reporting(progress)
    finish_closing()
    with PublicCall():
        corpus, (header, loaded) = _corpus(text), _header_of(model)
        job = PerplexityJob([header], scored_windows(header, corpus, context, chunks), settings.batch)
        *_, loss = job.estimates(run_job(job, settings, loaded=loaded, on_progress=on_progress), Moments())
    value, uncertainty = loss.mean.exponential()
    return Perplexity(value=value, uncertainty=uncertainty, chunks=len(job.windows), scored_tokens=loss.count)


def imatrix(
    model: Model | StrPath,
    text: Text,
    output: StrPath,
    *,
    context: int = 512,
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
        corpus, (header, loaded) = _corpus(text), _header_of(model)
        written = Collection(header, corpus, request, Settings(context=context)).run(
            loaded=loaded, on_progress=on_progress
        )
    warn_of_gaps(measure_coverage(written, header.graph))


def _header_of(model: Model | StrPath) -> tuple[Header, SharedModel | None]:
    """Return a model's header, and the model itself if it is loaded."""
    if isinstance(model, Model):
        shared = model._loaded.shared
        return shared.header, shared
    check_compiler()
    return Header.read(arguments.model("model", model)), None


def _corpus(text: Text) -> Corpus:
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
