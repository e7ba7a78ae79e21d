"""Run `ggrt quantize`, and report on each matrix and each quant."""

from collections import Counter
from collections.abc import Sequence
from functools import cache

from ggrt.cli import terminal
from ggrt.cli.reports.jobs import ProgressLine
from ggrt.evaluate.summary import Size
from ggrt.fetching import locate_unquantized
from ggrt.quantizing.recipe import Change, Recipe
from ggrt.quantizing.request import Destination, Goal, QuantizeRequest
from ggrt.quantizing.run import Listener, Made, quantize


def run(model: str, destination: Destination, goals: Sequence[Goal], request: QuantizeRequest) -> None:
    if not request.dry_run:
        terminal.keep_clear(destination.path)
    lines, line_of = _MatrixLines(goals, request.dry_run), cache(ProgressLine)
    with terminal.progress() as progress:
        listener = Listener(progress, lambda stage, now: line_of(stage)(now), lines.start, lines.write)
        quants = quantize(locate_unquantized(model, progress), destination, goals, request, listener)
    for quant in quants:
        _write_summary(quant, request.dry_run)


def _write_summary(quant: Made, dry_run: bool) -> None:
    (first, *others), recipe = quant.paths, quant.recipe
    before = Size.of(recipe.source.tensors.values())
    shards = f" and {len(others)} more" if others else ""
    terminal.write(
        f"{'would write' if dry_run else 'wrote'} {terminal.one_line(str(first))}{shards}: "
        f"{terminal.size(recipe.size)} ({recipe.size:,} bytes), {recipe.bits_per_weight:.3f} bits a weight, "
        f"from {8 * before.bytes / before.parameters:.3f}\n"
    )
    if loss := quant.loss:
        measure = f"{loss.name} on {loss.held_out}" if loss.held_out else f"expected {loss.name}, roughly"
        terminal.write(f"{measure}: {loss.value:.3g}\n")


class _MatrixLines:
    """A line for each matrix of each quant, as it is done."""

    def __init__(self, goals: Sequence[Goal], dry_run: bool) -> None:
        self._names = [goal.name if goal else "COPY" for goal in dict.fromkeys(goals)]
        self._labels: dict[int, str] = {}  # that start the lines of each recipe, if there are several
        self._dry_run, self._done = dry_run, Counter[int]()
        self._total, self._width = "", 0

    def start(self, recipes: Sequence[Recipe]) -> None:
        names = [change.source.name for change in recipes[0].changes if change.matrix]
        self._total, self._width = str(len(names)), max(map(len, names))
        if len(recipes) > 1:
            width = max(map(len, self._names)) + 1
            self._labels = {
                id(each): name.ljust(width) for each, name in zip(recipes, self._names, strict=True)
            }
        for recipe in recipes if self._dry_run else ():
            for change in recipe.changes:
                self.write(recipe, change, None)

    def write(self, recipe: Recipe, change: Change, error: float | None) -> None:
        source, result, matrix = change
        if matrix:
            self._done[id(recipe)] += 1
            shape = " x ".join(map(str, source.shape[::-1]))  # as `ggrt info` and llama.cpp list them
            terminal.write(
                f"{self._labels.get(id(recipe), '')}"
                f"[{self._done[id(recipe)]:{len(self._total)}}/{self._total}] {source.name:{self._width}} "
                f"{shape:>18}  {source.type.name:>6} -> {result.type.name:7} {terminal.size(result.size):>10}"
                + ("\n" if error is None else f"  error {error:6.2%}\n")
            )
