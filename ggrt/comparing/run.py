"""Measure quants against their base."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ggrt.comparing.folders import disk_size
from ggrt.datasets.corpus import Corpus
from ggrt.errors import ModelError
from ggrt.evaluate.comparison import LiveBaseJob, PassageComparisonJob
from ggrt.evaluate.divergence import Divergence
from ggrt.evaluate.passages import Record
from ggrt.evaluate.replies import record_figures, scored_replies
from ggrt.evaluate.summary import Size, quantization
from ggrt.evaluate.task_files import Task
from ggrt.evaluate.tasks import MULTIPLE_CHOICE, Answer, accuracy
from ggrt.evaluate.texts import scored_windows
from ggrt.formats.gguf_file import GgufFile
from ggrt.formats.metadata import Metadata
from ggrt.formats.naming import model_name
from ggrt.jobs.resuming import Progress, ignore, run_job
from ggrt.printable import one_line
from ggrt.runtime.header import Header
from ggrt.runtime.settings import Settings

# What is scored: chunks of text, the assistant's turns of chats, or multiple-choice tasks.
Scope: TypeAlias = Literal["text", "replies", "tasks"]
_Rows: TypeAlias = list[
    list[NDArray[Any]]
]  # of TOKEN_COMPARISON: for each quant and chunk, or task and choice

_LONGEST_TITLE = 80


class Entry(NamedTuple):
    model: str  # its path
    name: str  # enough of the path to tell it from the others
    type: str
    bytes: int
    bits_per_weight: float


class Comparison(NamedTuple):
    context: int  # the most tokens in a chunk
    base: Entry
    quants: list[tuple[Entry, Divergence]]
    title: str  # the model's name
    texts: list[str]  # the names of the files that were scored, without their folders
    metadata: Metadata  # of the base
    places: Sequence[str] = ()  # of the chats or the tasks, which are then the chunks
    answers: Sequence[list[Answer]] = ()  # to tasks, for each of `entries`

    @property
    def entries(self) -> list[Entry]:
        return [self.base, *(entry for entry, _ in self.quants)]

    def record_figures(self, model: int) -> dict[str, Any]:
        """Describe, as JSON, how one of `entries` did on each chat or task."""
        _, found = self.quants[max(0, model - 1)]
        counts, losses = found.chunk_tokens.tolist(), found.chunk_losses if model else found.base_chunk_losses
        records = list(map(record_figures, self.places, counts, losses))
        for record, total in zip(records, found.chunk_divergences.tolist() if model else (), strict=False):
            record["kl_divergence"] = total / record["scored_tokens"]
        if not self.answers:
            return {"records": records} if records else {}
        answers = [answer.figures() for answer in self.answers[model]]
        return {"records": records, "accuracy": accuracy(self.answers[model])._asdict(), "answers": answers}


def scope_of(assistant_only: bool, multiple_choice: bool) -> Scope:
    return "tasks" if multiple_choice else "replies" if assistant_only else "text"


def compare(
    base: Header,
    quants: Sequence[Path],
    corpus: Corpus,
    chunks: int | None,
    settings: Settings,
    *,
    scope: Scope = "text",
    on_job: Callable[[LiveBaseJob | PassageComparisonJob], None] = ignore,
    on_progress: Callable[[Progress], None] = ignore,
) -> Comparison:
    """Compare on the first `chunks` chunks or chats, or on so many tasks, or on all."""
    tested = [Header.read(path, settings.corrections) for path in quants]
    for header in tested:
        if _vocabulary(header) != _vocabulary(base):
            raise ModelError(
                f"{header.path} has another vocabulary than {base.path}", "compare quants of one model"
            )
    context = settings.context or base.hyperparameters.trained_context
    tasks = MULTIPLE_CHOICE.tasks(corpus.paths, chunks) if scope == "tasks" else []
    job: LiveBaseJob | PassageComparisonJob
    if scope == "text":
        windows, records = scored_windows(base, corpus, context, chunks), list[Record]()
        job, longest = LiveBaseJob(base, tested, windows, settings.batch, settings.threads), windows.size
    else:
        if tasks:
            records = MULTIPLE_CHOICE.records(tasks, base.tokenizer, context)
        else:
            records = scored_replies(base, corpus, context, chunks)
        job = PassageComparisonJob([base, *tested], records, settings.batch, settings.threads)
        base.note_context(longest := job.longest)
    on_job(job)
    rows = [list(own) for own in job.comparisons(run_job(job, settings, on_progress=on_progress))]
    rows, answers = _answered(tasks, records, rows) if tasks else (rows, [])
    first, *others = _entries([header.file for header in (base, *tested)])
    return Comparison(
        longest,
        first,
        list(zip(others, map(Divergence.of, rows), strict=True)),
        _title(base.stored),
        [one_line(path.name) for path in corpus.paths],
        base.stored.metadata,
        [record.place for record in records],
        answers,
    )


def _answered(tasks: list[Task], records: list[Record], rows: _Rows) -> tuple[_Rows, list[list[Answer]]]:
    """Return the rows of the right choices alone, and the answers of the base and of each quant."""

    def by_choice(record: Record, own: NDArray[Any]) -> list[NDArray[Any]]:
        return np.split(own, np.cumsum([len(choice.scored) for choice in record.passages[:-1]], dtype=int))

    def answers(choices: _Rows, field: str) -> list[Answer]:
        scores = ([-float(each[field].mean(dtype=np.float64)) for each in own] for own in choices)
        return list(map(MULTIPLE_CHOICE.answer, tasks, records, scores))

    split = [list(map(by_choice, records, own)) for own in rows]
    # llama.cpp's format lets a task have no right choice, or several.
    right = [
        [own[min(task.right, default=0)] for task, own in zip(tasks, each, strict=True)] for each in split
    ]
    return right, [answers(split[0], "base_loss"), *(answers(each, "loss") for each in split)]


def _vocabulary(header: Header) -> tuple[int, list[str]]:
    return header.vocabulary_size, list(header.file.metadata.texts("tokenizer.ggml.tokens"))


def _entries(files: Sequence[GgufFile]) -> list[Entry]:
    def name_of(path: Path) -> str:
        """Return the shortest end of a path that no other has. The table may be published."""
        others = [file.path.parts for file in files if file.path != path]
        ends = (path.parts[-count:] for count in range(1, len(path.parts)))
        own = (end for end in ends if all(parts[-len(end) :] != end for parts in others))
        return one_line(str(Path(*next(own, path.parts))))

    found = []
    for file in files:
        size = Size.of(file.tensors.values())
        bits = 8 * size.bytes / size.parameters
        found.append(Entry(str(file.path), name_of(file.path), quantization(file), disk_size(file), bits))
    return found


def _title(base: GgufFile) -> str:
    stated = str(base.metadata.get("general.name", "")).strip()
    # llama.cpp's converter names a model after its folder, which in the hub's cache is a commit.
    is_name = stated and not re.fullmatch("(?i)[0-9a-f]{40}", stated)
    return one_line(stated[:_LONGEST_TITLE]) if is_name else model_name(base)
