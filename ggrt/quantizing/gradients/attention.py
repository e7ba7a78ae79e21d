"""Attention, a head and a tile of queries at a time. The backward pass recomputes the probabilities."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ggrt.graph import ops
from ggrt.quantizing.gradients.rule import Applied, Array, Run, softmax, through_softmax

QUERY_TILE = 128


class _Tile(NamedTuple):
    queries: slice
    keys: slice  # all that they see
    probabilities: Array
    slope: Array | float  # of each score, with respect to q·k


def attention(op: ops.Attention, run: Run, queries: Array, *cached: Array) -> Applied:
    """Attend over `cached`, which is keys and values, or a latent slot's keys alone.

    The queries are those of the last tokens.
    """
    count, seen, group = len(queries), len(cached[0]), op.heads // op.slot.heads
    scales = np.full((count, 1), op.scale, np.float32)
    if op.temperature:
        scales *= 1 + op.temperature.growth * np.log1p(_places(op, count, seen) // op.temperature.period)

    def operands(head: int) -> tuple[Array, Array, Array]:
        sides = [each.reshape(seen, op.slot.heads, -1)[:, head // group].copy() for each in cached]
        own = queries.reshape(count, op.heads, -1)[:, head] * scales
        return own, sides[0], sides[-1][:, : op.slot.value_size]

    def attend(head: int) -> Array:
        q, k, v = operands(head)
        return np.concatenate([tile.probabilities @ v[tile.keys] for tile in _tiles(op, head, q, k)])

    def backward(gradient: Array) -> list[Array]:
        def through(head: int) -> tuple[Array, Array, Array]:
            q, k, v = operands(head)
            of_q, of_k, of_v = np.empty_like(q), np.zeros_like(k), np.zeros_like(v)
            for tile in _tiles(op, head, q, k):
                of_result = gradient.reshape(count, op.heads, -1)[tile.queries, head]
                of_scores = through_softmax(tile.probabilities, of_result @ v[tile.keys].T) * tile.slope
                of_q[tile.queries] = of_scores @ k[tile.keys]
                of_k[tile.keys] += of_scores.T @ q[tile.queries]
                of_v[tile.keys] += tile.probabilities.T @ of_result
            return of_q * scales, of_k, of_v

        results = [np.zeros_like(each) for each in (queries, *cached)]
        of_queries = results[0].reshape(count, op.heads, -1)
        of_sides = [each.reshape(seen, op.slot.heads, -1) for each in results[1:]]
        for head, (of_q, of_k, of_v) in enumerate(run.workers.map(through, range(op.heads))):
            of_queries[:, head] += of_q
            of_sides[0][:, head // group] += of_k
            of_sides[-1][:, head // group, : op.slot.value_size] += of_v
        return results

    return Applied([np.concatenate(list(run.workers.map(attend, range(op.heads))), axis=1)], backward)


def _places(op: ops.Attention, count: int, seen: int) -> Array:
    """Return the position at which each query stands, as a column."""
    places = np.arange(seen - count, seen) if op.causal else np.full(count, seen - 1)
    return places.astype(np.float32)[:, None]


def _tiles(op: ops.Attention, head: int, q: Array, k: Array) -> Iterator[_Tile]:
    positions, places = np.arange(len(k), dtype=np.float32), _places(op, len(q), len(k))
    window = op.window or len(k)
    for start in range(0, len(q), QUERY_TILE):
        queries = slice(start, start + QUERY_TILE)
        own = places[queries]
        keys = slice(max(0, int(own[0, 0]) - window + 1), int(own[-1, 0]) + 1)
        scores, distances = q[queries] @ k[keys].T, own - positions[keys]
        slope: Array | float = 1.0
        if op.softcap:
            bent = np.tanh(scores / op.softcap)
            scores, slope = op.softcap * bent, 1 - np.square(bent)
        if op.slopes:
            scores -= op.slopes.floats()[head] * distances
        np.copyto(scores, -np.inf, where=(distances < 0) | (distances >= window))
        yield _Tile(queries, keys, softmax(scores, op.sinks.floats()[head] if op.sinks else -np.inf), slope)
