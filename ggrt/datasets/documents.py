"""Read the texts and chats in a file of plain text or of records, as far as a caller takes them."""

import io
import json
import logging
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import chain
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeAlias

from ggrt.datasets.chats import RECORD_FIELDS, Chat, is_message, parsed, read_chat
from ggrt.datasets.columns import CHAT_COLUMNS, choose_column, plain_name
from ggrt.datasets.json_records import json_records
from ggrt.datasets.tables import csv_rows, find_csv_header, only_text_column, parquet_rows
from ggrt.datasets.text import MAX_BYTES, decode_blocks, open_input, read_blocks, stream_blocks, too_large
from ggrt.errors import InputError, use


class Fragment(NamedTuple):
    """A stretch of text that the next document continues, with no newline between them."""

    text: str


Document: TypeAlias = str | Fragment | Chat
_Records: TypeAlias = Iterable[tuple[str, object]]  # each with its place, for messages

_COMPRESSED_SUFFIX = re.compile(r"\.(gz|xz|zst|zstd|bz2)$")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".jsonlines", ".json")
# The start of an object, or of a list of strings, up to where prose would have parted from it.
_STRING = r'"(?:[^"\\\n]|\\.)*+'
_JSON_START = re.compile(
    rf'[\s\[]*+\{{\s*{_STRING}("\s*:|.?\s*\Z)|\s*\[\s*{_STRING}("\s*(\]|,\s*("|null|\Z))|.?\s*\Z)'
)
_DELIMITERS = {".csv": ",;\t|", ".tsv": "\t"}
# Text may start with the magic too, but only Parquet goes on with a binary page header.
_PARQUET_START = b"PAR1\x15"
_DEEPEST_CHAT = 64  # levels of lists and objects, which a template walks by recursion
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")


def read_documents(path: Path, column: str | None = None, *, every: bool = False) -> Iterator[Document]:
    """Yield a file's documents. Its name says what kind it is, and its start does if the name cannot.

    A record whose text is null is left out, or refused if there must be a document for `every` one.
    """
    with closing(read_blocks(path)) as blocks:
        yield from _read(path, blocks, column, every=every)


def read_piped_documents(stream: BinaryIO, name: str, column: str | None) -> Iterator[Document]:
    """Yield a document for every record of a stream, or its plain text."""
    yield from _read(Path(name), stream_blocks(stream, name), column, every=True)


def records_in(path: Path, data: bytes, columns: Collection[str]) -> _Records | None:
    """Return the records of a file's content, if that is JSON or Parquet, with at least these `columns`."""
    if data.startswith(_PARQUET_START):
        return parquet_rows(io.BytesIO(data), str(path), lambda names, _: _among(names, columns))
    if _suffix(path) not in _JSON_SUFFIXES:
        try:
            if not _starts_as_json(next(decode_blocks([data], str(path)), "")):
                return None
        except InputError:
            return None
    return json_records(decode_blocks([data], str(path)), str(path), next(iter(columns)))


def check_characters(place: str, text: str) -> None:
    if _HALF_CHARACTER.search(text):  # JSON can spell one
        raise InputError(f"{place} holds half of a Unicode character", "mend or remove it")


def _suffix(path: Path) -> str:
    return Path(_COMPRESSED_SUFFIX.sub("", path.name.lower())).suffix


def _among(names: Iterable[str], wanted: Collection[str]) -> list[str]:
    return [name for name in names if plain_name(name) in wanted]


def _read(path: Path, blocks: Iterator[bytes], column: str | None, *, every: bool) -> Iterator[Document]:
    name, suffix = str(path), _suffix(path)
    first, documents = next(blocks), partial(_documents, name, every=every)
    if first.startswith(_PARQUET_START) or suffix == ".parquet":
        yield from documents(_parquet_records(path, chain([first], blocks), column), column)
        return
    pieces = decode_blocks(chain([first], blocks), name)
    start = next(pieces, "")
    text = chain([start], pieces)
    unnamed = not suffix or not path.is_file()
    if column is None and suffix in _DELIMITERS and not find_csv_header(start, _DELIMITERS[suffix], None):
        column = only_text_column(name, start, _DELIMITERS[suffix])
        if every:  # in a table with no header, the first text would be lost
            raise InputError(
                f"{path}: {column!r:.60} may be a column's name, or the first text",
                use("name the column with", column=None),
                'add a header with "text" in it',
            )
        _log().info("%s: the text is taken from the column %.60r", path, column)
    tabular = suffix in _DELIMITERS or column is not None
    if (
        suffix in _JSON_SUFFIXES
        or (unnamed and _starts_as_json(start))
        or (column is not None and suffix not in _DELIMITERS and start.lstrip().startswith(("{", "[")))
    ):
        yield from documents(json_records(text, name, column), column)
    elif tabular and (header := find_csv_header(start, _DELIMITERS.get(suffix, _DELIMITERS[".csv"]), column)):
        yield from documents(csv_rows(text, name, header), column)
    elif column is not None:
        raise InputError(
            f"{path} has no header with {column!r:.60} in it", "for plain text, leave out --column"
        )
    else:
        yield from map(Fragment, text)
        yield ""


def _starts_as_json(start: str) -> bool:
    """Tell records from prose that opens with a bracket and a quotation. Damaged records still count."""
    if not _JSON_START.match(start):
        return False
    start = start.lstrip()
    try:
        _, end = json.JSONDecoder().raw_decode(start)
    except (ValueError, RecursionError):
        return True
    return start[end:].lstrip(" \t")[:1] in "\r\n\ufeff[]{},"


def _parquet_records(path: Path, blocks: Iterable[bytes], column: str | None) -> _Records:
    """Yield the rows. Parquet's index is at its end, so one that is piped or compressed is read whole."""

    def chosen(names: list[str], textual: list[str]) -> list[str]:
        return [choose_column(str(path), names, textual, column), *_among(textual, RECORD_FIELDS)]

    if path.is_file():
        with open_input(path) as file:
            if file.read(len(_PARQUET_START)) == _PARQUET_START:
                yield from parquet_rows(file, str(path), chosen)
                return
    yield from parquet_rows(io.BytesIO(b"".join(blocks)), str(path), chosen)


def _documents(name: str, records: _Records, column: str | None, *, every: bool) -> Iterator[Document]:
    """Yield each record's document. All must agree on the field, so none is read from another by accident."""
    field = None
    nulls = size = 0
    for place, record in records:
        if isinstance(record, dict):
            field = _field(place, record, field, column)
            document = _document(place, record, field)
        elif column is None:
            document = _document(place, {"": record}, "")
        else:
            raise InputError(f"{place} is not an object, so it has no {column!r:.60}", "mend or remove it")
        if document is None and every:
            raise InputError(f"{place} has no text", "give it one, or remove it")
        if document is None:
            nulls += 1
            continue
        size += _checked_size(place, document)
        if size > MAX_BYTES:
            raise too_large(f"{name}: its text")
        yield document
    if not size:
        raise InputError(
            f"{name}: no record has any text", "give another file", use("choose a field with", column=None)
        )
    if nulls:
        _log().info("%s: records left out for being null: %d", name, nulls)


def _field(place: str, record: dict[str, object], earlier: str | None, column: str | None) -> str:
    textual = [name for name, value in record.items() if not isinstance(value, int | float)]
    field = choose_column(place, record, [earlier] if earlier in record else textual, column)
    if earlier is not None and plain_name(field) != plain_name(earlier):
        raise InputError(
            f"{place} has its text in {field!r:.60}, and earlier ones in {earlier!r:.60}",
            "mend that",
            use("choose with", column=None),
        )
    return field


def _document(place: str, record: dict[str, object], field: str) -> str | Chat | None:
    value = record[field]
    if isinstance(value, str) and plain_name(field) in CHAT_COLUMNS and re.match(r"\s*\[\s*[{\]]", value):
        value = parsed(value)  # tables that cannot nest keep a chat as a string of JSON
    elif value is None or isinstance(value, str):
        return value
    if isinstance(value, list) and all(map(is_message, value)):
        return read_chat(place, value, record)
    raise InputError(
        f"{place} holds neither text nor messages with a role and text, but {value!r:.60}",
        "mend it",
        use("choose another field with", column=None),
    )


def _checked_size(place: str, document: str | Chat) -> int:
    """Return a document's length, and refuse what no tokenizer or template could take."""
    if isinstance(document, Chat) and _depth(document) > _DEEPEST_CHAT:
        raise InputError(f"{place} is nested too deep, past {_DEEPEST_CHAT} levels", "mend or remove it")
    try:
        text = (
            document
            if isinstance(document, str)
            else json.dumps([document.turns, document.tools], ensure_ascii=False)
        )
    except TypeError:
        raise InputError(f"{place} holds binary data, which JSON cannot spell", "mend or remove it") from None
    check_characters(place, text)
    return len(text)


def _depth(value: object) -> int:
    depth, level = 0, [value]
    while nests := [each for each in level if isinstance(each, dict | list | tuple)]:
        level = [item for nest in nests for item in (nest.values() if isinstance(nest, dict) else nest)]
        depth += 1
    return depth


def _log() -> logging.Logger:
    return logging.getLogger("ggrt")
