"""Take the text through one stage, and sum the moments of some of its inputs."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from ggrt.graph.values import Value
from ggrt.quantizing.calibration import Calibration
from ggrt.quantizing.moments.attending import HeadSums, with_sinks
from ggrt.quantizing.moments.stages import Stage
from ggrt.quantizing.moments.sums import Sums
from ggrt.quantizing.workers import Workers
from ggrt.runtime.loader import load
from ggrt.runtime.runner import Arrays, Runner, Span
from ggrt.scheduler.work import Want


class Collector:
    """Runs stages in order. Each value that goes from one to a later one is a file of rows in `folder`."""

    def __init__(self, calibration: Calibration, folder: Path, workers: Workers) -> None:
        self._calibration, self._workers = calibration, workers
        self.paths = {
            value: folder / f"{number}-{index}.rows"
            for number, stage in enumerate(calibration.stages.stages)
            for index, value in enumerate(stage.graph.carried)
        }

    def collect(self, stage: Stage, sums: Sums, heads: HeadSums, on_tokens: Callable[[int], None]) -> None:
        """Run a stage over the whole text, and add to the sums. `on_tokens` hears of each batch."""
        calibration, sources = self._calibration, stage.attending.sources
        size, paths = calibration.stages.work.parallel, self.paths
        with ExitStack() as cleanup:
            runner = cleanup.enter_context(load(calibration.model, stage.plan, calibration.settings))
            earlier = {
                v: cleanup.enter_context(paths[v].open("rb")) for v in stage.graph.inputs if v in paths
            }
            later = {value: cleanup.enter_context(paths[value].open("wb")) for value in stage.graph.carried}
            for start in range(0, len(calibration.chunks), size):
                chunks = calibration.chunks[start : start + size]
                sizes = [len(chunk) for chunk in chunks]
                tokens = sum(sizes)
                values = {value: _read(earlier.get(value), value, tokens) for value in stage.graph.inputs}
                values |= _step(runner, chunks, values)
                for value, file in later.items():
                    file.write(values[value].data)
                sums.add(with_sinks(values, sources, sizes), self._workers)
                heads.add(values, sizes, self._workers)
                on_tokens(tokens)


def _read(file: BinaryIO | None, value: Value, tokens: int) -> NDArray[np.generic]:
    """Read a value's next rows. The one that no stage makes is the tokens' types, which are all 0."""
    if file is None:
        return np.zeros((tokens, value.width), value.dtype)
    return np.frombuffer(file.read(tokens * value.row_bytes), value.dtype).reshape(tokens, value.width)


def _step(runner: Runner, chunks: Sequence[NDArray[np.int32]], inputs: Arrays) -> Arrays:
    with ExitStack() as cleanup:
        spans = []
        for chunk in chunks:
            cleanup.callback((sequence := runner.open()).free)
            # Every position is an output, or the last block would skip it.
            spans.append(Span.appending(sequence, chunk.tolist(), len(chunk)))
        return runner.step(spans, Want.EMBEDDINGS, inputs).values
