"""How far from the reference a correct backend may be, worked out from the roundings that it is allowed.

Each value carries the variance of its error, which every op passes on and adds its own roundings to. A
result must lie within SIGMAS deviations. Rounding errors are uniform, so their sums have tails no heavier
than a Gaussian's, and a correct element of one op fails with a chance below 1 in 10^8. Along a chain the
model is first-order and takes most errors as independent; a test shows that a backend which rounds passes.

A rounding that changes nothing adds nothing, so cases made of representable numbers are judged to about
f32's precision. An infinite variance means that the contract leaves the value open.
"""

from functools import singledispatch
from typing import NamedTuple

import gguf
import numpy as np

from ggrt.formats.blocks import TensorType
from ggrt.graph import ops
from tests.reference import ops as reference
from tests.reference.ops import join_rows, split_rows, vector

SIGMAS = 6
F32 = 2.0**-24  # the most that one rounding changes a number, relatively
F16 = 2.0**-11
FUNCTION = 16 * F32  # exp, log, sin, cos, tanh or a root, with the few operations around it
UNDERFLOW = 1e-25
INT8_BLOCK = 32


class Estimate(NamedTuple):
    value: np.ndarray
    variance: np.ndarray

    @property
    def tolerance(self):
        return SIGMAS * np.sqrt(self.variance) + UNDERFLOW


class Context(NamedTuple):
    batch: reference.LiveBatch
    caches: dict
    cache_variances: dict
    cache_shapes: dict
    half: bool  # may the operands of products be rounded to f16?


def estimate(op, inputs, context):
    """Run an op on Estimates, and return one for each output."""
    outputs = reference.evaluate(op, [x.value for x in inputs], context.batch, context.caches)
    with np.errstate(over="ignore", invalid="ignore"):
        variances = _variance(op, context, *inputs, *outputs)
    variances = variances if isinstance(variances, tuple) else (variances,)
    return [
        Estimate(value, np.where(np.isnan(variance), np.inf, variance))
        for value, variance in zip(outputs, variances, strict=True)
    ]


def _at_most(error):
    """The variance that stands for a hard bound. It is doubled so that up to four such bounds may add up."""
    return (2 * error / SIGMAS) ** 2


def _sum_error(terms):
    """Of an f32 sum in any order, relative to the sum of magnitudes: roundings add like a random walk."""
    return (4 + np.sqrt(terms)) * F32


def _to_f16(x):
    """The variance that rounding an Estimate to f16 adds."""
    rounded = x.value.astype(np.float16)
    step = np.spacing(np.abs(rounded)).astype(np.float64)
    return np.where((rounded == x.value) & (x.variance == 0), 0, step**2 / 12)


def _to_int8(x):
    blocks, variances = (split_rows(part, part.shape[1] // INT8_BLOCK) for part in x)
    step = np.abs(blocks).max(-1, keepdims=True) / 127
    codes = blocks / np.where(step, step, 1)
    unchanged = (codes == np.rint(codes)) & (variances == 0) & (step.astype(np.float16) == step)
    return join_rows(
        np.where(unchanged.all(-1, keepdims=True), 0, np.broadcast_to(step**2 / 12, blocks.shape))
    )


def _product(x, weight, expert, half):
    variance = x.variance + (_to_int8(x) if weight.type.quantized else 0) + (_to_f16(x) if half else 0)
    # Cases include sums of equal terms, whose roundings can all go the same way.
    growth = (4 + weight.columns / 4) * F32
    columns = []
    for tile in reference.tiles(weight, expert):
        # Codes are stored with an offset, so even a weight of 0 may be the difference of two terms.
        sizes = np.abs(tile)
        slack = _sum_error(weight.columns) * sizes.mean() + growth * sizes
        if half:
            slack += np.abs(tile.astype(np.float16) - tile)
        columns.append(variance @ (tile**2).T + _at_most(np.abs(x.value) @ slack.T))
    return np.hstack(columns)


def _low_rank(op, x, expert, half):
    if not (term := op.low_rank):
        return 0
    reduced = reference.reduced(term, x.value, expert)
    of_reduced = term.scale**2 * _product(x, term.down, expert, half) + _at_most(F32 * reduced)
    return _product(Estimate(reduced, of_reduced), term.up, expert, half)


def _rotation(rope, heads, variance, magnitude):
    """Both are (rows, heads, head_size)."""
    first, second = reference.pair_indices(rope)
    inherited = np.maximum(variance[..., first], variance[..., second])
    own = _at_most(FUNCTION * np.hypot(heads[..., first], heads[..., second]))
    result = variance.copy()
    result[..., first] = result[..., second] = magnitude**2 * (inherited + own)
    return result


CACHE_LEVELS = {
    TensorType.Q8_0: np.arange(-127, 128),
    TensorType.Q5_0: np.arange(-16, 16),
    TensorType.Q4_0: np.arange(-8, 8),
    TensorType.Q5_1: np.arange(32),
    TensorType.Q4_1: np.arange(16),
    TensorType.IQ4_NL: np.array(gguf.quants.IQ4_NL.kvalues),
}


def _to_cache_blocks(x, cache_type):
    """Unmixing shares each code's error among its block. The side without the peak may be clipped too."""
    blocks, levels = reference.hadamard(x.value).reshape(-1, 32), CACHE_LEVELS[cache_type]
    if levels[0] == 0:  # the type has a minimum
        minimum, scale = blocks.min(-1, keepdims=True), np.ptp(blocks, -1, keepdims=True) / levels[-1]
    else:
        peak = np.take_along_axis(blocks, np.abs(blocks).argmax(-1, keepdims=True), -1)
        minimum, scale = np.zeros_like(peak), peak / levels[0]
    unchanged = np.isin((blocks - minimum) / np.where(scale, scale, 1), levels) & (
        x.variance.reshape(-1, 32) == 0
    )
    unchanged &= (scale.astype(np.float16) == scale) & (minimum.astype(np.float16) == minimum)
    step = scale * np.diff(levels).max()
    variance = np.where(unchanged.all(-1, keepdims=True), 0, step**2 * (32 / 12 + 1) / 32**2)
    own = _at_most(_sum_error(32) * np.abs(blocks).mean(-1, keepdims=True))
    return np.broadcast_to(variance + own, blocks.shape).reshape(x.value.shape)


def _stored(x, cache_type):
    if cache_type.quantized:
        return x.variance + _to_cache_blocks(x, cache_type)
    # Two numbers that differ at all may each be rounded their own way.
    coarser = {TensorType.F32: 0, TensorType.F16: 1, TensorType.BF16: 8}[cache_type]  # than f16's steps
    return x.variance + np.where(x.variance > 0, 2 * coarser**2 * _to_f16(x), 0) if coarser else x.variance


@singledispatch
def _variance(op, context, *inputs_then_outputs):
    raise NotImplementedError(f"there is no error bound for {type(op).__name__}")


@_variance.register
def _embed(op: ops.Embed, context, *indices_then_result):
    result = indices_then_result[-1]
    return _at_most(4 * F32 * np.abs(result).max(-1, keepdims=True)) + np.zeros_like(result)


@_variance.register
def _norm(op: ops.Norm, context, x, result):
    (runs, variance), size, weight = (
        (reference.norm_runs(op, part) for part in x),
        op.size,
        reference.along(op.weight, result).reshape(-1, op.size),
    )
    if op.centred:
        # The mean may have all of the errors, and has those of its own sum.
        of_sum = _at_most(_sum_error(size) * np.abs(runs).mean(-1, keepdims=True))
        variance = (np.sqrt(variance) + np.sqrt(variance).mean(-1, keepdims=True)) ** 2 + of_sum
        runs = runs - runs.mean(-1, keepdims=True)
    mean_square = np.mean(runs**2, -1, keepdims=True) + op.epsilon
    weighted = runs / np.sqrt(mean_square) * weight
    # After a product with one dominant input, the errors of a row all point along it.
    of_root = (np.sum(np.abs(runs) * np.sqrt(variance), -1, keepdims=True) / (size * mean_square)) ** 2
    inherited = variance * weight**2 / mean_square + weighted**2 * of_root
    of_bias = _at_most(F32 * result) if op.bias else 0
    return join_rows(inherited + _at_most((FUNCTION + _sum_error(size)) * weighted)) + of_bias


@_variance.register
def _matmul(op: ops.MatMul, context, x, result):
    own = _at_most(4 * F32 * np.abs(result) + FUNCTION * (op.softcap or 0))
    product = reference.weight_scale(op) ** 2 * _product(x, op.weight, 0, context.half)
    return op.scale**2 * (product + _low_rank(op, x, 0, context.half)) + own


@_variance.register
def _head_matmul(op: ops.HeadMatMul, context, x, result):
    heads = zip(*(split_rows(part, op.weight.experts).swapaxes(0, 1) for part in x), strict=True)
    return np.hstack(
        [_product(Estimate(*head), op.weight, index, context.half) for index, head in enumerate(heads)]
    )


@_variance.register
def _add(op: ops.Add, context, x, branch, result):
    own = _at_most(2 * F32 * (np.abs(x.value) + np.abs(op.scale * branch.value)))
    return x.variance + op.scale**2 * branch.variance + own


@_variance.register
def _multiply(op: ops.Multiply, context, x, result):
    return reference.along(op.weight, result) ** 2 * x.variance + _at_most(F32 * result)


@_variance.register(ops.Slice)
@_variance.register(ops.Concatenate)
def _copy(op, context, *inputs_then_result):
    return reference.evaluate(op, [x.variance for x in inputs_then_result[:-1]], context.batch, {})


@_variance.register
def _activate(op: ops.Activate, context, x, *up_then_result):
    *gated, result = up_then_result
    up = Estimate(reference.up_factor(op, gated[0].value), gated[0].variance) if gated else Estimate(1, 0)
    # Just past a limit an error may still come through, so the slope is the one that arrives there.
    held = np.minimum(x.value, op.limit or np.inf)
    argument = op.slope * held + op.cubic * held**3
    opening = reference.sigmoid(argument)
    rise = opening * (1 - opening) * (op.slope + 3 * op.cubic * held**2)
    slope = {
        ops.Curve.SWISH: opening + held * rise,
        ops.Curve.SIGMOID: rise,
        ops.Curve.GELU: 1.13,  # at most
        ops.Curve.SQUARED_RELU: 2 * np.maximum(held, 0),
    }[op.curve]
    # Where the slope is 0 the curvature, at most half of the op's `slope`, is what passes an error on.
    of_activated = slope**2 * x.variance + (op.slope * x.variance) ** 2
    # Both come from one rounded input, so their errors may go together.
    of_gate, of_up = (
        of_activated * (up.value**2 + up.variance),
        reference.activated(op, held) ** 2 * up.variance,
    )
    inherited = (np.sqrt(of_gate) + np.sqrt(of_up)) ** 2
    if op.curve is ops.Curve.GELU:
        return inherited + _at_most(2e-7 * np.abs(up.value) + FUNCTION * np.abs(result))
    if op.curve is ops.Curve.SQUARED_RELU:
        return inherited + _at_most(FUNCTION * result)
    # exp turns each rounding of its argument into a relative error of that size.
    roundings = 1 + 2 * (op.slope != 1) + 3 * bool(op.cubic)
    return inherited + _at_most((FUNCTION + roundings * F32 * np.abs(argument) * (1 - opening)) * result)


@_variance.register
def _select_outputs(op: ops.SelectOutputs, context, x, result):
    return x.variance[list(context.batch.output_rows)]


@_variance.register
def _log_probability(op: ops.LogProbability, context, logits, result):
    slopes = -reference.softmax(logits.value)
    slopes[np.arange(len(result)), list(context.batch.targets)] += 1
    size = np.abs(result) + np.abs(logits.value.max(-1, keepdims=True))
    own = _at_most(FUNCTION + _sum_error(slopes.shape[1]) + 4 * F32 * size)
    return np.sum(slopes**2 * logits.variance, -1, keepdims=True) + own


@_variance.register
def _best_logits(op: ops.BestLogits, context, logits, result):
    """The logits must be exact, as a case's inputs are."""
    variance = np.zeros(result.shape)
    variance[:, -1] = _at_most(FUNCTION + _sum_error(logits.value.shape[1]) + 4 * F32 * result[:, -1])
    return variance


@_variance.register
def _rope(op: ops.Rope, context, x, result):
    heads, variance = (split_rows(part, result.shape[1] // op.head_size) for part in x)
    return join_rows(_rotation(op, heads, variance, op.magnitude))


@_variance.register
def _cache_write(op: ops.CacheWrite, context, *sides):
    shape = context.cache_shapes[op.slot]
    variances = [_stored(x, kind) for x, (kind, _) in zip(sides, shape.sides(op.slot), strict=True)]
    return reference.evaluate(op, variances, context.batch, context.cache_variances)


@_variance.register
def _cache_shift(op: ops.CacheShift, context):
    reference.evaluate(ops.CacheShift(op.slot, None), [], context.batch, context.cache_variances)
    if op.rope:
        sequence, start, size, distance = context.batch.shift
        moved = context.caches[op.slot].cells(sequence, np.arange(size) + start - distance)
        keys, variances = context.caches[op.slot].keys, context.cache_variances[op.slot].keys
        rotated = keys[moved].astype(np.float64)
        inherited = Estimate(rotated, _rotation(op.rope, rotated, variances[moved], 1))
        variances[moved] = _stored(inherited, context.cache_shapes[op.slot].key_type)
    return ()


@_variance.register
def _attention(op: ops.Attention, context, queries, result):
    variance, caches = np.empty_like(result), (context.caches, context.cache_variances)
    batch, by_group = context.batch, (op.slot.heads, op.heads // op.slot.heads, -1)
    for row, place in enumerate(reference.viewpoints(op, batch)):
        seen = (reference.seen_by(op, cache[op.slot], *place) for cache in caches)
        query, of_query = (part[row].reshape(by_group) for part in queries)
        if op.temperature:
            factor = reference.temperature(op, place[1])
            query, of_query = factor * query, factor**2 * of_query + _at_most(FUNCTION * factor * query)
        operands = [Estimate(query, of_query), *map(Estimate, *seen)]
        if context.half:
            operands = [Estimate(x.value, x.variance + _to_f16(x)) for x in operands]
        variance[row] = _attended(op, *operands, result[row].reshape(by_group), context.half).ravel()
    return variance


def _attended(op, query, keys, values, result, half):
    weights = reference.attention_weights(op, query.value, keys.value)  # (slot heads, group, seen)
    peak = weights.max(-1, keepdims=True)
    of_scores = op.scale**2 * (query.variance @ keys.value.mT**2 + query.value**2 @ keys.variance.mT)
    of_scores += _at_most(_sum_error(op.slot.key_size) * op.scale * abs(query.value) @ abs(keys.value).mT)
    if op.softcap:
        of_scores *= (1 - np.tanh(op.scale * query.value @ keys.value.mT / op.softcap) ** 2) ** 2
    of_scores += _at_most(FUNCTION * (1 + (op.softcap or 0)) + 4 * F32 * np.abs(np.log(weights + 1e-300)))
    of_weights = weights**2 * of_scores  # an error in a score is a relative error in its weight
    if half:
        of_weights += (F16 * weights) ** 2 / 3 + (2.0**-24 * peak) ** 2 / 12
    # A weight moves the result by (value - result), whose square is at most twice the sum of theirs.
    inherited = 2 * (of_weights @ values.value**2 + of_weights.sum(-1, keepdims=True) * result**2)
    own = _at_most(2 * _sum_error(weights.shape[-1]) * (weights @ np.abs(values.value)))
    return inherited + weights**2 @ values.variance + own


def _nearly_tied(keys, variances, kept):
    """Say for each row whether errors could change the order of its first `kept` keys."""
    order = reference.ranking(keys)[:, : kept + 1]
    ranked, variances = (np.take_along_axis(part, order, -1) for part in (keys, variances))
    return (-np.diff(ranked) < SIGMAS * np.sqrt(variances[:, 1:] + variances[:, :-1])).any(-1, keepdims=True)


@_variance.register
def _route(op: ops.Route, context, scores, choices, gains):
    keys, sums = reference.routing_keys(op, scores.value)
    of_keys, unsure = scores.variance, False
    if op.sorts_probabilities:
        # A probability is at most 1, and so is the sum of its slopes.
        size = np.abs(np.where(np.isfinite(keys), keys, 0)).max(-1, keepdims=True)
        of_all = scores.variance.max(-1, keepdims=True) + _at_most(FUNCTION + F32 * size)
        of_keys = np.broadcast_to(of_all, keys.shape)
        unsure = _nearly_tied(sums, np.broadcast_to(4 * of_all, sums.shape), op.groups_used)
        unsure |= ~np.isfinite(scores.value).all(-1, keepdims=True)
    either_way = np.where(unsure | _nearly_tied(keys, of_keys, op.used), np.inf, 0)
    chosen = np.take_along_axis(reference.probabilities(op, scores.value), choices, -1)
    depth = np.abs(np.log((chosen if op.sigmoid or op.sorts_probabilities else gains / op.scale) + 1e-300))
    own = _at_most((FUNCTION + _sum_error(scores.value.shape[1]) + 2 * F32 * depth) * gains)
    inherited = 2 * gains**2 * scores.variance.max(-1, keepdims=True)
    return either_way + np.zeros(choices.shape), either_way + inherited + own


@_variance.register
def _expert_matmul(op: ops.ExpertMatMul, context, x, choices, result):
    parts = [reference.by_expert(op, part, choices.value) for part in x]
    variance = np.zeros((*choices.value.shape, op.weight.rows))
    for expert in np.unique(choices.value[choices.value >= 0]):
        chosen = choices.value == expert
        rows = Estimate(*(part[chosen] for part in parts))
        variance[chosen] = _product(rows, op.weight, expert, context.half)
        variance[chosen] *= reference.weight_scale(op, expert) ** 2
        variance[chosen] += _low_rank(op, rows, expert, context.half)
    return join_rows(variance + choices.variance[..., None]) + (_at_most(4 * F32 * result) if op.bias else 0)


@_variance.register
def _combine(op: ops.Combine, context, x, gains, result):
    used = gains.value.shape[1]
    parts, variances = (split_rows(part, used) for part in x)
    gain, of_gain = (part[..., None] for part in gains)
    own = _at_most(_sum_error(used) * np.abs(parts * gain).sum(1))
    return np.sum(gain**2 * variances + parts**2 * of_gain, 1) + own


@_variance.register
def _sum_squares(op: ops.SumSquares, context, x, *choices_then_result):
    *choices, result = choices_then_result
    deviations = 2 * x.value * np.sqrt(x.variance)
    (passed_on,) = reference.evaluate(op, [deviations, *(c.value for c in choices)], context.batch, {})
    variance = passed_on + _at_most(_sum_error(len(x.value)) * result)
    variance[:, -op.experts :] = 0  # the counts are exact
    return variance


@_variance.register
def _convolve(op: ops.Convolve, context, x, *gates_then_result):
    """The inputs must be exact. In place of variances, the slot keeps the window for a second run."""
    *gates, result = gates_then_result
    assert not any(each.variance.any() for each in (x, *gates))
    inputs, windows = x.value * (gates[0].value if gates else 1), context.cache_variances[op.slot]
    weight, bias = vector(op.weight), vector(op.bias) if op.bias else 0
    sizes = reference.convolved(op, context.batch, np.abs(windows), np.abs(inputs), np.abs(weight))
    sums = reference.convolved(op, context.batch, windows, inputs, weight) + bias
    summed = Estimate(sums, _at_most(_sum_error(op.taps) * (sizes + np.abs(bias))))
    if gates:
        return summed.variance * gates[1].value ** 2 + _at_most(F32 * result)
    return estimate(ops.SILU, [summed], context)[0].variance


@_variance.register
def _scan(op: ops.Scan, context, x, gate, *steps_then_result):
    """Bound the length of the error in each column of a state, which only a token's own roundings add to.

    A decay shrinks it, and the delta rule cannot stretch it, since no key is longer than 1. The inputs must
    be exact. In place of variances, the slot keeps the state for a second run.
    """
    *steps, result = steps_then_result
    assert not any(each.variance.any() for each in (x, gate, *steps))
    batch, kept, delta = context.batch, context.cache_variances, isinstance(op, ops.DeltaScan)
    of_sum, skip = _sum_error(op.shape.key_size), 0 if delta else vector(op.skip)[:, None]
    values, errors = [], []
    scanned = reference.scan_steps(op, batch, kept[op.slot], x.value, *(each.value for each in steps))
    for sequence, position, step in zip(batch.sequences, batch.positions, scanned, strict=True):
        length, error = kept[op.slot, sequence] if position else (0, 0)
        query, key = (np.linalg.norm(each, axis=-1, keepdims=True) for each in (step.query, step.key))
        decay, written = np.exp(step.log_decay), key * step.gain * np.abs(step.value)
        relative = FUNCTION * (1 - step.log_decay) + (of_sum if delta else 0)
        error = decay * (error + relative * length) + (FUNCTION + of_sum) * written
        kept[op.slot, sequence] = (length := np.linalg.norm(step.matrices, axis=1)), error
        values.append(step.readout + skip * step.value)
        errors.append(query * (error + (FUNCTION + of_sum) * length) + 2 * F32 * np.abs(skip * step.value))
    ungated = Estimate(np.reshape(values, result.shape), (np.reshape(errors, result.shape) / SIGMAS) ** 2)
    if delta:
        (ungated,) = estimate(op.norm, [ungated], context)
    return estimate(ops.SILU, [gate, ungated], context)[0].variance
