"""Read multiple-choice tasks from a dataset's records, each with a question, its choices and the answer."""

import json
import string
from collections.abc import Iterable
from typing import NamedTuple

from ggrt.datasets.columns import find_column
from ggrt.datasets.documents import check_characters
from ggrt.errors import InputError

MAX_ANSWERS = 100

# The names that each field may have. The others are those of ARC, HellaSwag and their like.
FIELDS = {
    "question": ("question", "query", "prompt", "ctx"),
    "choices": ("choices", "options", "endings"),
    "answer": ("answer", "answerkey", "label", "gold"),
}
_ANSWER = "give the right choice's index from 0, its letter or its text"


class Question(NamedTuple):
    place: str  # for messages
    text: str
    choices: list[str]
    right: frozenset[int]


def read_questions(records: Iterable[tuple[str, object]]) -> list[Question]:
    questions, doubtful, only_texts = [], None, True
    for place, record in records:
        question, listed, answer = (_field(place, record, field) for field in FIELDS)
        if not (isinstance(question, str) and question.strip()):
            raise InputError(f"{place} has {question!r:.40} as its question", "give a text")
        labels, choices = _choices(place, listed)
        check_characters(place, "".join([question, *choices]))
        spelled = answer.strip() if isinstance(answer, str) else None
        by_text = frozenset(index for index, choice in enumerate(choices) if choice.strip() == spelled)
        by_name = _named(answer, labels, len(choices))
        if not (by_text or by_name):
            raise InputError(
                f"{place} has {answer!r:.40} as its answer, with {len(choices)} choices", _ANSWER
            )
        if by_text and by_name and not by_name <= by_text:
            doubtful = (
                doubtful or f"{place}: the answer {answer!r:.40} is one choice's text, and names another"
            )
        only_texts &= bool(by_text) or spelled is None
        questions.append(Question(place, question, choices, by_text or by_name))
    if doubtful and not only_texts:
        raise InputError(doubtful, "give its index from 0, as a number")
    return questions


def _field(place: str, record: object, field: str) -> object:
    if isinstance(record, dict):
        for name in FIELDS[field]:
            if (found := find_column(record, name)) is not None:
                return record[found]
    raise InputError(f'{place} has no "{field}"', "give each task a question, its choices and the answer")


def _choices(place: str, listed: object) -> tuple[list[str], list[str]]:
    """Return the choices' own labels, if they have any, and their texts."""
    labels: object = []
    choices = listed
    if isinstance(listed, dict):
        in_columns = listed.keys() == {"label", "text"}
        labels, choices = (listed["label"], listed["text"]) if in_columns else ([*listed], [*listed.values()])
    if not (isinstance(choices, list) and isinstance(labels, list) and len(labels) in (0, len(choices))):
        raise InputError(f"{place} has {listed!r:.40} as its choices", "give a list of texts")
    if not 2 <= len(choices) <= MAX_ANSWERS:
        raise InputError(f"{place} has {len(choices)} choices", f"give 2 to {MAX_ANSWERS}")
    texts = [json.dumps(choice) if isinstance(choice, int | float) else choice for choice in choices]
    for text in texts:
        if not (isinstance(text, str) and text.strip()):
            raise InputError(f"{place} has {text!r:.40} as a choice", "give a text")
    return [str(label).upper() for label in labels], texts


def _named(answer: object, labels: list[str], count: int) -> frozenset[int]:
    """Return the choice that an answer names by its label, letter or index, if there is one."""
    if isinstance(answer, float) and answer.is_integer():  # as pandas writes a column that had gaps
        answer = int(answer)
    indices = list(map(str, range(count)))
    namings = [labels] if labels else [list(string.ascii_uppercase[:count]), indices]
    # A number is an index, unless the choices are labelled with numbers.
    if isinstance(answer, int) and not any(map(str.isdecimal, labels)):
        namings = [indices]
    name = str(answer).strip().upper()
    return frozenset(names.index(name) for names in namings if name in names)
