"""`ggrt.compare`: quants measured against their base."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ggrt.api import arguments
from ggrt.api.arguments import GpuLayers, StrPath
from ggrt.api.boundary import PublicCall, check_compiler, reporting
from ggrt.api.measuring import CHUNK_TOKENS, OnProgress, Text, corpus_of, task_paths
from ggrt.api.resource import finish_closing
from ggrt.comparing import reports, run
from ggrt.comparing.folders import find_models
from ggrt.comparing.pairs import pairs_of
from ggrt.comparing.table import table_of
from ggrt.datasets.corpus import Corpus
from ggrt.errors import InputError, refuse
from ggrt.evaluate.statistics import Figure
from ggrt.fetching import locate, locate_unquantized
from ggrt.runtime.header import Header


@dataclass(frozen=True, kw_only=True)
class Comparison:
    rows: Sequence[dict[str, Any]] = field(hash=False)  # the base's, and then one for each quant
    pairs: Sequence[dict[str, Any]] = field(hash=False)  # the tests of their differences
    scored_tokens: int
    table: str = field(repr=False)  # in Markdown

    def __str__(self) -> str:
        return self.table

    def _repr_markdown_(self) -> str:
        """Return what a notebook shows."""
        return self.table


def compare(
    models: StrPath | Sequence[StrPath],
    text: Text,
    *,
    context: int | None = None,
    chunks: int | None = None,
    assistant_only: bool = False,
    multiple_choice: bool = False,
    markdown: StrPath | None = None,
    plot: StrPath | None = None,
    gpu_layers: GpuLayers = "auto",
    threads: int | None = None,
    progress: OnProgress | None = None,
) -> Comparison:
    """Measure quants against their base, as `ggrt compare` does. See `perplexity` for the text.

    `models` is a folder that holds them all, or a list of the base and then of quants or their folders.
    `markdown` names a model card to put the table in, and `plot` an image to draw.
    With `multiple_choice`, `text` is a file of tasks or several, and `chunks` draws so many of them.
    """
    named = models if isinstance(models, list | tuple) else [models]
    if not (sources := [arguments.source("models", each) for each in named]):
        refuse("models", models, "a folder, or a list of the base and its quants")
    if assistant_only and multiple_choice:
        raise InputError("assistant_only and multiple_choice cannot be used together", "give one of them")
    context = arguments.optional_count("context", context) or (0 if assistant_only else CHUNK_TOKENS)
    settings = replace(arguments.settings(threads, gpu_layers, ()), context=context)
    chunks, report = arguments.optional_count("chunks", chunks), reporting(progress)
    card = None if markdown is None else arguments.path("markdown", markdown)
    image = None if plot is None else arguments.path("plot", plot)
    finish_closing()
    with PublicCall():
        check_compiler()
        corpus = Corpus(task_paths(text)) if multiple_choice else corpus_of(text)
        with reports.claimed(card, image, corpus) as write_reports:
            base, quants = find_models([locate_unquantized(sources[0]), *map(locate, sources[1:])])
            found = run.compare(
                *(Header.read(base), quants, corpus, chunks, settings),
                scope=run.scope_of(assistant_only, multiple_choice),
                on_progress=lambda now: report(now.done, now.chunks),
            )
            write_reports(found)
    _, first = found.quants[0]
    rows = [_row(found.base, perplexity=first.base_perplexity)]
    rows += [
        _row(entry, perplexity=each.perplexity, kl_divergence=each.mean_divergence, same_top=each.same_top)
        for entry, each in found.quants
    ]
    for model, row in enumerate(rows):
        row |= found.record_figures(model)
        if accuracy := row.get("accuracy"):
            row |= {"accuracy": accuracy["value"], "accuracy_uncertainty": accuracy["uncertainty"]}
    pairs = [pair.figures() for pair in pairs_of(found)]
    return Comparison(rows=rows, pairs=pairs, scored_tokens=first.tokens, table=table_of(found))


def _row(entry: run.Entry, **figures: Figure) -> dict[str, Any]:
    row = {key: value for key, value in entry._asdict().items() if key != "name"}
    for key, (value, uncertainty) in figures.items():
        row |= {key: value, f"{key}_uncertainty": uncertainty}
    return row
