"""Measure quants against their base."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from ggrt.comparing.folders import disk_size
from ggrt.datasets.corpus import Corpus
from ggrt.errors import ModelError
from ggrt.evaluate.comparison import LiveBaseJob
from ggrt.evaluate.divergence import Divergence
from ggrt.evaluate.summary import Size, quantization
from ggrt.evaluate.texts import scored_windows
from ggrt.formats.gguf_file import GgufFile
from ggrt.formats.metadata import Metadata
from ggrt.formats.naming import model_name
from ggrt.jobs.resuming import Progress, ignore, run_job
from ggrt.printable import one_line
from ggrt.runtime.header import Header
from ggrt.runtime.settings import Settings

_LONGEST_TITLE = 80


class Entry(NamedTuple):
    model: str  # its path
    name: str  # enough of the path to tell it from the others
    type: str
    bytes: int
    bits_per_weight: float


class Comparison(NamedTuple):
    context: int
    base: Entry
    quants: list[tuple[Entry, Divergence]]
    title: str  # the model's name
    texts: list[str]  # the names of the files that were scored, without their folders
    metadata: Metadata  # of the base


def compare(
    base: Header,
    quants: Sequence[Path],
    corpus: Corpus,
    chunks: int | None,
    settings: Settings,
    *,
    on_job: Callable[[LiveBaseJob], None] = ignore,
    on_progress: Callable[[Progress], None] = ignore,
) -> Comparison:
    tested = [Header.read(path, settings.corrections) for path in quants]
    for header in tested:
        if _vocabulary(header) != _vocabulary(base):
            raise ModelError(
                f"{header.path} has another vocabulary than {base.path}", "compare quants of one model"
            )
    windows = scored_windows(base, corpus, settings.context or base.hyperparameters.trained_context, chunks)
    job = LiveBaseJob(base, tested, windows, settings.batch, settings.threads)
    on_job(job)
    found = map(Divergence.of, job.comparisons(run_job(job, settings, on_progress=on_progress)))
    first, *others = _entries([header.file for header in (base, *tested)])
    texts = [one_line(path.name) for path in corpus.paths]
    measured = list(zip(others, found, strict=True))
    return Comparison(windows.size, first, measured, _title(base.stored), texts, base.stored.metadata)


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
