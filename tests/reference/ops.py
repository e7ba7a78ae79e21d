"""Every op in plain NumPy, written from its contract. Arithmetic is float64, and `gguf` decodes weights."""

import math
from dataclasses import dataclass, replace
from functools import singledispatch
from typing import NamedTuple

import gguf
import numpy as np
from ml_dtypes import bfloat16

from ggrt.formats.blocks import CACHE_TYPES, TensorType
from ggrt.graph import ops
from ggrt.graph.values import PAGE, RowCounts, Rows, Transposed
from ggrt.scheduler.batch import Shift

CACHE_DTYPES = {TensorType.F16: np.float16, TensorType.BF16: bfloat16, TensorType.F32: np.float32}
# Quantized entries are kept unrounded, and the bounds allow for their rounding.
CACHE_DTYPES |= {kind: np.float32 for kind in CACHE_TYPES if kind.quantized}
TILE_ROWS = 512  # so that an output layer is never whole in float64


@dataclass(frozen=True)
class LiveBatch:
    """The live part of each field of a batch."""

    counts: RowCounts
    tokens: np.ndarray | tuple = ()
    positions: np.ndarray | tuple = ()
    sequences: np.ndarray | tuple = ()
    output_rows: np.ndarray | tuple = ()
    targets: np.ndarray | tuple = ()
    shift: Shift | None = None
    context: int = 0
    decodes: int = 0

    def for_node(self, node):
        """The batch that a node sees. On the output rows, positions and sequences are theirs alone."""
        if not isinstance(node.op, ops.Rope | ops.Attention) or node.inputs[0].rows is not Rows.OUTPUTS:
            return self
        return replace(self, positions=self.of_outputs("positions"), sequences=self.of_outputs("sequences"))

    def of_outputs(self, field):
        by_token = np.asarray(getattr(self, field), int)
        return by_token[list(self.output_rows)] if by_token.size else by_token


class Cache(NamedTuple):
    keys: np.ndarray  # (cells, heads, key_size)
    values: np.ndarray  # (cells, heads, value_size)
    table: np.ndarray  # (sequences, columns)

    @classmethod
    def filled(cls, slot, shape, table, fill, dtype=None):
        sides = [
            np.full((shape.cells, slot.heads, size), fill, dtype or CACHE_DTYPES[kind])
            for kind, size in shape.sides(slot)
        ]
        return cls.over(slot, sides, table)

    @classmethod
    def over(cls, slot, sides, table):
        """A latent slot's values are a view of its keys."""
        return cls(sides[0], sides[-1][..., : slot.value_size], table)

    def cells(self, sequences, positions):
        positions = np.asarray(positions, int)
        return PAGE * self.table[np.asarray(sequences, int), positions // PAGE].astype(int) + positions % PAGE


def evaluate(op, inputs, batch, caches):
    """Run one op on live rows, and return the tuple of its outputs.

    `caches` maps each CacheSlot to a Cache, and each StateSlot to an array of (sequences, size).
    """
    inputs = [x.astype(np.float64) if x.dtype.kind == "f" else x for x in inputs]
    if isinstance(op, ops.SlotOp):
        inputs.insert(0, caches[op.slot])
    with np.errstate(over="ignore", invalid="ignore"):
        result = _rule(op, batch, *inputs)
    return result if isinstance(result, tuple) else (result,)


def hadamard(x):
    """Multiply each block of 32 along the last axis by Sylvester's matrix."""
    index = np.arange(32)
    matrix = (-1.0) ** np.bitwise_count(index[:, None] & index)
    return (x.reshape(*x.shape[:-1], -1, 32) @ matrix).reshape(x.shape)


# Weights


def decode(tensor_type, rows_of_bytes):
    if tensor_type in (TensorType.Q1_0, TensorType.Q2_0):  # which `gguf` cannot decode
        blocks = np.ascontiguousarray(rows_of_bytes).reshape(-1, tensor_type.block_bytes)
        bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").astype(np.float64)
        codes = 2 * bits if tensor_type is TensorType.Q1_0 else bits[:, ::2] + 2 * bits[:, 1::2]
        return ((codes - 1) * blocks[:, :2].view("<f2")).reshape(*rows_of_bytes.shape[:-1], -1)
    return gguf.dequantize(rows_of_bytes, gguf.GGMLQuantizationType[tensor_type.name]).astype(np.float64)


def stored_rows(weight, expert=0):
    """(rows, bytes in a row)"""
    if isinstance(weight, Transposed):
        part = weight.parts[expert]
        turned = decode(part.type, part.data.reshape(weight.columns, -1)).T.astype(np.float32, order="C")
        return gguf.quantize(turned, gguf.GGMLQuantizationType[weight.type.name]).view(np.uint8)
    if len(weight.parts) > 1:
        return weight.parts[expert].data.reshape(weight.rows, -1)
    return weight.parts[0].data.reshape(weight.experts, weight.rows, -1)[expert]


def vector(weight):
    return decode(weight.type, stored_rows(weight))[0]


def tiles(weight, expert=0):
    """A matrix, decoded a run of rows at a time."""
    stored = stored_rows(weight, expert)
    return (decode(weight.type, stored[row : row + TILE_ROWS]) for row in range(0, weight.rows, TILE_ROWS))


# Parts that the error bounds share


def softmax(scores):
    exponentials = np.exp(scores - scores.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def split_rows(x, parts):
    """(rows, parts * size) -> (rows, parts, size), also when there are no rows."""
    return x.reshape(len(x), parts, x.shape[1] // parts)


def join_rows(x):
    return x.reshape(len(x), x.shape[1] * x.shape[2])


def norm_runs(op, x):
    return split_rows(x, x.shape[1] // op.size)


def along(weight, x):
    """A vector, repeated along the rows of x."""
    return np.resize(vector(weight), x.shape[1])


def weight_scale(op, expert=0):
    return vector(op.weight_scale)[expert] if op.weight_scale else 1


def reduced(term, x, expert=0):
    return term.scale * np.hstack([x @ tile.T for tile in tiles(term.down, expert)])


def low_rank(op, x, expert=0):
    if not (term := op.low_rank):
        return 0
    return np.hstack([reduced(term, x, expert) @ tile.T for tile in tiles(term.up, expert)])


def finish_product(op, x, product):
    scaled = op.scale * (weight_scale(op) * product + low_rank(op, x) + (vector(op.bias) if op.bias else 0))
    return op.softcap * np.tanh(scaled / op.softcap) if op.softcap else scaled


def normal_cdf(x):
    return np.vectorize(math.erfc, [np.float64])(-x / math.sqrt(2)) / 2


def activated(op, x):
    x = np.minimum(x, op.limit or np.inf)
    opening = sigmoid(op.slope * x + op.cubic * x**3)
    return {
        ops.Curve.SWISH: x * opening,
        ops.Curve.SIGMOID: opening,
        ops.Curve.GELU: x * normal_cdf(x) if op.curve is ops.Curve.GELU else None,  # which is slow
        ops.Curve.SQUARED_RELU: np.maximum(x, 0) ** 2,
    }[op.curve]


def up_factor(op, up):
    return (np.clip(up, -op.limit, op.limit) if op.limit else up) + op.offset


def temperature(op, position):
    growth, period = op.temperature or (0, 1)
    return 1 + growth * np.log1p(position // period)


def pair_indices(rope):
    pairs = np.arange(rope.pairs)
    if rope.pairing is ops.Pairing.ADJACENT:
        return rope.offset + 2 * pairs, rope.offset + 2 * pairs + 1
    return rope.offset + pairs, rope.offset + rope.pairs + pairs


def rotate(rope, heads, positions, magnitude, context):
    """`heads` is (rows, heads, head_size). Only the angle is f32, as the contract says."""
    steps = vector(rope.frequencies).astype(np.float32)
    if divisors := rope.long.divisors if rope.long and context > rope.long.beyond else rope.divisors:
        steps /= vector(divisors).astype(np.float32)
    angles = (np.asarray(positions, np.float32)[:, None, None] * steps).astype(np.float64)
    first, second = pair_indices(rope)
    turned = magnitude * (heads[..., first] + 1j * heads[..., second]) * np.exp(1j * angles)
    result = heads.copy()
    result[..., first], result[..., second] = turned.real, turned.imag
    return result


def viewpoints(op, batch):
    """The sequence of each row's queries, and the position that they look back from."""
    places = list(zip(batch.sequences, batch.positions, strict=True))
    last = dict(places)
    return places if op.causal else [(sequence, last[sequence]) for sequence, _ in places]


def seen_by(op, cache, sequence, position):
    """The keys and values that a query sees, oldest first: (slot heads, seen, size) each."""
    oldest = max(0, position - op.window + 1) if op.window else 0
    cells = cache.cells(sequence, np.arange(oldest, position + 1))
    return [part[cells].astype(np.float64).swapaxes(0, 1) for part in (cache.keys, cache.values)]


def attention_weights(op, query, keys):
    """query (slot heads, group, key_size) -> (slot heads, group, seen), summing to 1 less the sink's part."""
    by_head = (*query.shape[:2], 1)
    scores = op.scale * query @ keys.mT
    if op.softcap:
        scores = op.softcap * np.tanh(scores / op.softcap)
    if op.slopes:
        scores -= vector(op.slopes).reshape(by_head) * np.arange(keys.shape[1])[::-1]
    sinks = vector(op.sinks).reshape(by_head) if op.sinks else np.full(by_head, -np.inf)
    return softmax(np.concatenate([scores, sinks], -1))[..., :-1]


def ranking(scores):
    """NumPy sorts NaN last."""
    return np.argsort(-scores, axis=-1, kind="stable")


def probabilities(op, scores):
    return sigmoid(scores) if op.sigmoid else softmax(scores)


def routing_keys(op, scores):
    """What the experts are sorted by, and what their groups are."""
    if not op.sorts_probabilities:
        return scores, np.zeros((len(scores), 1))
    keys = split_rows(probabilities(op, scores) + (vector(op.bias) if op.bias else 0), op.groups)
    sums = np.sort(keys)[..., -2:].sum(-1)
    kept = np.argsort(ranking(sums)) < op.groups_used
    return join_rows(np.where(kept[..., None], keys, -np.inf)), sums


def by_expert(op, x, choices):
    """(T, used, columns): the input of each choice."""
    parts = split_rows(x, x.shape[1] // op.weight.columns)
    return np.broadcast_to(parts, (*choices.shape, op.weight.columns))


# The ops


@singledispatch
def _rule(op, batch, *inputs):
    raise NotImplementedError(f"there is no reference for {type(op).__name__}")


@_rule.register
def _embed(op: ops.Embed, batch, indices=None):
    if not batch.counts.tokens:
        return np.empty((0, op.table.columns))
    rows = batch.positions if op.by_position else batch.tokens
    return op.scale * decode(op.table.type, stored_rows(op.table)[rows if indices is None else indices[:, 0]])


@_rule.register
def _norm(op: ops.Norm, batch, x):
    runs = norm_runs(op, x)
    runs = runs - runs.mean(-1, keepdims=True) if op.centred else runs
    normed = runs / np.sqrt(np.mean(runs**2, -1, keepdims=True) + op.epsilon)
    return join_rows(normed) * along(op.weight, x) + (along(op.bias, x) if op.bias else 0)


@_rule.register
def _matmul(op: ops.MatMul, batch, x):
    return finish_product(op, x, np.hstack([x @ tile.T for tile in tiles(op.weight)]))


@_rule.register
def _head_matmul(op: ops.HeadMatMul, batch, x):
    heads = split_rows(x, op.weight.experts).swapaxes(0, 1)
    return np.hstack([head @ tile.T for index, head in enumerate(heads) for tile in tiles(op.weight, index)])


@_rule.register
def _add(op: ops.Add, batch, x, branch):
    return x + op.scale * branch


@_rule.register
def _multiply(op: ops.Multiply, batch, x):
    return x * along(op.weight, x)


@_rule.register
def _slice(op: ops.Slice, batch, x):
    return join_rows(split_rows(x, x.shape[1] // op.head_size)[..., op.start : op.start + op.size])


@_rule.register
def _concatenate(op: ops.Concatenate, batch, *inputs):
    return join_rows(np.concatenate([split_rows(x, op.heads) for x in inputs], -1))


@_rule.register
def _activate(op: ops.Activate, batch, x, up=None):
    return activated(op, x) * (1 if up is None else up_factor(op, up))


@_rule.register
def _select_outputs(op: ops.SelectOutputs, batch, x):
    return x[list(batch.output_rows)]


@_rule.register
def _log_probability(op: ops.LogProbability, batch, logits):
    shifted = logits - logits.max(-1, keepdims=True)
    chosen = shifted[np.arange(len(logits)), list(batch.targets)]
    return (chosen - np.log(np.exp(shifted).sum(-1)))[:, None]


@_rule.register
def _best_logits(op: ops.BestLogits, batch, logits):
    tokens = np.lexsort((-logits, ~np.isnan(logits)))[:, : ops.BEST_COUNT]
    best = np.take_along_axis(logits, tokens, -1)
    with np.errstate(invalid="ignore"):
        return np.hstack([tokens, best, np.log(np.exp(logits - best[:, :1]).sum(-1, keepdims=True))])


@_rule.register
def _rope(op: ops.Rope, batch, x):
    heads = split_rows(x, x.shape[1] // op.head_size)
    return join_rows(rotate(op, heads, batch.positions, op.magnitude, batch.context))


@_rule.register
def _cache_write(op: ops.CacheWrite, batch, cache, *sides):
    cells = cache.cells(batch.sequences, batch.positions)
    for stored, rows in zip((cache.keys, cache.values), sides, strict=False):
        stored[cells] = split_rows(rows, op.slot.heads)
    return ()


@_rule.register
def _attention(op: ops.Attention, batch, cache, queries):
    result = np.empty((len(queries), op.heads * op.slot.value_size))
    for row, (sequence, position) in enumerate(viewpoints(op, batch)):
        keys, values = seen_by(op, cache, sequence, position)
        query = temperature(op, position) * queries[row].reshape(op.slot.heads, -1, op.slot.key_size)
        result[row] = (attention_weights(op, query, keys) @ values).ravel()
    return result


@_rule.register
def _cache_shift(op: ops.CacheShift, batch, cache):
    sequence, start, size, distance = batch.shift
    source, moved = (cache.cells(sequence, np.arange(size) + at) for at in (start, start - distance))
    keys = cache.keys[source].astype(np.float64)
    if op.rope:
        keys = rotate(op.rope, keys, np.full(size, -distance), 1.0, batch.context)
    cache.keys[moved] = keys
    if not op.slot.latent:
        cache.values[moved] = cache.values[source]
    return ()


@_rule.register
def _route(op: ops.Route, batch, scores):
    choices = ranking(routing_keys(op, scores)[0])[:, : op.used]
    if op.renormalise and not (op.sigmoid or op.sorts_probabilities):
        return choices, op.scale * softmax(np.take_along_axis(scores, choices, -1))
    gains = np.take_along_axis(probabilities(op, scores), choices, -1)
    if op.sorts_probabilities:
        gains[~np.isfinite(scores).all(-1)] = np.nan  # left open
    total = np.maximum(gains.sum(-1, keepdims=True), ops.LEAST_GAINS) if op.renormalise else 1
    return choices, op.scale * gains / total


@_rule.register
def _expert_matmul(op: ops.ExpertMatMul, batch, x, choices):
    parts, result = by_expert(op, x, choices), np.full((*choices.shape, op.weight.rows), np.nan)
    for expert in np.unique(choices[choices >= 0]):
        chosen = choices == expert
        result[chosen] = np.hstack([parts[chosen] @ tile.T for tile in tiles(op.weight, expert)])
        result[chosen] *= weight_scale(op, expert)
        result[chosen] += low_rank(op, parts[chosen], expert)
    return join_rows(result + (vector(op.bias).reshape(-1, op.weight.rows)[choices] if op.bias else 0))


@_rule.register
def _combine(op: ops.Combine, batch, x, gains):
    return np.sum(split_rows(x, gains.shape[1]) * gains[..., None], 1, where=gains[..., None] != 0)


@_rule.register
def _sum_squares(op: ops.SumSquares, batch, x, choices=None):
    if choices is None:
        choices = np.zeros((len(x), 1), int)
    parts = np.broadcast_to(split_rows(x, x.shape[1] // op.columns), (*choices.shape, op.columns))
    sums = [np.sum(parts[choices == expert] ** 2, 0) for expert in range(op.experts)]
    return np.concatenate([*sums, np.bincount(choices.ravel(), minlength=op.experts)])[None]


def convolved(op, batch, states, x, weight):
    """Each channel's sum over its window, which moves on."""
    result = np.empty_like(x)
    for row, (sequence, position) in enumerate(zip(batch.sequences, batch.positions, strict=True)):
        kept = states[sequence].reshape(op.taps - 1, -1)
        window = np.vstack([kept if position else np.zeros_like(kept), x[row]])
        result[row] = np.sum(window * weight.reshape(-1, op.taps).T, 0)
        kept[:] = window[1:]
    return result


@_rule.register
def _convolve(op: ops.Convolve, batch, states, x, before=1, after=None):
    sums = convolved(op, batch, states, before * x, vector(op.weight)) + (vector(op.bias) if op.bias else 0)
    return sums * (sigmoid(sums) if after is None else after)


class ScanStep(NamedTuple):
    """What one token does to each head: S = exp(log_decay) * S + key uᵀ."""

    log_decay: np.ndarray  # (heads, 1)
    gain: np.ndarray  # (heads, 1): β or Δ
    query: np.ndarray  # (heads, key_size)
    key: np.ndarray
    value: np.ndarray  # (heads, value_size)
    matrices: np.ndarray  # (heads, key_size, value_size), afterwards

    @property
    def readout(self):
        return np.einsum("hk,hkv->hv", self.query, self.matrices)


def scan_steps(op, batch, states, x, steps, betas=None):
    """Move the states on, and yield a ScanStep for each row."""
    heads, groups, key_size, value_size, sharing = op.shape
    delta, group = isinstance(op, ops.DeltaScan), np.arange(heads) // sharing % groups
    if delta:
        queries, keys, values = np.split(x, [groups * key_size, 2 * groups * key_size], 1)
    else:
        values, keys, queries = np.split(x, [heads * value_size, -groups * key_size], 1)
    queries, keys = (split_rows(part, groups)[:, group] for part in (queries, keys))
    gains = deltas = np.logaddexp(0, steps + vector(op.step_bias))[..., None]
    if delta:
        queries, keys = (
            y / np.sqrt(np.sum(y**2, -1, keepdims=True) + op.norm.epsilon) for y in (queries, keys)
        )
        queries, gains = queries / np.sqrt(key_size), sigmoid(betas)[..., None]
    tokens = zip(
        vector(op.rates)[:, None] * deltas, gains, queries, keys, split_rows(values, heads), strict=True
    )

    for sequence, position, token in zip(batch.sequences, batch.positions, tokens, strict=True):
        log_decay, gain, _, key, value = token
        panels = states[sequence].reshape(heads, -1, key_size, ops.STATE_PANEL).swapaxes(1, 2)
        padded = (
            (panels if position else np.zeros_like(panels)).astype(np.float64).reshape(heads, key_size, -1)
        )
        matrices = padded[..., :value_size]
        matrices *= np.exp(log_decay)[..., None]
        update = gain * (value - np.einsum("hk,hkv->hv", key, matrices) if delta else value)
        matrices += key[:, :, None] * update[:, None]
        panels[:] = padded.reshape(panels.shape)
        yield ScanStep(*token, matrices)


@_rule.register
def _delta_scan(op: ops.DeltaScan, batch, states, x, gate, steps, betas):
    readouts = [step.readout for step in scan_steps(op, batch, states, x, steps, betas)]
    return _rule(op.norm, batch, np.reshape(readouts, gate.shape)) * gate * sigmoid(gate)


@_rule.register
def _mamba_scan(op: ops.MambaScan, batch, states, x, gate, steps):
    skip = vector(op.skip)[:, None]
    results = [step.readout + skip * step.value for step in scan_steps(op, batch, states, x, steps)]
    return np.reshape(results, gate.shape) * gate * sigmoid(gate)
