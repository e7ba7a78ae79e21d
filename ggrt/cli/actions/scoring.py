"""The measurements of `ggrt perplexity` and `ggrt compare`: make each one's job, run it, and report."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ggrt.cli import terminal
from ggrt.cli.actions.loading import read_model
from ggrt.cli.reports.divergence import DivergenceReport
from ggrt.cli.reports.jobs import ProgressLine
from ggrt.cli.reports.perplexity import PerplexityReport
from ggrt.cli.reports.replies import RepliesReport
from ggrt.cli.reports.settings import note_job_settings
from ggrt.cli.reports.task import TaskReport
from ggrt.comparing.run import Comparison, Scope, compare
from ggrt.datasets.corpus import Corpus
from ggrt.errors import InputError
from ggrt.evaluate.comparison import LiveBaseJob, PassageComparisonJob, SavedBaseJob
from ggrt.evaluate.perplexity import BaseLogitsJob, LossJob, PerplexityJob
from ggrt.evaluate.replies import RepliesJob, scored_replies
from ggrt.evaluate.task_files import Task
from ggrt.evaluate.tasks import CONTEXTS_IN_TASK, Suite, TaskJob
from ggrt.evaluate.texts import bos_of, scored_windows, tokens_of
from ggrt.evaluate.windows import WindowJob, Windows
from ggrt.formats.logits import LOGITS, read_logits
from ggrt.jobs.job import Job, Totals
from ggrt.jobs.records import RecordFile
from ggrt.jobs.resuming import checkpoint_of, run_job
from ggrt.runtime.settings import Settings
from ggrt.storage import Output, cache_folder


class Scoring:
    def __init__(self, model: Path, settings: Settings, as_json: bool) -> None:
        self.header = read_model(model, settings)
        self._settings, self._batch, self._as_json = settings, settings.batch, as_json
        self._context = settings.context or self.header.hyperparameters.trained_context

    def perplexity(self, corpus: Corpus, chunks: int | None, output_type: int, stride: int) -> None:
        job = PerplexityJob([self.header], self._windows(corpus, chunks, stride), self._batch)
        self._losses(job, output_type, stride, None)

    def replies(self, corpus: Corpus, most: int | None) -> None:
        job = RepliesJob([self.header], scored_replies(self.header, corpus, self._context, most), self._batch)
        note_job_settings(self.header, self._settings, self._context)
        self.header.note_context(job.longest)
        terminal.note(f"perplexity: scoring the assistant's turns of {len(job.records)} chats")
        report = RepliesReport(job, self._as_json)
        report.finish(self._run("perplexity", job, report.update))

    def base_logits(
        self, corpus: Corpus, chunks: int | None, output_type: int, path: Path, overwrite: bool
    ) -> None:
        terminal.keep_clear(path)
        output = Output(path, LOGITS, inputs=[*self.header.file.paths, *corpus.paths])
        job = BaseLogitsJob(
            self.header,
            self._windows(corpus, chunks),
            self._batch,
            vocabulary=self.header.vocabulary_size,
            folder=cache_folder("jobs") if output.is_stream else output.target.parent,
            threads=self._settings.threads,
        )
        terminal.note(f"perplexity: the logits will take {terminal.size(job.layout.size)} in {path}")
        with output:
            if output.replaces_a_file and not overwrite:
                raise InputError(
                    f"{path} exists",
                    "add --kl-divergence to measure against it, or --overwrite to replace it",
                )
            records = RecordFile(output, checkpoint_of(job, self._settings, output).path)
            output.check_room(
                job.layout.size - records.size,
                "make room, take fewer --chunks, or use `ggrt compare`, which needs no such file",
            )
            with records.claim():
                self._losses(job, output_type, 0, output)

    def divergence(self, logits: Path, corpus: Corpus, chunks: int | None, chose_context: bool) -> None:
        base = read_logits(logits)
        context, vocabulary, _ = base.layout
        if vocabulary != self.header.vocabulary_size:
            raise InputError(
                f"{logits} is for a vocabulary of {vocabulary}, and {self.header.path} has "
                f"{self.header.vocabulary_size}",
                "make the file from this model's own base",
            )
        tokens = base.tokens().reshape(-1)
        if chose_context and self._context != context:
            terminal.warning(f"{logits} was made with -c {context}, so this run uses that too")
        if corpus.paths and not np.array_equal(tokens_of(self.header, corpus, most=len(tokens)), tokens):
            terminal.warning(f"{logits} was made from other tokens than this text's, and its own are scored")
        windows = Windows.halves(tokens, context, bos_of(self.header), chunks)
        self.header.note_context(windows.size)
        job = SavedBaseJob(self.header, base, windows, self._batch, self._settings.threads)
        self._announce("kl_divergence", "computing", job)
        report = DivergenceReport(self.header.path, job, self._as_json)
        report.finish(job.raised_targets(self._run("kl_divergence", job, report.update)))

    def tasks(self, suite: Suite, tasks: list[Task]) -> None:
        job = TaskJob(self.header, suite, tasks, self._batch, self._context)
        note_job_settings(self.header, self._settings, CONTEXTS_IN_TASK * self._context)
        self.header.note_context(job.longest - 1)
        terminal.note(f"{suite.name}: scoring {len(tasks)} tasks, with a chunk for each candidate")
        report = TaskReport(suite.name, job, self._as_json)
        self._run(suite.name, job, report.update)
        report.finish()

    def compare(self, quants: list[Path], corpus: Corpus, most: int | None, scope: Scope) -> Comparison:
        def announce(job: LiveBaseJob | PassageComparisonJob) -> None:
            if isinstance(job, LiveBaseJob):
                self._announce("compare", "computing", job)
            else:
                note_job_settings(self.header, self._settings, job.longest)
                terminal.note(
                    f"compare: scoring {len(job.records)} {'tasks' if scope == 'tasks' else 'chats'}"
                )

        return compare(
            *(self.header, quants, corpus, most, self._settings),
            scope=scope,
            on_job=announce,
            on_progress=ProgressLine("compare"),
        )

    def _windows(self, corpus: Corpus, chunks: int | None, stride: int = 0) -> Windows:
        return scored_windows(self.header, corpus, self._context, chunks, stride)

    def _losses(self, job: LossJob[Any], output_type: int, stride: int, output: Output | None) -> None:
        self._announce("perplexity", "calculating perplexity", job)
        report = PerplexityReport(job, output_type, stride, self._as_json)
        self._run("perplexity", job, report.update, output)
        report.finish()

    def _announce(self, name: str, doing: str, job: WindowJob[Any]) -> None:
        note_job_settings(self.header, self._settings, job.windows.size)
        terminal.note(
            f"{name}: {doing} over {len(job.windows)} chunks, n_ctx={job.windows.size}, "
            f"batch_size={self._batch}, n_seq={len(job.batches[0])}"
        )

    def _run(
        self, name: str, job: Job[Any], on_totals: Callable[[Totals], None], output: Output | None = None
    ) -> Totals:
        return run_job(
            job, self._settings, output=output, on_totals=on_totals, on_progress=ProgressLine(name)
        )
