"""The work of `ggrt quantize`, and its report."""

import itertools
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from pathlib import Path

from ggrt.cli import terminal
from ggrt.cli.reports.jobs import ProgressLine
from ggrt.datasets.corpus import Corpus
from ggrt.errors import InputError
from ggrt.evaluate.summary import Size
from ggrt.formats.model_file import MODEL
from ggrt.quantizing.choosing import Overrides, refuse_requantizing, types_of_mix
from ggrt.quantizing.importance import UNIFORM, Importance
from ggrt.quantizing.matrices import Matrix, matrices_of
from ggrt.quantizing.measurements import Measurements
from ggrt.quantizing.measuring import measure, read_finished, samples_of
from ggrt.quantizing.mixes import Mix
from ggrt.quantizing.recipe import Change, Recipe
from ggrt.quantizing.request import Destination, Goal, QuantizeRequest
from ggrt.quantizing.targets import Allowance, Target, candidates_of
from ggrt.quantizing.workers import Workers
from ggrt.quantizing.writing import Quant, write_quants
from ggrt.runtime.header import Header
from ggrt.storage import Output


def to_mix(
    path: Path,
    destination: Destination,
    mix: Mix,
    request: QuantizeRequest,
    overrides: Overrides,
    threads: int | None,
) -> None:
    model = Header.read(path, any_kind=True)
    with _claim(destination, model, request) as output:
        matrices = matrices_of(model)
        importance = Importance.read(request.imatrix, model, matrices) if request.imatrix else UNIFORM
        pinned = overrides.pinned(matrices)
        free = [matrix for matrix in matrices if matrix not in pinned]
        types = pinned | types_of_mix(
            mix, model.hyperparameters, free, calibrated=request.imatrix is not None, pure=request.pure
        )
        if not request.allow_requantize:
            refuse_requantizing(types)
        _carry_out(Recipe(model.file, types, mix.file_type, importance), output, request.dry_run, threads)


def to_target(
    path: Path,
    destination: Destination,
    goal: Goal,
    corpus: Corpus,
    request: QuantizeRequest,
    overrides: Overrides,
    threads: int | None,
) -> None:
    """Quantize to a size. All that can be refused is refused before the measuring, which may take hours."""
    model = Header.read(path, any_kind=True)
    if not model.writes_text:
        raise InputError(
            f"{path} is a model for `ggrt embed`, and has no logits to measure a mix by",
            "name a type, such as Q8_0",
        )
    if model.graph.states:
        raise InputError(
            f"{path} has recurrent layers, and ggrt cannot yet measure a mix through them",
            "name a type, such as Q4_K_M",
        )
    if goal.measurements and os.path.realpath(goal.measurements) == os.path.realpath(destination.path):
        raise InputError(
            f"{destination.path} cannot hold both the model and its measurements", "name another output"
        )
    with _claim(destination, model, request, *corpus.paths) as output:
        matrices = matrices_of(model)
        given = Importance.read(request.imatrix, model, matrices) if request.imatrix else UNIFORM
        pinned = overrides.pinned(matrices)
        if not request.allow_requantize:
            refuse_requantizing(pinned)
        candidates = candidates_of(matrices, pinned, goal.head_bits, requantize=request.allow_requantize)
        allowance = Allowance(Target(goal.bits, goal.size), model.file, given, candidates)
        if not request.dry_run:
            output.check_room(allowance.file_size)

        with closing(Workers(threads)) as workers:
            found = _measurements(model, matrices, goal, corpus, workers)
            terminal.note("trying each type on each matrix")
            with terminal.progress() as progress:
                recipe, divergence = allowance.spend(found, workers, progress)
        _carry_out(recipe, output, request.dry_run, threads)
    terminal.write(f"expected KL divergence on the measured text: {divergence:.4f}\n")


def _claim(
    destination: Destination, model: Header, request: QuantizeRequest, *texts: Path
) -> AbstractContextManager[Output]:
    inputs = [*model.file.paths, *texts, *filter(None, [request.imatrix])]
    output = Output(destination.path, MODEL, inputs=inputs, replace=destination.typed)
    if request.dry_run:
        return nullcontext(output)
    terminal.keep_clear(destination.path)
    return output


def _measurements(
    model: Header, matrices: Sequence[Matrix], goal: Goal, corpus: Corpus, workers: Workers
) -> Measurements:
    if not corpus.paths:
        assert goal.measurements
        return read_finished(model, matrices, goal.measurements)
    context = goal.context or model.hyperparameters.trained_context
    samples = samples_of(model, corpus, context, goal.chunks, parse_special=goal.parse_special)
    line = ProgressLine("measuring")
    return measure(model, matrices, samples, goal.measurements, workers, memory=goal.memory, on_progress=line)


def _carry_out(recipe: Recipe, output: Output, dry_run: bool, threads: int | None) -> None:
    report = _Report(recipe)
    if dry_run:
        for change in recipe.changes:
            report.tensor(change)
    else:
        with terminal.progress() as progress:
            write_quants(
                [Quant(recipe, [output])],
                threads,
                progress=progress,
                on_tensor=lambda _, change, error: report.tensor(change, error),
            )
    before = Size.of(recipe.source.tensors.values())
    bits = 8 * sum(change.result.size for change in recipe.changes) / before.parameters
    terminal.write(
        f"{'would write' if dry_run else 'wrote'} {terminal.one_line(str(output.path))}: "
        f"{terminal.size(recipe.layout.size)} ({recipe.layout.size:,} bytes), {bits:.3f} bits a weight, "
        f"from {8 * before.bytes / before.parameters:.3f}\n"
    )


class _Report:
    """A line for each matrix, as it is done."""

    def __init__(self, recipe: Recipe) -> None:
        names = [change.source.name for change in recipe.changes if change.matrix]
        self._numbers, self._total, self._width = itertools.count(1), str(len(names)), max(map(len, names))

    def tensor(self, change: Change, error: float | None = None) -> None:
        source, result, matrix = change
        if matrix:
            shape = " x ".join(map(str, source.shape[::-1]))  # as `ggrt info` and llama.cpp list them
            terminal.write(
                f"[{next(self._numbers):{len(self._total)}}/{self._total}] {source.name:{self._width}} "
                f"{shape:>18}  {source.type.name:>6} -> {result.type.name:6} {terminal.size(result.size):>10}"
                + ("\n" if error is None else f"  error {error:6.2%}\n")
            )
