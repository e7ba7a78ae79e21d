"""What a case is made of: a few nodes, the batches to run them on, and what should come out."""

import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np

from ggrt.formats.blocks import TensorType
from ggrt.graph.graph import Node
from ggrt.graph.values import RowCounts, Rows, Value
from tests.ops.rounding import Context, Estimate, estimate
from tests.reference.ops import Cache, LiveBatch


class Routine:
    """The nodes of one split, for batches of up to `largest` rows."""

    def __init__(self, tokens=0, outputs=0, caches=None, context=0, decodes=0, states=None):
        self.largest = RowCounts(tokens, outputs)
        self.caches = caches or {}  # the CacheShape and the page table of each slot
        self.states = states or {}  # the number of sequences of each StateSlot
        self.decodes = decodes
        self.context = context
        self.inputs = []
        self.nodes = []
        self.kept = []  # intermediate values that must survive fusion

    @property
    def needed(self):
        read = {value for node in self.nodes for value in node.inputs}
        return [v for node in self.nodes for v in node.outputs if v in self.kept or v not in read]

    def input(self, width, rows=Rows.TOKENS, dtype=np.float32):
        self.inputs.append(Value(rows, width, dtype))
        return self.inputs[-1]

    def add(self, op, inputs, outputs):
        self.nodes.append(Node(op, tuple(inputs), tuple(outputs), 1))
        return outputs

    def apply(self, op, *inputs, width=None, rows=None):
        """Add a node with one output, shaped like its first input unless told otherwise."""
        return self.add(op, inputs, [Value(rows or inputs[0].rows, width or inputs[0].width)])[0]

    def step(self, *inputs, sweep=False, **fields):
        """A batch for this routine: the rows of each input in order, and fields of a LiveBatch."""
        arrays = {v: np.asarray(rows, v.dtype) for v, rows in zip(self.inputs, inputs, strict=True)}
        counts = {value.rows: len(rows) for value, rows in arrays.items()}
        tokens = counts.get(Rows.TOKENS, len(fields.get("tokens", ())))
        outputs = counts.get(Rows.OUTPUTS, len(fields.get("output_rows", ())))
        return Step(
            self, LiveBatch(RowCounts(tokens, outputs), context=self.context, **fields), arrays, sweep
        )


@dataclass(frozen=True, eq=False)
class Step:
    routine: Routine
    batch: LiveBatch
    inputs: dict[Value, np.ndarray]
    sweep: bool  # also fill each smaller bucket with its first rows, and run the largest nearly empty
    expected: dict[Value, Estimate] = field(default_factory=dict)

    def first(self, rows):
        """The step cut short. No op lets a row depend on a later one, so the results stand."""
        batch = self.batch
        tokens = min(rows, batch.counts.tokens)
        outputs = (
            sum(row < tokens for row in batch.output_rows) if tokens else min(rows, batch.counts.outputs)
        )
        counts = RowCounts(tokens, int(outputs))
        by_token = {name: getattr(batch, name)[:tokens] for name in ("tokens", "positions", "sequences")}
        by_output = {name: getattr(batch, name)[:outputs] for name in ("output_rows", "targets")}
        return replace(
            self,
            batch=replace(batch, counts=counts, decodes=min(batch.decodes, tokens), **by_token, **by_output),
            inputs={v: array[: counts.of(v.rows)] for v, array in self.inputs.items()},
            expected={
                v: Estimate(*(part[: counts.of(v.rows)] for part in x)) for v, x in self.expected.items()
            },
        )


@dataclass(frozen=True)
class Case:
    name: str
    build: Callable[[np.random.Generator], Iterator[Step]] = field(repr=False)
    large: bool = False  # over about ten million multiplications, or many megabytes

    @property
    def variant(self):
        """The second word of its name: the type of its first matrix, or the kind of its heads."""
        return re.split("[-,]", self.name + "-")[1]

    @property
    def uses_cache(self):
        return bool(
            re.match("prompt|long_context|sliding|decodes|shift|last_att|encoder|shared_cache", self.name)
        )

    @property
    def types(self):
        """Those of its weights."""
        words = set(re.split("[-,=]", self.name))
        return {kind for kind in TensorType if kind.name in words}

    @property
    def has_common_types(self):
        """Whether it keeps to a few types, one for each kind of unpacking and of dot product."""
        if self.uses_cache:
            return not re.search("q4_1|q5|iq4", self.variant)
        common = "F32", "F16", "BF16", "Q4_0", "Q8_0", "Q4_K", "Q6_K", "IQ2_XS", "MXFP4"
        return all(kind.name in common for kind in self.types)


@cache
def steps_of(case, half):
    """A case's steps, in order, each with what it should produce."""
    caches, cache_variances, steps = {}, {}, []
    for step in case.build(np.random.default_rng(zlib.crc32(case.name.encode()))):
        for slot, (shape, table) in step.routine.caches.items():
            if slot not in caches:
                caches[slot] = Cache.filled(slot, shape, table, np.nan)
                cache_variances[slot] = Cache.filled(slot, shape, table, 0, np.float64)
        for slot, sequences in step.routine.states.items():
            caches.setdefault(slot, np.full((sequences, slot.size), np.nan))
            cache_variances.setdefault(slot, np.zeros((sequences, slot.size)))
        shapes = {slot: shape for slot, (shape, _) in step.routine.caches.items()}
        context = Context(step.batch, caches, cache_variances, shapes, half)
        known = {
            value: Estimate(rows.astype(np.float64) if rows.dtype.kind == "f" else rows, np.zeros(rows.shape))
            for value, rows in step.inputs.items()
        }
        for node in step.routine.nodes:
            results = estimate(
                node.op,
                [known[value] for value in node.inputs],
                context._replace(batch=step.batch.for_node(node)),
            )
            known.update(zip(node.outputs, results, strict=True))
        steps.append(replace(step, expected={value: known[value] for value in step.routine.needed}))
    return steps
