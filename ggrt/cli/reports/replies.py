"""The perplexity of the assistant's turns of chats, in the lines of any perplexity, or as JSON."""

from ggrt.cli import terminal
from ggrt.cli.reports.jobs import write_json
from ggrt.cli.reports.perplexity import write_estimate
from ggrt.evaluate.replies import RepliesJob
from ggrt.evaluate.statistics import Moments
from ggrt.jobs.job import Totals


class RepliesReport:
    def __init__(self, job: RepliesJob, as_json: bool) -> None:
        self._job, self._as_json = job, as_json
        self._loss, self._chats = Moments(), 0

    def update(self, totals: Totals) -> None:
        for loss in self._job.losses(totals, self._chats):
            self._loss, self._chats = self._loss + loss, self._chats + 1
            if not self._as_json:
                terminal.write(f"[{self._chats}]{self._loss.mean.exponential().value:.4f},")

    def finish(self, totals: Totals) -> None:
        perplexity = self._loss.mean.exponential()
        if self._as_json:
            write_json(
                {
                    "model": str(self._job.models[0].path),
                    "scored_tokens": self._loss.count,
                    "perplexity": perplexity._asdict(),
                    "records": self._job.figures(totals),
                }
            )
        else:
            write_estimate(perplexity)
