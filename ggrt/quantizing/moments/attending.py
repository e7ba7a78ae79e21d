"""What attention makes of errors in its queries, keys and values, which their inputs' moments do not tell."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ggrt.graph import ops
from ggrt.graph.graph import Graph, Node
from ggrt.graph.values import Value, Weight
from ggrt.quantizing.gradients.backpropagation import Tape
from ggrt.quantizing.gradients.rule import Run
from ggrt.quantizing.matrices import Matrix
from ggrt.quantizing.rounding import Heads, factor_heads
from ggrt.quantizing.workers import Workers
from ggrt.runtime.runner import Arrays

_PROBED_TOKENS = 512  # of each batch. A head is narrow, so its moments need far fewer than an input's.


class Projection(NamedTuple):
    """A product that makes queries or keys. Its weight may be some rows of a fused matrix."""

    weight: Weight
    result: Value
    heads: int

    @property
    def size(self) -> int:
        return self.result.width // self.heads


class Attending(NamedTuple):
    """One block's way from its projections to the result of its attention."""

    graph: Graph  # whose inputs are the projections' results
    projections: list[Projection]
    sources: set[Value]  # what the products of the keys and values multiply

    def working_bytes(self, tokens: int) -> int:
        """Return the most memory that `with_sinks` and `HeadSums` take, for a batch of so many tokens."""
        values = (value for node in self.graph.nodes for value in (*node.inputs, *node.outputs))
        probing = 2 * _PROBED_TOKENS * sum(value.row_bytes for value in values)  # with the gradients
        factoring = 6 * sum(8 * each.heads * each.size**2 for each in self.projections)
        return factoring + max(probing, tokens * sum(value.row_bytes for value in self.sources))


NO_ATTENTION = Attending(Graph(()), [], set())


def attendings_of(graph: Graph) -> dict[int, Attending]:
    """Trace each block's attention back to the nearest matrices, by segment."""
    attentions = {node: node.op for node in graph.nodes if isinstance(node.op, ops.Attention)}
    readers = Counter(op.slot for op in attentions.values())
    writes = {node.op.slot: node for node in graph.nodes if isinstance(node.op, ops.CacheWrite)}
    found = {}
    for node, op in attentions.items():
        block, write = [each for each in graph.nodes if each.segment == node.segment], writes[op.slot]
        _, of_cached = _traced(block, write.inputs)
        between, _ = _traced(block, node.inputs + write.inputs)
        projections = _projections(block, node.inputs[0], op.heads)
        if readers[op.slot] == 1:  # or the keys must also serve queries that are not seen here
            projections += _projections(block, write.inputs[0], op.slot.heads)
        found[node.segment] = Attending(
            Graph((*between, write, node), {"attended": node.outputs[0]}),
            projections,
            {product.inputs[0] for product in of_cached},
        )
    return found


def _traced(block: Sequence[Node], values: Iterable[Value]) -> tuple[list[Node], list[Node]]:
    """Return the nodes that lead to `values` from the nearest products, in order, and those products."""
    wanted, between, products = set(values), [], []
    for node in reversed(block):
        if wanted.isdisjoint(node.outputs):
            continue
        if isinstance(node.op, ops.MatMul):
            products.append(node)
        else:
            between.append(node)
            wanted.update(node.inputs)
    return between[::-1], products


def _projections(block: Sequence[Node], value: Value, heads: int) -> list[Projection]:
    _, products = _traced(block, [value])
    return [
        Projection(n.op.weights[0], n.outputs[0], heads) for n in products if n.outputs[0].width % heads == 0
    ]


def with_sinks(values: Arrays, sources: set[Value], sizes: Sequence[int]) -> Arrays:
    """Scale the rows of `sources`, so that in their moments a chunk's first token counts as much as the rest.

    Most heads rest most of their attention on it, so an error in its key or value reaches every token.
    """
    gains = np.ones((sum(sizes), 1), np.float32)
    gains[np.cumsum(sizes) - sizes, 0] = np.sqrt(sizes)
    return {**values, **{value: values[value] * gains for value in sources}}


class HeadSums:
    """The moments of the gradients of each head's queries and keys, when attention's result gets noise."""

    def __init__(self, attending: Attending, matrices: Iterable[Matrix]) -> None:
        """Only the projections that are among `matrices` are probed."""
        names = {matrix.name for matrix in matrices}
        self._graph, self._random, self._batches = attending.graph, np.random.default_rng(0), 0
        self.sums = {
            each: np.zeros((each.heads, each.size, each.size))
            for each in attending.projections
            if each.weight.name in names
        }
        self.tokens = 0

    def add(self, values: Arrays, sizes: Sequence[int], workers: Workers) -> None:
        """Probe the starts of some of a batch's chunks. Each batch begins with another of them."""
        chunks, left = np.split(np.arange(sum(sizes)), np.cumsum(sizes[:-1])), _PROBED_TOKENS
        for index in np.roll(np.arange(len(chunks)), -self._batches):
            if self.sums and len(rows := chunks[index][:left]):
                self._probe({value: values[value][rows] for value in self._graph.inputs}, len(rows), workers)
                left -= len(rows)
        self._batches += 1

    def factored(self, matrix: Matrix) -> dict[int, Heads]:
        """Return a matrix's queries and keys, by the rows that they start at."""
        return {
            matrix.top_of(each.weight): factor_heads(sums, self.tokens)
            for each, sums in self.sums.items()
            if each.weight.name == matrix.name and np.isfinite(sums).all()
        }

    def _probe(self, inputs: Arrays, tokens: int, workers: Workers) -> None:
        with np.errstate(all="ignore"):  # the moments of attention's result tell of what is not finite
            tape = Tape(self._graph, Run(np.zeros(tokens, np.int32), 0, workers, {}), inputs)
            noise = {v: self._random.standard_normal(x.shape, np.float32) for v, x in tape.outputs.items()}
            gradients = tape.rewind(noise)
            for each, sums in self.sums.items():
                by_head = gradients[each.result].reshape(tokens, each.heads, -1).transpose(1, 0, 2)
                sums += by_head.mT @ by_head
        self.tokens += tokens
