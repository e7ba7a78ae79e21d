"""Multiple-choice suites: a model picks the candidate whose tokens it finds likeliest on average."""

import bisect
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggrt.errors import InputError, use
from ggrt.evaluate import selection, task_files
from ggrt.evaluate.continuations import continued
from ggrt.evaluate.passages import Passage, PassageJob, Record, log_probabilities
from ggrt.evaluate.statistics import Figure, proportion
from ggrt.evaluate.task_files import Task
from ggrt.jobs.job import ModelOutput, Totals
from ggrt.runtime.header import Header
from ggrt.tokenizer import Tokenizer

CONTEXTS_IN_TASK = 4  # llama.cpp gives a task this many times -c

_LONGEST_SHORT_TAIL = 3  # tokens


class Answer(NamedTuple):
    task: Task
    scores: list[float]  # each candidate's mean log-probability
    tokens: list[int]  # that each of those is the mean of
    choice: int

    @property
    def is_right(self) -> bool:
        return self.choice in self.task.right

    def figures(self) -> dict[str, Any]:
        """Describe it as JSON."""
        own = {"scores": self.scores, "scored_tokens": self.tokens, "choice": self.choice}
        return {"place": self.task.place, **own, "right": self.is_right}


def accuracy(answers: Sequence[Answer]) -> Figure:
    return proportion(sum(answer.is_right for answer in answers) / len(answers), len(answers))


def endings(task: Task, tokenizer: Tokenizer) -> list[Passage]:
    """Tokenize a task's candidates, to be scored from the first token where they differ, or whole."""
    if task.whole_options:
        return continued(tokenizer, task.before, list(task.options))
    texts = [tokenizer.encode(task.before + option + task.after) for option in task.options]
    if min(map(len, texts)) < 2:
        raise InputError(f"{task.place} has a candidate with no token to score", "give it more text")
    common = sum(
        1 for _ in itertools.takewhile(lambda column: len(set(column)) == 1, zip(*texts, strict=False))
    )
    # A candidate that is all of another's start still needs a token of its own to be judged by.
    first = max(1, min(common, *(len(tokens) - 1 for tokens in texts)))
    return [Passage(tokens, first) for tokens in texts]


def filled_blanks(task: Task, tokenizer: Tokenizer) -> list[Passage]:
    """Tokenize Winogrande's candidates.

    What follows the option is scored, if enough does, without the full stop.
    """
    whole = endings(task, tokenizer)
    starts = [max(1, len(tokenizer.encode(task.before + option))) for option in task.options]
    tails = [Passage(candidate.tokens, start) for candidate, start in zip(whole, starts, strict=True)]
    enough = all(len(c.targets) > _LONGEST_SHORT_TAIL for c in whole) and all(c.targets for c in tails)
    return [
        c._replace(tokens=c.tokens[:-1]) if len(c.targets) > 1 else c for c in (tails if enough else whole)
    ]


class Suite(NamedTuple):
    name: str
    read: Callable[[Path], list[Task]]
    select: Callable[[Sequence[Task], int], list[Task]]
    candidates: Callable[[Task, Tokenizer], list[Passage]]
    last_wins_ties: bool = False

    def tasks(self, paths: Sequence[Path], most: int | None) -> list[Task]:
        tasks = []
        for path in paths:
            if not (found := self.read(path)):
                raise InputError(f"{path} has no tasks", f"give a file of {self.name} tasks")
            tasks += found
        return self.select(tasks, most or len(tasks))

    def records(self, tasks: list[Task], tokenizer: Tokenizer, context: int) -> list[Record]:
        """Tokenize the tasks, and refuse any with a candidate that is too long for this `context`."""
        records, limit = [], CONTEXTS_IN_TASK * context
        for task in tasks:
            records.append(Record(task.place, self.candidates(task, tokenizer)))
            if (length := max(len(candidate.tokens) for candidate in records[-1].passages)) > limit:
                raise InputError(
                    f"{task.place} takes {length} tokens, and the limit is {limit}",
                    use("raise", context=None),
                )
        return records

    def answer(self, task: Task, record: Record, scores: list[float]) -> Answer:
        best = [choice for choice, score in enumerate(scores) if score == max(scores)]
        tokens = [len(candidate.scored) for candidate in record.passages]
        return Answer(task, scores, tokens, best[-1 if self.last_wins_ties else 0])


SUITES = {
    suite.name: suite
    for suite in (
        Suite("hellaswag", task_files.read_hellaswag, selection.shuffled, endings),
        Suite("winogrande", task_files.read_winogrande, selection.sampled, filled_blanks, True),
        Suite("multiple-choice", task_files.read_multiple_choice, selection.sampled, endings),
    )
}
MULTIPLE_CHOICE = SUITES["multiple-choice"]


class TaskJob(PassageJob[NDArray[np.float64]]):
    """Scores a suite's candidates."""

    name = "tasks"

    def __init__(
        self, model: Header, suite: Suite, tasks: list[Task], batch_tokens: int, context: int
    ) -> None:
        super().__init__([model], suite.records(tasks, model.tokenizer, context), batch_tokens)
        self._suite, self._tasks = suite, tasks
        self._bounds = [0, *itertools.accumulate(len(record.passages) for record in self.records)]

    def start(self) -> Totals:
        return {"scores": np.empty(0)}

    def measure(self, index: int, outputs: Sequence[ModelOutput]) -> NDArray[np.float64]:
        (output,) = outputs
        hidden = output.hidden[self.scored_rows(index)]
        return np.array(
            [own.mean() for own in log_probabilities(output.head, hidden, self.passages_of(index))]
        )

    def fold(self, totals: Totals, index: int, partial: NDArray[np.float64]) -> Totals:
        ends = itertools.accumulate(len(record.passages) for record in self.records_of(index)[:-1])
        self.check(index, self.models[0], np.split(partial, list(ends)))
        return {"scores": np.concatenate([totals["scores"], partial])}

    def answers(self, totals: Totals, first: int = 0) -> Iterator[Answer]:
        """Yield the answers from task `first` on, as far as every candidate has its score."""
        for index in range(first, bisect.bisect(self._bounds, len(totals["scores"])) - 1):
            scores = totals["scores"][self._bounds[index] : self._bounds[index + 1]].tolist()
            yield self._suite.answer(self._tasks[index], self.records[index], scores)
