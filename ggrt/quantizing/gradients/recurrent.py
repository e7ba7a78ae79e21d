"""The recurrent ops. A sample starts from an empty state, and a scan takes a head and a tile at a time.

Within a tile, a scan is a masked product like attention, so only the states between tiles are ever made.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ggrt.graph import ops
from ggrt.quantizing.gradients.rowwise import activate, norm
from ggrt.quantizing.gradients.rule import NEGLIGIBLE, Applied, Array, Run, floats_or, sigmoid

SCAN_TILE = 64


def convolve(op: ops.Convolve, run: Run, x: Array, *gates: Array) -> Applied:
    taps = np.ascontiguousarray(op.weight.floats().reshape(-1, op.taps).T[::-1])  # the newest token's first

    def filtered(rows: Array) -> Array:
        sums: Array = rows * taps[0]
        for age, tap in enumerate(taps[1:], 1):
            sums[age:] += rows[:-age] * tap
        return sums

    def through_filter(gradient: Array) -> Array:
        return filtered(gradient[::-1])[::-1]

    if not gates:
        outputs, through_silu = activate(ops.SILU, run, filtered(x) + floats_or(op.bias, 0))
        return Applied(outputs, lambda gradient: [through_filter(through_silu(gradient)[0])])
    before, after = gates
    sums = filtered(before * x) + floats_or(op.bias, 0)

    def backward(gradient: Array) -> list[Array]:
        of_gated = through_filter(gradient * after)
        return [of_gated * before, of_gated * x, gradient * sums]

    return Applied([after * sums], backward)


def delta_scan(op: ops.DeltaScan, run: Run, x: Array, gate: Array, steps: Array, betas: Array) -> Applied:
    queries, keys, values = _split(op, x)
    (queries, through_queries), (keys, through_keys) = (
        _unit(each, op.norm.epsilon) for each in (queries, keys)
    )
    scale, rates, gains = op.shape.key_size**-0.5, op.rates.floats(), sigmoid(betas)
    steps = steps + op.step_bias.floats()
    operands = _Operands(queries * scale, keys, values, rates * np.logaddexp(0, steps), gains)
    read, through_scan = _scan(op, run, operands)
    (normed,), through_norm = norm(op.norm, run, read.reshape(gate.shape))
    outputs, through_gate = activate(ops.SILU, run, gate, normed)

    def backward(gradient: Array) -> list[Array]:
        of_gate, of_normed = through_gate(gradient)
        of = through_scan(through_norm(of_normed)[0].reshape(read.shape))
        of_x = _joined(op, through_queries(of.queries * scale), through_keys(of.keys), of.values)
        return [of_x, of_gate, of.log_decays * rates * sigmoid(steps), of.gains * gains * (1 - gains)]

    return Applied(outputs, backward)


def mamba_scan(op: ops.MambaScan, run: Run, x: Array, gate: Array, steps: Array) -> Applied:
    queries, keys, values = _split(op, x)
    steps, rates, skip = steps + op.step_bias.floats(), op.rates.floats(), op.skip.floats()[:, None]
    deltas = np.logaddexp(0, steps)
    read, through_scan = _scan(op, run, _Operands(queries, keys, values, rates * deltas, deltas))
    outputs, through_gate = activate(ops.SILU, run, gate, (read + skip * values).reshape(gate.shape))

    def backward(gradient: Array) -> list[Array]:
        of_gate, of_read = through_gate(gradient)
        of = through_scan(of_read := of_read.reshape(values.shape))
        of_x = _joined(op, of.queries, of.keys, of.values + skip * of_read)
        return [of_x, of_gate, (of.log_decays * rates + of.gains) * sigmoid(steps)]

    return Applied(outputs, backward)


class _Operands(NamedTuple):
    """What a scan reads, or the gradients of that. One head's lack the second axis."""

    queries: Array  # (tokens, groups, key_size)
    keys: Array
    values: Array  # (tokens, heads, value_size)
    log_decays: Array  # (tokens, heads)
    gains: Array  # (tokens, heads): β or Δ, which multiplies what a token writes


def _scan(op: ops.Scan, run: Run, whole: _Operands) -> tuple[Array, Callable[[Array], _Operands]]:
    """Compute every Sᵀq, as (tokens, heads, value_size). The backward pass recomputes the states."""
    shape = op.shape

    def parts(operands: _Operands, head: int) -> list[Array]:
        group = head // shape.sharing % shape.groups
        return [each[:, group] for each in operands[:2]] + [each[:, head] for each in operands[2:]]

    def tiles(head: int) -> list[_Tile]:
        made: list[_Tile] = []
        state = np.zeros((shape.key_size, shape.value_size), np.float32)
        for start in range(0, len(whole.keys), SCAN_TILE):
            own = _Operands(*(each[start : start + SCAN_TILE].copy() for each in parts(whole, head)))
            made.append(_Tile(own, state, erases=isinstance(op, ops.DeltaScan)))
            state = made[-1].last_state()
        return made

    def forward(head: int) -> Array:
        return np.concatenate([tile.read() for tile in tiles(head)])

    def backward(gradient: Array) -> _Operands:
        def through(head: int) -> list[Array]:
            found, of_state = [], np.zeros((shape.key_size, shape.value_size), np.float32)
            for number, tile in reversed(list(enumerate(tiles(head)))):
                of_tile, of_state = tile.backward(gradient[number * SCAN_TILE :, head][:SCAN_TILE], of_state)
                found.append(of_tile)
            return [np.concatenate(each[::-1]) for each in zip(*found, strict=True)]

        result = _Operands(*map(np.zeros_like, whole))
        for head, own in enumerate(run.workers.map(through, range(shape.heads))):
            for total, part in zip(parts(result, head), own, strict=True):
                total += part
        return result

    return np.stack(list(run.workers.map(forward, range(shape.heads))), axis=1), backward


class _Tile:
    """Some tokens of one head, and the state before them.

    Each token writes k uᵀ. If it `erases`, as in the delta net, u is its gain times what the state lacks of
    its value. That depends on the earlier tokens' u, so all of them solve one triangular system.
    """

    def __init__(self, operands: _Operands, state: Array, *, erases: bool) -> None:
        self._operands, self._state, self._erases = operands, state, erases
        _, keys, values, log_decays, gains = operands
        decayed = np.cumsum(log_decays, dtype=np.float64)[:, None]
        self._state_left = _decay(decayed)  # (tokens, 1): how much of the first state is left at each
        self._writes_left = np.tril(_decay(decayed - decayed.T))  # (tokens, tokens): and of each write
        self._lacking = values
        if erases:
            overlaps = np.tril(self._writes_left * (keys @ keys.T), -1)
            self._solver = np.linalg.inv(np.eye(len(keys), dtype=np.float32) + overlaps * gains)
            self._solver *= np.abs(self._solver) > np.exp(NEGLIGIBLE)
            self._lacking = self._solver @ (values - self._state_left * (keys @ state))
        self._written = gains[:, None] * self._lacking

    def read(self) -> Array:
        queries, keys, *_ = self._operands
        within = (self._writes_left * (queries @ keys.T)) @ self._written
        return np.asarray(within + self._state_left * (queries @ self._state))

    def last_state(self) -> Array:
        writes = self._operands.keys.T @ (self._writes_left[-1, :, None] * self._written)
        return np.asarray(self._state_left[-1] * self._state + writes)

    def backward(self, of_read: Array, of_last: Array) -> tuple[_Operands, Array]:
        """Turn the gradients of `read` and `last_state` into those of the operands and the first state."""
        queries, keys, _, _, gains = self._operands
        lasting = self._writes_left[-1, :, None]
        of_written = (self._writes_left * (queries @ keys.T)).T @ of_read + lasting * (keys @ of_last)
        of_queries, of_keys, of_first = self._through_reading(queries, of_read, self._writes_left)
        of_keys += lasting * (self._written @ of_last.T)
        of_first += self._state_left[-1] * of_last
        of_values, of_erasers = gains[:, None] * of_written, np.zeros_like(keys)
        if self._erases:  # a key first reads what the tokens before it left, as a query would
            of_values, earlier = self._solver.T @ of_values, np.tril(self._writes_left, -1)
            of_written -= (earlier * (keys @ keys.T)).T @ of_values
            of_erasers, more_of_keys, more_of_first = self._through_reading(keys, -of_values, earlier)
            of_keys += more_of_keys
            of_first += more_of_first
        # Decay up to a token scales down what it reads, and scales up what it writes.
        of_decayed = np.vecdot(queries, of_queries) + np.vecdot(keys, of_erasers - of_keys)
        of_decays = np.cumsum(of_decayed[::-1])[::-1] + np.vdot(of_last, self.last_state())
        of_gains = np.vecdot(of_written, self._lacking)
        return _Operands(of_queries, of_keys + of_erasers, of_values, of_decays, of_gains), of_first

    def _through_reading(self, readers: Array, gradient: Array, left: Array) -> tuple[Array, Array, Array]:
        """Return the gradients of the readers, the keys and the first state, for one look at the state."""
        of_scores, of_old = left * (gradient @ self._written.T), self._state_left * gradient
        of_readers = of_scores @ self._operands.keys + of_old @ self._state.T
        return of_readers, of_scores.T @ readers, readers.T @ of_old


def _decay(exponents: Array) -> Array:
    counts = exponents > NEGLIGIBLE
    return np.asarray(np.exp(np.clip(exponents, NEGLIGIBLE, -NEGLIGIBLE), dtype=np.float32) * counts)


def _unit(x: Array, epsilon: float) -> tuple[Array, Callable[[Array], Array]]:
    """Scale the last axis to a length of 1. Return that, and the way back."""
    inverse = 1 / np.sqrt(np.vecdot(x, x)[..., None] + epsilon)
    unit = x * inverse
    return unit, lambda gradient: (gradient - unit * np.vecdot(unit, gradient)[..., None]) * inverse


def _split(op: ops.DeltaScan | ops.MambaScan, x: Array) -> Sequence[Array]:
    """Return views of the queries, keys and values in x."""
    heads, groups, key_size, value_size, _ = op.shape
    shapes = (groups, key_size), (groups, key_size), (heads, value_size)
    return [
        x[:, start : start + count * size].reshape(-1, count, size)
        for start, (count, size) in zip(op.starts, shapes, strict=True)
    ]


def _joined(op: ops.DeltaScan | ops.MambaScan, *parts: Array) -> Array:
    """Undo `_split`."""
    return np.hstack([parts[index].reshape(len(parts[0]), -1) for index in np.argsort(op.starts)])
