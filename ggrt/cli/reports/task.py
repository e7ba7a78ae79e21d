"""Scores on multiple-choice tasks in llama.cpp's lines, or as JSON."""

from ggrt.cli import terminal
from ggrt.cli.reports.jobs import write_json
from ggrt.cli.reports.perplexity import write_conclusion
from ggrt.evaluate import tasks
from ggrt.evaluate.statistics import Figure, proportion, wilson_interval
from ggrt.evaluate.tasks import Answer, TaskJob
from ggrt.jobs.job import Totals

_HEADINGS = {
    "hellaswag": "\ntask\tacc_norm\t95% confidence interval\n",
    "winogrande": "",
    "multiple-choice": "\ntask\tacc_norm\n",
}


class TaskReport:
    def __init__(self, suite: str, job: TaskJob, as_json: bool) -> None:
        self._suite, self._job, self._as_json = suite, job, as_json
        self._answers: list[Answer] = []
        self._right = 0

    def update(self, totals: Totals) -> None:
        for answer in self._job.answers(totals, len(self._answers)):
            heading = "" if self._answers else _HEADINGS[self._suite]
            self._answers.append(answer)
            self._right += answer.is_right
            if not self._as_json:
                terminal.write(f"{heading}{len(self._answers)}\t{self._row(answer)}\n")

    def finish(self) -> None:
        count = len(self._answers)
        accuracy = tasks.accuracy(self._answers)
        chance = proportion(sum(1 / len(answer.scores) for answer in self._answers) / count, count)
        if self._as_json:
            write_json(
                {
                    "model": str(self._job.models[0].path),
                    "suite": self._suite,
                    "tasks": count,
                    "accuracy": accuracy._asdict(),
                    "accuracy_95_percent_interval": wilson_interval(accuracy.value, count),
                    "random_chance": chance.value,
                    "answers": [answer.figures() for answer in self._answers],
                }
            )
            return
        terminal.write("\n")
        if self._suite == "winogrande":
            write_conclusion(f"Final Winogrande score({count} tasks): {_percent(accuracy)}")
        elif self._suite == "multiple-choice":
            write_conclusion(f"Final result: {_percent(accuracy)}")
            write_conclusion(f"Random chance: {_percent(chance)}")

    def _row(self, answer: Answer) -> str:
        share = self._right / len(self._answers)
        if self._suite == "hellaswag":
            low, high = wilson_interval(share, len(self._answers))
            return f"{share:.8%}\t[{low:.4%}, {high:.4%}]"
        if self._suite == "winogrande":
            (first, second), (right,) = answer.scores, answer.task.right
            return f"{100 * share:.4f}\t{first:10.6f}  {second:10.6f}  {answer.choice + 1}  {right + 1}"
        return f"{100 * share:.8f}"


def _percent(figure: Figure) -> str:
    return "{:.4f} +/- {:.4f}".format(*figure.percent())
