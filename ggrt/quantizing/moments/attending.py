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


class Attending(NamedTuple):
    """One block's way from its projections to the result of its attention."""

    graph: Graph  # whose inputs are the projections' results
    projections: list[Projection]
    sources: list[Value]  # of the keys and values

    @property
    def probing_bytes(self) -> int:
        """The memory that `HeadSums` takes, and then factoring them."""
        values = (value for node in self.graph.nodes for value in (*node.inputs, *node.outputs))
        squares = sum(each.result.width**2 // each.heads for each in self.projections)
        return 2 * _PROBED_TOKENS * sum(value.row_bytes for value in values) + 6 * 8 * squares


NO_ATTENTION = Attending(Graph(()), [], [])


def attendings_of(graph: Graph) -> dict[int, Attending]:
    """Trace each block's attention back to the nearest matrices, by segment."""
    places = {node: place for place, node in enumerate(graph.nodes)}
    makers = {value: node for node in graph.nodes for value in node.outputs}
    attentions = {node: node.op for node in graph.nodes if isinstance(node.op, ops.Attention)}
    readers = Counter(op.slot for op in attentions.values())
    writes = {node.op.slot: node for node in graph.nodes if isinstance(node.op, ops.CacheWrite)}

    def behind(values: Iterable[Value], segment: int) -> set[Node]:
        nodes = {makers[value] for value in values if makers[value].segment == segment}
        earlier = [value for node in nodes if not _projects(node) for value in node.inputs]
        return nodes | behind(earlier, segment) if earlier else nodes

    def attending(node: Node, op: ops.Attention) -> Attending:
        write = writes[op.slot]
        queries, keys = behind(node.inputs, node.segment), behind(write.inputs[:1], node.segment)
        cached = behind(write.inputs, node.segment)
        # Keys that later blocks read too must serve queries that are not seen here.
        is_shared = readers[op.slot] > 1
        heads = dict.fromkeys(queries, op.heads) | dict.fromkeys(() if is_shared else keys, op.slot.heads)
        nodes = sorted({*queries, *cached, write, node}, key=places.__getitem__)
        return Attending(
            Graph(tuple(each for each in nodes if not _projects(each)), {"attended": node.outputs[0]}),
            [
                Projection(each.op.weights[0], each.outputs[0], heads[each])
                for each in filter(_projects, nodes)
                if each in heads and each.outputs[0].width % heads[each] == 0
            ],
            [each.inputs[0] for each in filter(_projects, nodes) if each in cached],
        )

    return {node.segment: attending(node, op) for node, op in attentions.items()}


def _projects(node: Node) -> bool:
    return isinstance(node.op, ops.MatMul)


def with_sinks(values: Arrays, sources: Iterable[Value], sizes: Sequence[int]) -> Arrays:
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
            each: np.zeros((each.heads, size, size))
            for each in attending.projections
            if each.weight.name in names
            for size in [each.result.width // each.heads]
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
