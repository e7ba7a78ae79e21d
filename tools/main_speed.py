"""Time `ggrt main` against the work of `ggrt bench`, which neither samples nor prints, in a Markdown table.

    python tools/main_speed.py -m smollm2-135m-Q4_0.gguf

A machine's speed can drift by more in a second than the two differ. So `main` runs here, with its output in
a file, and before every 16 tokens it pauses while as many run as they do in `bench`, over the same weights.
A pair of turns is left out if the system held up either, to over 1.3 times the median. The share is that of
the total times, with its standard error.
"""

import argparse
import os
import random
import shlex
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

from ggrt.cli.program import execute
from ggrt.generate import bursts
from ggrt.generate.loop import Loop
from ggrt.runtime.runner import Runner

TURN = 16  # tokens
HELD_UP = 1.3
VARIANTS = ["", "--repeat-penalty 1.1"]


class Pair(NamedTuple):
    """The seconds of a turn of each."""

    bench: float
    main: float


def take_turns(flags: Sequence[str]) -> list[Pair]:
    """Run `main` once. Its first token is not timed, as `bench` does not time a first pass."""
    marks: list[float] = []  # the start and the end of each of bench's turns
    steps, paused, step, bench = 0, 0.0, Loop.step, []

    def step_in_turns(loop: Loop) -> None:
        nonlocal steps, paused
        if not steps:
            runner = cleanup.enter_context(Runner(loop.runner.model, loop.runner.plan))
            bench.append((runner, runner.open()))
        ((runner, sequence),) = bench
        if steps % TURN == 1 or not steps:
            tokens = random.choices(range(runner.model.header.vocabulary_size), k=TURN if steps else 1)
            marks.append(time.perf_counter())
            for token in tokens:  # as in `time_workload`
                runner.feed(sequence, [token])
            marks.append(time.perf_counter())
            paused += marks[-1] - marks[-2]
        steps += 1
        step(loop)

    with ExitStack() as cleanup:
        # A pause must not pass for a slow token, whose text would be shown at once.
        clock = SimpleNamespace(monotonic=lambda: time.monotonic() - paused)
        cleanup.enter_context(patch.object(bursts, "time", clock))
        out, err = (cleanup.enter_context(tempfile.TemporaryFile("w+")) for _ in range(2))
        with redirect_stdout(out), redirect_stderr(err), patch.object(Loop, "step", step_in_turns):
            status = execute(["main", "-no-cnv", "-p", "Hello", "--ignore-eos", *flags])
        if status:
            err.seek(0)
            sys.exit(err.read().rstrip().rpartition("\n")[2])
    turns = zip(marks[2::2], marks[3::2], marks[4::2], strict=False)
    return [Pair(middle - start, end - middle) for start, middle, end in turns]


def row(flags: str, pairs: Sequence[Pair]) -> str:
    limits = Pair(*(HELD_UP * statistics.median(side) for side in zip(*pairs, strict=True)))
    kept = [pair for pair in pairs if pair.bench <= limits.bench and pair.main <= limits.main] or pairs
    bench, ours = map(statistics.fmean, zip(*kept, strict=True))
    error = statistics.pstdev(pair.bench - pair.main for pair in kept) / len(kept) ** 0.5 / ours
    name, share = f"main {flags}".strip(), f"{bench / ours:.1%} ± {error:.1%}"
    return f"| `{name}` | {TURN / ours:.1f} | {TURN / bench:.1f} | {share} | {len(kept)} of {len(pairs)} |"


def main(arguments: Sequence[str] | None = None) -> None:
    os.environ["GGRT_CONFIG"] = ""  # your own defaults must not reach what is measured
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("-m", required=True, metavar="GGUF")
    parser.add_argument("-n", type=int, default=128, help="tokens (128)")
    parser.add_argument("-t", default="-1", help="threads")
    parser.add_argument("--rounds", type=int, default=9, help="each with its own seed (9)")
    parser.add_argument(
        "--main", action="append", metavar="ARGS", help="a row's flags, as in --main='--temp 0'"
    )
    options = parser.parse_args(arguments)
    if options.rounds < 1 or options.n < TURN:
        parser.error(f"--rounds must be 1 or more, and -n {TURN} or more")
    shared = ["-m", options.m, "-n", str(options.n + 2), "-c", str(options.n + 2 * TURN), "-t", options.t]
    print("| Command | Tokens a second | `bench` | Share | Pairs of turns |\n|---|---:|---:|---:|---:|")
    for flags in options.main or VARIANTS:
        runs = (take_turns([*shared, "-s", str(seed), *shlex.split(flags)]) for seed in range(options.rounds))
        print(row(flags, [pair for run in runs for pair in run]), flush=True)


if __name__ == "__main__":
    main()
