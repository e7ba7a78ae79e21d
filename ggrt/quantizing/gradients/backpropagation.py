"""Take one sample through a model and back, a segment at a time."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ggrt.graph import ops
from ggrt.graph.graph import LOGITS, Graph, Node
from ggrt.graph.values import Value
from ggrt.quantizing.gradients import attention, products, recurrent, routing, rowwise
from ggrt.quantizing.gradients.rule import Applied, Array, Run

RULES: dict[type[ops.Op], Callable[..., Applied]] = {
    ops.Embed: products.embed,
    ops.MatMul: products.matmul,
    ops.ExpertMatMul: products.expert_matmul,
    ops.HeadMatMul: products.head_matmul,
    ops.Attention: attention.attention,
    ops.Convolve: recurrent.convolve,
    ops.DeltaScan: recurrent.delta_scan,
    ops.MambaScan: recurrent.mamba_scan,
    ops.Norm: rowwise.norm,
    ops.Add: rowwise.add,
    ops.Multiply: rowwise.multiply,
    ops.Slice: rowwise.slice_heads,
    ops.Concatenate: rowwise.concatenate,
    ops.Activate: rowwise.activate,
    ops.SelectOutputs: rowwise.select_outputs,
    ops.Rope: rowwise.rope,
    ops.Route: routing.route,
    ops.Combine: rowwise.combine,
}

_LOGITS_AT_ONCE = 1 << 24
_TEMPORARIES = 7  # arrays as large as its widest value that an op holds at once


Arrays: TypeAlias = dict[Value, Array]


class Tape:
    """Some segments that have run forward, with all that the backward pass needs."""

    def __init__(self, part: Graph, run: Run, inputs: Arrays) -> None:
        self._steps: list[tuple[Node, Callable[[Array], Sequence[Array]]]] = []
        arrays: dict[Value, Any] = dict(inputs)
        for node in _without_cache(part.nodes):
            outputs, backward = RULES[type(node.op)](node.op, run, *(arrays[value] for value in node.inputs))
            arrays |= zip(node.outputs, outputs, strict=True)
            self._steps.append((node, backward))
        self.outputs: Arrays = {value: arrays[value] for value in part.outputs}

    def rewind(self, gradients: Arrays) -> Arrays:
        """Replace the gradients of the outputs by those of the inputs, once. Any others stay as they are."""
        while self._steps:
            node, backward = self._steps.pop()
            if node.outputs[-1] not in gradients:  # a part of a fused tensor that nothing reads
                continue
            for value, part in zip(node.inputs, backward(gradients.pop(node.outputs[-1])), strict=False):
                gradients[value] = gradients[value] + part if value in gradients else part
        return gradients


class Needs(NamedTuple):
    """The bytes of memory that backpropagation needs."""

    memory: int  # at the least
    tape: int  # more for each block whose tape is kept, which spares it a second run forward


def needs_of(graph: Graph, tokens: int, threads: int) -> Needs:
    def rows_of(segments: range) -> list[int]:
        return [value.row_bytes for node in graph.nodes if node.segment in segments for value in node.outputs]

    *blocks, logits = map(rows_of, graph.inseparable())
    hidden = blocks[0][0]
    tape = tokens * max(map(sum, blocks))
    working = max(
        tape + _TEMPORARIES * tokens * max(map(max, blocks)),
        _TEMPORARIES * _head_rows(graph, tokens) * max(logits),
    )
    # A task holds a tile and its gradient, or a tile of scores, and slices of its operands.
    task = 4 * (3 * products.STRIP * products.STRIDE + tokens * (products.STRIDE + 6 * products.STRIP))
    mapped = max(sum(tensor.data.size for tensor in weight.parts) for weight in graph.weights)
    return Needs(working + 3 * tokens * hidden + threads * task + mapped, tape)


def backpropagate(
    graph: Graph,
    run: Run,
    seed: Callable[[Array], Array],
    *,
    first_size: int | None = None,
    tapes: int,
    folder: Path,
    on_step: Callable[[float], None],
) -> None:
    """Run one sample forward and backward, adding its squared gradients to `run.found`.

    `seed` turns rows of the result into their gradient, and `on_step` hears of each share of the work. In a
    pair of texts, the first has `first_size` tokens.

    The last `tapes` segments keep theirs. The others' inputs wait in `folder`, and they run forward twice.
    """
    *body, head = parts = [graph.part(segments) for segments in graph.inseparable()]
    kept: list[Tape] = []
    offsets: list[int] = []
    second = np.arange(len(run.tokens))[:, None] >= (first_size or len(run.tokens))
    carried: Arrays = dict.fromkeys(graph.inputs, np.minimum(second, graph.token_types - 1))  # their types
    share = 1 / len(parts)
    with tempfile.TemporaryFile(dir=folder) as waiting:
        for index, part in enumerate(body):
            if index < len(body) - tapes:
                offsets.append(waiting.tell())
                for value in part.inputs:
                    np.save(waiting, carried[value])
                carried |= Tape(part, run, carried).outputs
            else:
                kept.append(Tape(part, run, carried))
                carried |= kept[-1].outputs
            carried = {v: carried[v] for later in parts[index + 1 :] for v in later.inputs if v in carried}
            on_step(share / 4)

        (hidden,), (result,) = head.inputs, head.outputs
        gradients, step = {hidden: np.empty_like(carried[hidden])}, _head_rows(graph, len(carried[hidden]))
        for start in range(0, len(carried[hidden]), step):
            rows = slice(start, start + step)
            tape = Tape(head, run, {hidden: carried[hidden][rows]})
            gradients[hidden][rows] = tape.rewind({result: seed(tape.outputs[result])})[hidden]
            del tape
        on_step(share)

        for part in reversed(body):
            if not kept:
                waiting.seek(offsets.pop())
                kept.append(Tape(part, run, {value: np.load(waiting) for value in part.inputs}))
            gradients = kept.pop().rewind(gradients)
            on_step(3 * share / 4)


def _head_rows(graph: Graph, rows: int) -> int:
    """Return how many rows the head takes at once. Logits are wide, but states are pooled and need all."""
    logits = graph.results.get(LOGITS)
    return min(rows, max(1, _LOGITS_AT_ONCE // logits.width)) if logits else rows


def _without_cache(nodes: Sequence[Node]) -> list[Node]:
    """Give attention its keys and values as inputs. A sample runs all at once, and needs no cache."""
    written = {node.op.slot: node.inputs for node in nodes if isinstance(node.op, ops.CacheWrite)}
    return [
        node._replace(inputs=node.inputs + written[node.op.slot])
        if isinstance(node.op, ops.Attention)
        else node
        for node in nodes
        if not isinstance(node.op, ops.CacheWrite)
    ]
