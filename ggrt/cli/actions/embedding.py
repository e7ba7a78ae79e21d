"""Read the texts, check that they all fit, then embed them and write each result as it comes."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from ggrt.arch.pooling import Pooling
from ggrt.cli import terminal
from ggrt.cli.actions.loading import open_runner, read_model
from ggrt.cli.options import values
from ggrt.cli.options.model import ModelSource
from ggrt.cli.options.texts import Texts
from ggrt.cli.reports import embeddings as report
from ggrt.cli.terminal.keyboard import STDIN
from ggrt.datasets.documents import read_documents, read_piped_documents
from ggrt.datasets.listed import Listed, list_documents, split_text
from ggrt.embedding.embedder import Embedder, embedding_work, normalised, prepare
from ggrt.embedding.inputs import Framer, Input
from ggrt.errors import InputError, Use
from ggrt.runtime.header import Header
from ggrt.runtime.settings import Settings
from ggrt.storage import Output
from ggrt.tokenizer import utf8

_MOST_COMPARED = 4096  # texts in json+, which has a similarity for every two
_PROGRESS_SECONDS = 0.2
_AS_LINES = "give it as a .txt file, to have a text on each line"


def embed(
    source: ModelSource,
    texts: Texts,
    pooling_name: str | None,
    order: int | None,
    form: str,
    output: Path | None,
    settings: Settings,
) -> None:
    if output:
        terminal.keep_clear(output)
    sources = list(_read(texts))
    model = read_model(source.locate(), settings, any_kind=True)
    with _writing(output, [*model.file.paths, *texts.files]) as write:
        asked = Pooling[pooling_name.upper()] if pooling_name else None
        model, pooling = prepare(model, asked)
        _check_flags(texts, pooling, order, form, sum(len(each.texts) for each in sources))
        inputs = _inputs(model, sources, texts, pooling, settings.context)
        sizes = [len(each.tokens) for each in inputs]
        with open_runner(model, settings, embedding_work(model, settings, max(sizes))) as runner:
            embedder, started = Embedder(runner), time.perf_counter()
            results = embedder.run(_with_progress(inputs), pooling)
            if pooling is not Pooling.RANK:
                results = (normalised(rows, 2 if order is None else order) for rows in results)
            shape = sum(sizes) if pooling is Pooling.NONE else len(inputs), embedder.width
            for piece in report.encoded(results, form, shape, pooling, whole_numbers=order == 0):
                write(piece)
            seconds = time.perf_counter() - started
    terminal.note(
        f"{len(inputs):,} text{'s' * (len(inputs) > 1)} of {sum(sizes):,} tokens in {seconds:.2f} s, "
        f"{sum(sizes) / seconds:,.0f} tokens a second; pooling {pooling.name.lower()}"
    )


def _read(texts: Texts) -> Iterator[Listed]:
    for prompt in texts.prompts:
        yield split_text("-p", _flag_text(texts, prompt), texts.separator)
    files = [(str(path), read_documents(path, texts.column, every=True)) for path in texts.files]
    if not (texts.prompts or texts.files):
        files = [(STDIN, read_piped_documents(sys.stdin.buffer, STDIN, texts.column))]
    for name, documents in files:
        try:
            listed = list_documents(name, documents, texts.separator)
        except InputError as error:
            # The readers offer -bf, which is no flag of this command.
            remedies = (
                _AS_LINES if isinstance(remedy, Use) and "binary_files" in remedy.settings else remedy
                for remedy in error.remedies
            )
            raise InputError(error.cause, *remedies) from None
        yield listed._replace(texts=list(map(_unescaped, listed.texts))) if texts.escape else listed


def _flag_text(texts: Texts, text: str) -> str:
    return text if texts.escape is False else _unescaped(text)


def _unescaped(text: str) -> str:
    return utf8.to_text(values.unescape(utf8.to_bytes(text)))


def _check_flags(texts: Texts, pooling: Pooling, order: int | None, form: str, count: int) -> None:
    """Refuse flags that this pooling would have to ignore."""
    name = pooling.name.lower()
    if pooling is not Pooling.RANK and (texts.query is not None or texts.pair_separator != "\t"):
        flag = "--cls-separator" if texts.query is None else "--query"
        raise click.UsageError(f"{flag} needs the pooling rank, and this is {name}; name a reranker with -m")
    if pooling is Pooling.RANK and order not in (None, -1):
        raise click.UsageError("a reranker's scores are not normalised; leave out --embd-normalize")
    if form == "json+" and pooling in (Pooling.NONE, Pooling.RANK):
        raise click.UsageError(
            f"json+ compares one embedding of each text, which {name} does not give; use json"
        )
    if form == "json+" and count > _MOST_COMPARED:
        raise InputError(f"json+ compares at most {_MOST_COMPARED} texts, and these are {count}", "use json")


def _inputs(
    model: Header, sources: list[Listed], texts: Texts, pooling: Pooling, context: int
) -> list[Input]:
    limit = context or model.hyperparameters.trained_context
    framer = Framer(model, limit, truncate=texts.truncate, parse_special=texts.parse_special)
    prefix, query = _flag_text(texts, texts.prefix), texts.query and _flag_text(texts, texts.query)

    def framed(text: str, place: str) -> Input:
        if pooling is not Pooling.RANK:
            return framer.text(prefix + text, place)
        if query is not None:
            return framer.pair(query, prefix + text, place)
        first, separator, document = text.partition(texts.pair_separator)
        if not separator:
            raise InputError(
                f"{place} has no {texts.pair_separator!r:.40} between a query and a document",
                "give the query with --query",
                "name another --cls-separator",
            )
        return framer.pair(first, prefix + document, place)

    inputs = [framed(text, place) for source in sources for text, place in source.placed()]
    if blank := [place for source in sources for text, place in source.placed() if not text.strip()]:
        terminal.warning(f"blank texts get a result too: {len(blank):,} in all, the first at {blank[0]}")
    if cut := sum(each.truncated for each in inputs):
        terminal.note(f"texts cut to {limit} tokens: {cut:,} of {len(inputs):,}")
    return inputs


@contextmanager
def _writing(path: Path | None, inputs: Iterable[Path]) -> Iterator[Callable[[bytes], object]]:
    if path is None:
        yield terminal.write_bytes
        return
    with Output(path, report.EMBEDDINGS, inputs=inputs) as output, output.open() as file:
        yield file.write


def _with_progress(inputs: list[Input]) -> Iterator[Input]:
    shown = time.monotonic()
    for done, each in enumerate(inputs):
        if sys.stderr.isatty() and not sys.stdout.isatty() and time.monotonic() > shown + _PROGRESS_SECONDS:
            terminal.status(f"{done:,} of {len(inputs):,} texts")
            shown = time.monotonic()
        yield each
