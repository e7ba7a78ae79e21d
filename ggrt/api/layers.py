"""`Model.hidden_states`: what chosen layers make of some tokens."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from ggrt.api import arguments
from ggrt.errors import refuse
from ggrt.graph.passes import layer_name, with_layers
from ggrt.runtime.loader import work_of
from ggrt.runtime.runner import Span
from ggrt.runtime.sharing import SharedModel
from ggrt.scheduler.work import Want


def hidden_states(
    shared: SharedModel, tokens: list[int], layers: Iterable[int] | None
) -> NDArray[np.float32]:
    """Run the tokens on a runner of their own, since a session's programs keep no layer's output."""
    graph = shared.header.graph
    chosen = _chosen(layers, count=graph.head_segment)
    shared.header.note_context(len(tokens))
    work = work_of(shared.settings, len(tokens), wants=Want.SCORES, batches=1)
    runner = shared.open(shared.plan(work, with_layers(graph, chosen)))
    try:
        results = runner.step([Span.appending(runner.open(), tokens, len(tokens))], Want.SCORES)
    finally:
        shared.release(runner)
    return np.stack([results[layer_name(layer)] for layer in chosen])


def _chosen(layers: Iterable[int] | None, count: int) -> list[int]:
    listed = list(range(count) if layers is None else layers) if isinstance(layers, Iterable | None) else []
    if not listed:
        refuse("layers", layers, "a list of their numbers, such as [-1]")
    return [arguments.whole("a layer", layer, -count, count - 1) % count for layer in listed]
