"""The timings with which `main` and `chat` end."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from ggrt.cli import terminal
from ggrt.generate.request import Timings
from ggrt.runtime.runner import Runner


@contextmanager
def timed(timings: Timings, runner: Runner, started: float) -> Iterator[None]:
    """End with the timings, also after Ctrl-C, which is how a text with no limit ends."""
    loaded = time.perf_counter()
    try:
        yield
    except KeyboardInterrupt:
        _report(timings, runner, loaded - started, time.perf_counter() - loaded)
        raise
    _report(timings, runner, loaded - started, time.perf_counter() - loaded)


def _report(timings: Timings, runner: Runner, loading: float, total: float) -> None:
    """Print the timings in llama.cpp's format, which scripts search for."""
    terminal.note(f"{'load':>11} time = {1000 * loading:10.2f} ms")
    for name, watch, unit in (
        ("sampling", timings.sampling, "runs"),
        ("prompt eval", timings.prompt, "tokens"),
        ("eval", timings.generation, "runs"),
    ):
        if watch.tokens and watch.seconds:
            milliseconds = 1000 * watch.seconds
            terminal.note(
                f"{name:>11} time = {milliseconds:10.2f} ms / {watch.tokens:5d} {unit:6} "
                f"({milliseconds / watch.tokens:8.2f} ms per token, "
                f"{watch.tokens / watch.seconds:8.2f} tokens per second)"
            )
    tokens = timings.prompt.tokens + timings.generation.tokens
    terminal.note(f"{'total':>11} time = {1000 * total:10.2f} ms / {tokens:5d} tokens")
    if drafted := timings.drafts.drafted:
        kept = timings.drafts.kept
        terminal.note(
            f"draft acceptance = {kept / drafted:10.5f}    ({kept:5d} accepted / {drafted:5d} generated)"
        )
    choices, hits, uploads = runner.programs.expert_tally()
    if choices:
        terminal.note(
            f"expert cache hit = {100 * hits / choices:10.2f} %  / {choices:5d} choices ({uploads} uploads)"
        )
