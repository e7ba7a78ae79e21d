"""Find what each matrix multiplies, and make a graph that gives those values out, a block at a time."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ggrt.graph import ops
from ggrt.graph.graph import Graph, Node
from ggrt.graph.passes import PRODUCTS
from ggrt.graph.values import Slot, Value
from ggrt.quantizing.matrices import Matrix
from ggrt.runtime.runner import Arrays


class Input(NamedTuple):
    """The rows that a matrix multiplies, or one of its experts. Matrices with an equal one share moments."""

    value: Value
    columns: int
    choices: Value | None = None  # the router's. Without them, the experts are heads, and lie side by side.
    expert: int = 0
    pooled: bool = False  # whether all experts read the same rows, whose moments are then a prior for each

    @property
    def prior(self) -> "Input | None":
        return Input(self.value, self.columns) if self.pooled else None

    @property
    def moments_bytes(self) -> int:
        return 4 * self.columns**2

    def rows(self, values: Arrays) -> NDArray[np.float32]:
        """Pick its rows out of a step's values: (rows, columns)."""
        x: NDArray[np.float32] = values[self.value]
        x = x.reshape(len(x), -1, self.columns)
        if self.choices is None:
            return x[:, self.expert]
        tokens, places = np.nonzero(values[self.choices] == self.expert)
        own: NDArray[np.float32] = x[tokens, 0 if self.pooled else places]
        return own


Readers: TypeAlias = dict[Input, list[Matrix]]


def readers_of(graph: Graph, matrices: Sequence[Matrix]) -> dict[int, Readers]:
    """Return the inputs of the blocks' matrices and of the output matrix, by segment."""
    unfound = {matrix.name: matrix for matrix in matrices if matrix.block is not None or matrix.makes_logits}
    makers = {weight.name: node for node in graph.nodes for weight in node.op.weights}
    readers: dict[int, Readers] = {}
    for node in graph.nodes:
        if isinstance(node.op, PRODUCTS) and (matrix := unfound.pop(node.op.weight.name, None)):
            value, *routed = node.inputs
            if matrix.kind == "attn_kv_b":  # llama.cpp applies it to the latent, unabsorbed
                (value,) = makers[matrix.name.replace("attn_kv_b", "attn_kv_a_norm")].outputs
            pooled = bool(routed) and not matrix.kind.startswith("ffn_down")
            for expert in range(matrix.experts):
                each = Input(value, matrix.columns, routed[0] if routed else None, expert, pooled)
                readers.setdefault(node.segment, {}).setdefault(each, []).append(matrix)
    return readers


def tapped(graph: Graph, readers: dict[int, Readers], others: Iterable[Value]) -> Graph:
    """Make the inputs' values and `others` the graph's only results, and let it be cut after any segment."""
    values = (value for own in readers.values() for each in own for value in (each.value, each.choices))
    wanted = filter(None, dict.fromkeys([*values, *others]))
    results = {f"input {index}": value for index, value in enumerate(wanted)}
    return Graph(_with_own_caches(graph.nodes), results).computing(results)


def _with_own_caches(nodes: Sequence[Node]) -> tuple[Node, ...]:
    """Have each block that reads an earlier block's cache, as Gemma 4's do, fill one of its own instead.

    The keys and values then cross the cuts in between, like any other value.
    """
    writes: dict[Slot, Node] = {}
    changed = []
    for node in nodes:
        if isinstance(node.op, ops.CacheWrite):
            writes[node.op.slot] = node
        elif isinstance(node.op, ops.Attention) and (write := writes[node.op.slot]).segment < node.segment:
            own = replace(node.op.slot)
            changed.append(Node(ops.CacheWrite(own), write.inputs, (), node.segment))
            node = node._replace(op=replace(node.op, slot=own))
        changed.append(node)
    return tuple(changed)
