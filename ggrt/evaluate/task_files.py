"""Readers of task files: llama.cpp's three kinds, and datasets. A faulty task is an error, never skipped."""

import csv
import io
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ggrt.datasets.documents import records_in
from ggrt.datasets.text import read_bytes, read_text
from ggrt.errors import InputError
from ggrt.evaluate.task_records import FIELDS, MAX_ANSWERS, Question, read_questions

_HELLASWAG_LINES = 6
_WINOGRANDE_COLUMNS = ("sentence", "option1", "option2", "answer")
_WINOGRANDE_ROW = "an id, a sentence with _, two options and the answer, 1 or 2"


class Task(NamedTuple):
    """One question of a suite. Each candidate is `before + option + after`."""

    place: str  # for messages
    before: str
    options: tuple[str, ...]
    right: frozenset[int]
    after: str = ""
    whole_options: bool = False  # whether all of an option is scored, or only from where the options differ


def read_hellaswag(path: Path) -> list[Task]:
    """Read tasks of six lines each: the context, the right ending's index, and four endings."""
    stripped = map(str.strip, read_text(path).split("\n"))
    lines = [(number, line) for number, line in enumerate(stripped, 1) if line]
    tasks = []
    for start in range(0, len(lines), _HELLASWAG_LINES):
        numbers, texts = zip(*lines[start : start + _HELLASWAG_LINES], strict=True)
        place = f"{path}: the task at line {numbers[0]}"
        remedy = "give each task six lines: a context, the answer from 0 to 3, and four endings"
        if len(texts) < _HELLASWAG_LINES:
            raise InputError(f"{place} has only {len(texts)} of its lines", remedy)
        context, answer, *endings = texts
        if answer not in ("0", "1", "2", "3"):
            raise InputError(f"{place} has {answer!r:.40} as its answer", remedy)
        tasks.append(Task(place, context + " ", tuple(endings), frozenset([int(answer)])))
    return tasks


def read_winogrande(path: Path) -> list[Task]:
    """Read tasks from CSV, as llama.cpp takes it or as a spreadsheet saves it.

    A header may name the columns.
    """
    rows = _table(read_text(path), path)
    columns = list(range(1, 1 + len(_WINOGRANDE_COLUMNS)))
    for index, (_, row) in enumerate(rows):
        names = [re.sub(r"[\s_]", "", cell.lower()).replace("choice", "option") for cell in row]
        if set(names) >= set(_WINOGRANDE_COLUMNS):
            rows, columns = rows[index + 1 :], [names.index(name) for name in _WINOGRANDE_COLUMNS]
            break
        if _is_winogrande_task(row):
            break

    tasks = []
    for line, row in rows:
        place = f"{path}: line {line}"
        if len(row) <= max(columns):
            raise InputError(f"{place} has {len(row)} columns", f"give {_WINOGRANDE_ROW}")
        sentence, first, second, answer = (row[column].strip() for column in columns)
        if "\n" in sentence + first + second:
            raise InputError(f"{place} ends a task of several lines", "close the quote that is left open")
        before, blank, after = sentence.partition("_")
        if not (blank and first and second):
            raise InputError(f"{place} lacks {'an option' if blank else 'the _'}", f"give {_WINOGRANDE_ROW}")
        if not (right := _winogrande_answer(answer)):
            raise InputError(f"{place} has {answer!r:.40} as its answer", f"give {_WINOGRANDE_ROW}")
        tasks.append(Task(place, before, (first, second), frozenset([right - 1]), after))
    return tasks


def read_multiple_choice(path: Path) -> list[Task]:
    """Read tasks from JSON or Parquet records, or in llama.cpp's binary format."""
    data = read_bytes(path, decompress=True)
    records = records_in(path, data, [name for names in FIELDS.values() for name in names])
    if records is None:
        return _binary_tasks(data, path)
    try:
        return list(map(_as_task, read_questions(records)))
    except InputError as error:  # the flags that read a text in another way do nothing for tasks
        raise InputError(error.cause, *(each for each in error.remedies if isinstance(each, str))) from None


def _as_task(question: Question) -> Task:
    """Put a space between the question and each choice, unless one of them has white space there."""
    place, text, choices, right = question
    options = (each if text[-1].isspace() or each[0].isspace() else f" {each}" for each in choices)
    return Task(place, text, tuple(options), right, whole_options=True)


def _binary_tasks(data: bytes, path: Path) -> list[Task]:
    """Read a count, each task's offset, then the tasks: a question and two sets of answers, one unused."""
    cursor = _Cursor(data, path)
    offsets = cursor.numbers(*cursor.numbers(1))
    tasks = []
    for number, offset in enumerate(offsets, 1):
        place = f"{path}: task {number}"
        # Tasks that overlapped could make a small file spell a huge number of bytes.
        if offset < cursor.position:
            raise cursor.refusal(f"task {number} starts inside what comes before it")
        cursor.position = offset
        question = cursor.text()
        answers, labels = cursor.answers()
        cursor.answers()
        if not (question and answers and all(answers)):
            raise InputError(f"{place} has an empty question or answer", "mend it or leave it out")
        right = frozenset(index for index, label in enumerate(labels) if label == 1)
        tasks.append(Task(place, question + " ", answers, right))
    return tasks


def _winogrande_answer(cell: str) -> int | None:
    """Parse an answer of 1 or 2, however a spreadsheet spells it."""
    try:
        number = float(cell.replace(",", "."))
    except ValueError:
        return None
    return int(number) if number in (1, 2) else None


def _is_winogrande_task(row: list[str]) -> bool:
    return any("_" in cell for cell in row) and any(map(_winogrande_answer, row))


def _table(text: str, path: Path) -> list[tuple[int, list[str]]]:
    """Return the rows that hold anything, with their line numbers."""
    if stated := re.match(r"sep=(.)\n", text):
        delimiter, text = stated[1], text[stated.end() - 1 :]
    else:
        # Sentences have commas too, but only the true delimiter makes a cell of every answer.
        sample = text[: 1 << 16]
        delimiter = max(",;\t|", key=lambda mark: len(re.findall(rf'(?m)[{mark}][ "]*[12]\b', sample)))
    return [(line, row) for line, row in _rows(text, delimiter, path) if any(cell.strip() for cell in row)]


def _rows(text: str, delimiter: str, path: Path) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            yield reader.line_num, row
    except csv.Error as error:
        raise InputError(f"{path}: line {reader.line_num} is not CSV ({error})", "check its quotes") from None


class _Cursor:
    def __init__(self, data: bytes, path: Path) -> None:
        self._data, self._path = data, path
        self.position = 0

    def numbers(self, count: int) -> tuple[int, ...]:
        return struct.unpack(f"<{count}I", self._take(4 * count))

    def text(self) -> str:
        return self._take(*self.numbers(1)).decode("utf-8", "surrogateescape")

    def answers(self) -> tuple[tuple[str, ...], tuple[int, ...]]:
        """Read a set of answers, and their labels."""
        (count,) = self.numbers(1)
        if count > MAX_ANSWERS:
            raise self.refusal(f"a task has {count} answers, and the limit is {MAX_ANSWERS}")
        return tuple(self.text() for _ in range(count)), self.numbers(count)

    def refusal(self, cause: str) -> InputError:
        return InputError(
            f"{self._path}: {cause}",
            "give JSON Lines, or a whole file in llama.cpp's binary multiple-choice format",
        )

    def _take(self, size: int) -> bytes:
        if self.position + size > len(self._data):
            raise self.refusal("it ends before its tasks do")
        self.position += size
        return self._data[self.position - size : self.position]
