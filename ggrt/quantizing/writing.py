"""Write quantized copies of a model, all in one pass over it. Threads encode while the files are written."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing

from ggrt.jobs.resuming import Progress, ignore
from ggrt.quantizing.moments.pipeline import write_calibrated
from ggrt.quantizing.slabs import OnTensor, Quant, Sink, SlabWriter
from ggrt.quantizing.workers import Workers


def write_quants(
    quants: Sequence[Quant],
    threads: int | None = None,
    *,
    progress: Callable[[int, int], None] | None = None,
    on_tensor: OnTensor = ignore,
    on_time: Callable[[Progress], None] = ignore,
) -> None:
    """Write quants that have one source, and one calibration or none.

    Without one, `progress` is given the bytes written and their total. With one, `on_time` is called instead.
    """
    with closing(Workers(threads)) as workers:
        if calibration := quants[0].recipe.calibration:
            write_calibrated(quants, calibration, workers, on_tensor, on_time)
        else:
            _write_in_order(quants, workers, on_tensor, progress or ignore)


def _write_in_order(
    quants: Sequence[Quant], workers: Workers, on_tensor: OnTensor, progress: Callable[[int, int], None]
) -> None:
    recipes = [quant.recipe for quant in quants]
    total = sum(recipe.size for recipe in recipes)
    quants[0].outputs[0].check_room(total)
    with ExitStack() as files:
        sinks = [[Sink(files.enter_context(output.open())) for output in quant.outputs] for quant in quants]
        writer = SlabWriter(recipes, sinks, workers, on_tensor)
        done = writer.write_headers()
        slabs = (slab for change in recipes[0].changes for slab in writer.slabs_of(change.source))
        for _, added in writer.write(slabs):
            done += added
            progress(done, total)
