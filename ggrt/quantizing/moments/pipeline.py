"""The order of a calibrated run: for each block, collect its moments, round its matrices, and save."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ggrt.errors import ModelError
from ggrt.graph.passes import PRODUCTS
from ggrt.jobs.resuming import Progress
from ggrt.quantizing.calibration import Calibration
from ggrt.quantizing.matrices import check_finite
from ggrt.quantizing.moments.attending import HeadSums
from ggrt.quantizing.moments.checkpoint import Checkpoint
from ggrt.quantizing.moments.clock import Clock
from ggrt.quantizing.moments.collecting import Collector
from ggrt.quantizing.moments.inputs import Input, Readers
from ggrt.quantizing.moments.stages import Stage, with_priors
from ggrt.quantizing.moments.sums import Sums
from ggrt.quantizing.recipe import Recipe
from ggrt.quantizing.rounding import Factored, factor_moments
from ggrt.quantizing.slabs import OnTensor, Quant, SlabWriter, calibrated_slabs
from ggrt.quantizing.workers import Workers
from ggrt.storage import WriteError

_FEW_TOKENS = 4096

_log = logging.getLogger("ggrt")


def write_calibrated(
    quants: Sequence[Quant],
    calibration: Calibration,
    workers: Workers,
    on_tensor: OnTensor,
    on_time: Callable[[Progress], None],
) -> None:
    """Write quants with calibrated rounding, going on from where the same run stopped before."""
    checkpoint = Checkpoint(quants, calibration)
    try:
        with checkpoint:
            _Run([quant.recipe for quant in quants], calibration, checkpoint, workers, on_tensor).run(on_time)
            checkpoint.deliver()
    except BrokenPipeError:
        raise
    except OSError as error:
        raise WriteError(
            f"cannot write {quants[0].outputs[0].path}: {error.strerror or error}",
            "mend that, and the same command will resume",
        ) from None


class _Run:
    def __init__(
        self,
        recipes: Sequence[Recipe],
        calibration: Calibration,
        checkpoint: Checkpoint,
        workers: Workers,
        on_tensor: OnTensor,
    ) -> None:
        self._calibration, self._checkpoint, self._workers = calibration, checkpoint, workers
        self._collector = Collector(calibration, checkpoint.folder, workers)
        self._stages = _needed(calibration.stages.stages, recipes)
        token_bytes = max(
            sum(value.row_bytes for value in (*calibration.stages.carried_after(done), *stage.graph.carried))
            for done, stage in enumerate(self._stages)
        )
        self._writer = SlabWriter(
            recipes, checkpoint.open(token_bytes * calibration.tokens), workers, on_tensor
        )

    def run(self, on_time: Callable[[Progress], None]) -> None:
        calibration, checkpoint, writer = self._calibration, self._checkpoint, self._writer
        _log.info("calibrating on %d tokens in %d chunks", calibration.tokens, len(calibration.chunks))
        if calibration.tokens < _FEW_TOKENS:
            _log.warning("so short a text gains little; give one of %d tokens or more", _FEW_TOKENS)
        if (first := checkpoint.stages_done) > 1:
            _log.info("resuming after block %d, from %s", first - 1, checkpoint.folder)
        writer.write_headers()
        writer.restore(checkpoint.finished)
        if not first:
            self._write_the_rest()
        work = [self._work_of(stage) for stage in self._stages]
        clock = Clock(work, first, len(calibration.chunks), on_time)
        for done, stage in enumerate(self._stages[first:], first + 1):
            for inputs in calibration.stages.rounds(stage.readers):
                self._round(stage, inputs, clock)
            states = calibration.stages.carried_after(done)
            checkpoint.save(writer.finished, [self._collector.paths[value] for value in states])

    def _write_the_rest(self) -> None:
        """Write the tensors that get no moments: those that are copied, tables, and blocks that never run."""
        matrices = {matrix for stage in self._stages for own in stage.readers.values() for matrix in own}
        calibrated = {tensor.name for matrix in matrices for tensor in matrix.tensors}
        rest = (each for each in self._calibration.model.file.tensors.values() if each.name not in calibrated)
        for _ in self._writer.write(slab for tensor in rest for slab in self._writer.slabs_of(tensor)):
            pass

    def _round(self, stage: Stage, inputs: Sequence[Input], clock: Clock) -> None:
        cost, sums = _token_cost(stage), Sums(with_priors(inputs))
        heads = HeadSums(stage.attending, [matrix for each in inputs for matrix in stage.readers[each]])
        self._collector.collect(stage, sums, heads, lambda tokens: clock.count("running", tokens * cost))
        slabs = (
            slab
            for each, factored in zip(inputs, self._factored(sums, inputs, stage.readers), strict=True)
            for matrix in stage.readers[each]
            for slab in calibrated_slabs(matrix, each.expert, factored, heads.factored(matrix))
        )
        for slab, _ in self._writer.write(slabs):
            clock.count("rounding", len(slab.rows) * slab.tensor.shape[-1])

    def _factored(self, sums: Sums, inputs: Sequence[Input], readers: Readers) -> Iterator[Factored]:
        """Factor the inputs' moments on the workers, a few ahead of the reader, and let go of the sums."""
        model = self._calibration.model
        if faulty := [each for each in readers if each in sums.tokens and not sums.is_finite(each)]:
            check_finite(model.file)
            raise ModelError(
                f"{model.path}: on this text, the input of {readers[faulty[0]][0].name} is not finite",
                "the model itself overflows, so download or convert it again, and as bf16 if it is f16",
            )
        pooled = {each.prior for each in inputs if each.prior}
        priors = {prior: sums.whole(prior) / np.float32(sums.tokens[prior]) for prior in pooled}
        for prior in pooled.difference(inputs):
            sums.drop(prior)

        def factor(each: Input) -> Factored:
            factored = factor_moments(sums.whole(each), sums.tokens[each], each.prior and priors[each.prior])
            sums.drop(each)
            return factored

        return self._workers.map(factor, inputs)

    def _work_of(self, stage: Stage) -> Counter[str]:
        runs = len(self._calibration.stages.rounds(stage.readers)) * self._calibration.tokens
        weights = sum(matrix.rows * matrix.columns for own in stage.readers.values() for matrix in own)
        return Counter(running=runs * _token_cost(stage), rounding=weights)


def _needed(stages: Sequence[Stage], recipes: Sequence[Recipe]) -> list[Stage]:
    """Leave out the matrices that no recipe rounds to blocks, and the stages after the last that has any."""
    rounded = {
        matrix.name
        for recipe in recipes
        for matrix, kind in recipe.types.items()
        if kind.quantized and kind is not matrix.type
    }
    needed = []
    for stage in stages:
        kept = {each: [m for m in own if m.name in rounded] for each, own in stage.readers.items()}
        needed.append(stage._replace(readers={each: own for each, own in kept.items() if own}))
    return needed[: 1 + max((index for index, stage in enumerate(needed) if stage.readers), default=0)]


def _token_cost(stage: Stage) -> int:
    """Estimate the operations that a token takes in a stage's products and in their moments."""
    products = [node for node in stage.graph.nodes if isinstance(node.op, PRODUCTS)]
    multiplied = sum(2 * node.op.weights[0].columns * node.outputs[0].width for node in products)
    squared = {each.value: each.value.width * each.columns for each in stage.readers}
    return multiplied + sum(squared.values())
