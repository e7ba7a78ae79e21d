"""Perplexity in llama.cpp's lines, or as JSON."""

import os
import sys
from typing import Any

from ggrt.cli import terminal
from ggrt.cli.reports.jobs import write_json
from ggrt.evaluate.perplexity import LossJob
from ggrt.evaluate.statistics import Figure, Moments
from ggrt.jobs.job import Totals


def write_conclusion(line: str) -> None:
    """Write a final line to stdout, and to stderr too, where llama.cpp puts it and scripts look for it."""
    terminal.write(f"{line}\n")
    if not os.path.sameopenfile(sys.stdout.fileno(), sys.stderr.fileno()):
        terminal.note(line)


def write_estimate(perplexity: Figure) -> None:
    terminal.write("\n")
    write_conclusion(f"Final estimate: PPL = {perplexity.value:.4f} +/- {perplexity.uncertainty:.5f}")


class PerplexityReport:
    def __init__(self, job: LossJob[Any], output_type: int, stride: int, as_json: bool) -> None:
        self._job, self._output_type, self._stride, self._as_json = job, output_type, stride, as_json
        self._loss = Moments()
        self._running: list[float] = []

    def update(self, totals: Totals) -> None:
        for loss in self._job.estimates(totals, self._loss):
            self._loss = loss
            self._running.append(loss.mean.exponential().value)
            if not self._as_json:
                terminal.write(self._row(len(self._running) - 1))

    def finish(self) -> None:
        perplexity = self._loss.mean.exponential()
        if self._as_json:
            write_json(
                {
                    "model": str(self._job.models[0].path),
                    "context": self._job.windows.size,
                    "chunks": len(self._running),
                    "scored_tokens": self._loss.count,
                    "perplexity": perplexity._asdict(),
                    "running_perplexity": self._running,
                }
            )
            return
        write_estimate(perplexity)

    def _row(self, chunk: int) -> str:
        perplexity, loss = self._running[chunk], self._loss.mean
        if self._output_type == 0:
            return f"[{chunk + 1}]{perplexity:.4f},"
        if self._stride:
            return f"{chunk * self._stride:8d}  {perplexity:.4f}\n"
        # llama.cpp gives every chunk of a batch the offset of its first.
        offset = (chunk - chunk % len(self._job.batches[0])) * self._job.windows.size
        return f"{offset:8d}  {perplexity:.4f}  {loss.value:f}  {loss.uncertainty:f}\n"
