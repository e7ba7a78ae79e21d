"""Read the rows of a Parquet or CSV file, taking only as much of it as they need."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import date
from itertools import chain, islice
from json import JSONDecodeError
from typing import BinaryIO, NamedTuple

from ggrt.datasets.columns import choose_column, find_column
from ggrt.datasets.text import MAX_BYTES
from ggrt.errors import InputError, use

_ROWS_AT_ONCE = 256
_BUFFER_BYTES = 1 << 20
_MOST_TITLE_LINES = 8
# An empty cell matches too.
_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?|nan|true|false|", re.IGNORECASE)


class CsvHeader(NamedTuple):
    line: int
    delimiter: str
    names: list[str]
    spaced: bool  # whether a space follows each delimiter


def parquet_rows(
    stream: BinaryIO, name: str, choose: Callable[[list[str], list[str]], list[str]]
) -> Iterator[tuple[str, object]]:
    """Yield each row with its place. `choose` picks the columns to read, given all and the textual ones."""
    try:
        from pyarrow import ArrowException, parquet, types
    except ImportError:
        raise InputError(
            f"{name}: reading Parquet takes pyarrow", "run `pip install '.[parquet]'` in your clone of ggrt"
        ) from None
    try:
        with parquet.ParquetFile(stream, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
            schema = file.schema_arrow
            index = (schema.pandas_metadata or {}).get("index_columns", [])
            textual = [
                field.name
                for field in schema
                if not types.is_primitive(field.type) and field.name not in index
            ]
            columns = set(choose(schema.names, textual))
            batches = file.iter_batches(_ROWS_AT_ONCE, columns=sorted(columns), use_threads=False)
            for number, row in enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), 1):
                yield f"{name}: row {number}", {key: _as_json(value) for key, value in row.items()}
    except (ArrowException, OSError, UnicodeDecodeError, JSONDecodeError) as error:
        raise InputError(f"{name}: it cannot be read as Parquet ({error!s:.120})", "fetch it again") from None


def find_csv_header(start: str, delimiters: str, column: str | None) -> CsvHeader | None:
    """Return the line that names the text's column. Only narrower lines, such as a title, may precede it."""
    widest = 0
    for number, line in enumerate(start.split("\n")[: _MOST_TITLE_LINES + 1], 1):
        names = (header := _as_header(number, line, delimiters)).names
        if len(names) > widest and find_column(names, column):
            return header
        filled = sum(map(bool, names))  # a spreadsheet pads a title with empty cells
        widest = max(widest, len(names) if filled > 1 else filled)
    return None


def only_text_column(name: str, start: str, delimiters: str) -> str:
    """Return the one column that is not numbers, in a table whose header has no usual name, or refuse it."""
    first, *lines = start.split("\n")
    header, textual = _as_header(1, first, delimiters), set[str]()
    # The sample may end in the middle of a row. Faulty rows are refused when they are read.
    with suppress(csv.Error):
        for row in csv.reader(lines, delimiter=header.delimiter, skipinitialspace=header.spaced):
            cells = zip(header.names, row, strict=False)
            textual.update(column for column, cell in cells if not _NUMBER.fullmatch(cell.strip()))
    try:
        return choose_column(name, header.names, textual, None)
    except InputError as error:
        raise InputError(
            error.cause, *error.remedies, use("read the file as it is with", binary_files=None)
        ) from None


def csv_rows(text: Iterable[str], name: str, header: CsvHeader) -> Iterator[tuple[str, object]]:
    """Yield each row below the header that holds anything, with its place."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))
    lines = islice(_lines(text), header.line, None)
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True)
    width, place = len(header.names), f"{name}: line {header.line + 1}"
    try:
        for row in reader:
            # In a table of one column, a blank cell is a text and not a gap between rows.
            if any(map(str.strip, row)) or len(row) == width == 1:
                if any(row[width:]) or any(header.names[len(row) :]):
                    raise InputError(
                        f"{place} has {len(row)} cells, and the header {width}", "mend it, or quote its text"
                    )
                yield place, dict(zip(header.names, row, strict=False))
            place = f"{name}: line {header.line + reader.line_num + 1}"
    except csv.Error as error:
        raise InputError(f"{place} is not CSV ({error})", "check its quotes") from None


def _as_header(number: int, line: str, delimiters: str) -> CsvHeader:
    delimiter = max(delimiters, key=line.count)
    names = [cell.strip(' "') for cell in line.split(delimiter)]
    return CsvHeader(number, delimiter, names, spaced=f"{delimiter} " in line)


def _lines(text: Iterable[str]) -> Iterator[str]:
    unfinished: list[str] = []
    for piece in text:
        *ends, rest = piece.split("\n")
        for end in ends:
            yield "".join([*unfinished, end, "\n"])
            unfinished.clear()
        unfinished.append(rest)
    yield "".join(unfinished)


def _as_json(value: object) -> object:
    """Return a value as JSON has it, without the nulls that an object gets for the keys of its neighbours."""
    if isinstance(value, date):  # Arrow makes one of any string that looks like it
        return value.isoformat()
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items() if item is not None}
    return [_as_json(item) for item in value] if isinstance(value, list) else value
