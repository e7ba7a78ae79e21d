"""Write quantized copies of a model, all in one pass over it. Threads encode while the files are written."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from typing import NamedTuple

from ggrt.jobs.resuming import Progress, ignore
from ggrt.quantizing.recipe import Recipe
from ggrt.quantizing.slabs import OnTensor, Sink, SlabWriter
from ggrt.quantizing.workers import Workers
from ggrt.storage import Output


class Quant(NamedTuple):
    recipe: Recipe
    outputs: Sequence[Output]  # one for each of its layouts, and entered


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
    recipes = [quant.recipe for quant in quants]
    total = sum(layout.size for recipe in recipes for layout in recipe.layouts)
    quants[0].outputs[0].check_room(total)
    with closing(Workers(threads)) as workers, ExitStack() as files:
        sinks = [[Sink(files.enter_context(output.open())) for output in quant.outputs] for quant in quants]
        writer = SlabWriter(recipes, sinks, workers, on_tensor)
        done = writer.write_headers()
        slabs = (slab for change in recipes[0].changes for slab in writer.slabs_of(change.source))
        for added in writer.write(slabs):
            done += added
            if progress:
                progress(done, total)
