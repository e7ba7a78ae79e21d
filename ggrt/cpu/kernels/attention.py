"""Attention, a tile of the cache at a time, with an online softmax.

A task takes some tokens and the queries of one cache head, or a share of them, so every query that reads
a tile does so while it is in the first-level cache. Tiles start at fixed positions and a masked score weighs
exactly nothing, so a query's result does not depend on the rest of the batch.

Stripes of the cache are dealt out to a few partial results, which are merged in order. So several threads
can take the partials of a small batch, each reading its own stripes, and get the same bits as one would.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from ggrt.cpu.isa import Isa
from ggrt.cpu.kernels.cache import locate
from ggrt.cpu.kernels.entries import mix_row
from ggrt.cpu.kernels.entry_blocks import BLOCK
from ggrt.cpu.kernels.softmax import (
    LOG2_E,
    NO_SCORE,
    PEAK,
    ROW_BYTES,
    SUMS,
    TILE,
    WEIGHT_SUMS,
    clear_states,
    merge_states,
    padded_bytes,
)
from ggrt.cpu.kernels.tiles import SCRATCH_BYTES, AttentionArguments, Queries, Tile, tile_folder
from ggrt.cpu.native import atomic_add, floats, inlined, int32s, int64s
from ggrt.cpu.vector import CACHE_LINE, F32, Address, Emitter, Vec
from ggrt.formats.blocks import TensorType
from ggrt.graph.values import CacheSlot

STRIPE, PARTIALS = 4 * TILE, 8
BLOCK_QUERIES = 96  # enough to pay for a slab, and few enough that long states stay in the second-level cache
SMALL_BATCH = 16  # tokens
SHARE_HEADS = 3  # the fewest that are worth reading the cache again for
LATENT_HEADS = 32  # from which expanding a tile costs little beside the products
_QUERIES_AHEAD = 12  # that are prefetched while one is copied


class QueryBlock(NamedTuple):
    """Queries that go through the cache together: tokens [first, last), and some heads of one KV head."""

    first: int
    last: int
    first_head: int
    heads: int
    final: int  # the last row that any of them sees


class Division(NamedTuple):
    """How a layer's work is cut into tasks."""

    shares: int  # of each cache head's group of query heads
    splits: int  # of each share
    tokens: int


def division(slot: CacheSlot, group: int, threads: int) -> Division:
    # Where the cache has fewer heads than there are threads, as Falcon's one, they share its queries.
    shares = min(threads // slot.heads, -(-group // SHARE_HEADS))
    if slot.latent:  # every share expands the cache again, so it needs many heads, or else idle threads
        shares = min(shares, max(group // LATENT_HEADS, -(-threads // PARTIALS)))
    shares = max(shares, 1)
    splits = min(-(-4 * (threads - 1) // (slot.heads * shares)) or 1, PARTIALS)
    return Division(shares, splits, max(BLOCK_QUERIES // -(-group // shares), 1))


def merge_buffer_bytes(slot: CacheSlot, heads: int) -> int:
    """Return the room for a counter for each query of a small batch, and after those for its partials."""
    queries = _small_batch(heads // slot.heads) * heads
    return queries * (CACHE_LINE + PARTIALS * (SUMS + padded_bytes(slot.value_size)))


def scratch_bytes(slot: CacheSlot, group: int) -> int:
    """Return the room for a slab, a block's queries, and their partial results."""
    each = 8 + ROW_BYTES + padded_bytes(slot.key_size) + PARTIALS * (SUMS + padded_bytes(slot.value_size))
    return SCRATCH_BYTES + max(BLOCK_QUERIES, group) * each


def attention(isa: Isa, key_type: TensorType, value_type: TensorType, latent: bool) -> Callable[..., None]:
    """Make the attention kernel for a cache of these types.

    Quantized blocks keep their Hadamard mixing: the query is mixed to match the keys, and the result is
    unmixed at the end.
    """
    fold = tile_folder(isa, key_type, value_type, latent)
    clear, merge = isa.vector_code(clear_states), isa.vector_code(merge_states)

    @isa.vector_code
    def scale_query(
        emitter: Emitter, query: Address, out: Address, size: Vec, scale: Vec, ahead: Vec
    ) -> None:
        for chunk in emitter.chunks(size):
            (query + ahead + chunk.start * 4).prefetch()
            chunk.store(out, chunk.load(query) * scale)
        if key_type.quantized:
            mix_row(emitter, out, size, 1 / BLOCK)

    @isa.vector_code
    def conclude(emitter: Emitter, state: Address, out: Address, size: Vec) -> None:
        total = (state + WEIGHT_SUMS).load(F32, emitter.lanes).sum()
        for chunk in emitter.chunks(size):
            chunk.store(out, chunk.load(state + SUMS) * (total.like(1) / total))
        if value_type.quantized:
            mix_row(emitter, out, size, 1 / BLOCK)

    @inlined
    def prepare(a: AttentionArguments, block: QueryBlock, queries: Queries) -> None:
        size, query = a.cache.key_size, 0
        row_bytes = 4 * a.cache.heads * a.group * size
        rows_ahead = -(-_QUERIES_AHEAD // block.heads)  # rows lie too far apart for the processor to guess
        for row in range(block.first, block.last):
            position = int32s(a.positions)[row if a.causal else block.final]
            temperature = 1 + a.growth * math.log(1 + position // a.period) if a.growth else 1.0
            scale, ahead = a.scale * temperature * LOG2_E, row_bytes * min(rows_ahead, block.last - 1 - row)
            for head in range(block.first_head, block.first_head + block.heads):
                int32s(queries.positions)[query] = position
                floats(queries.slopes)[query] = floats(a.slopes)[head] * LOG2_E if a.slopes else 0.0
                source = a.queries + row * row_bytes + 4 * head * size
                for start in range(0, size, TILE):
                    out = queries.numbers + 4 * start * queries.size + query * ROW_BYTES
                    scale_query(source + 4 * start, out, min(TILE, size - start), scale, ahead)
                query += 1

    @inlined
    def attend(a: AttentionArguments, block: QueryBlock, split: int, splits: int, scratch: int) -> None:
        """Do one of the `splits` of a block's work. The last to finish merges them and writes the result.

        The result may lie where the queries did, since every split has copied those by then.
        """
        cache, (first, last, first_head, heads, final) = a.cache, block
        end = int32s(a.positions)[last - 1 if a.causal else final] + 1
        partials = min((end + STRIPE - 1) // STRIPE, PARTIALS)
        tasks = min(splits, partials)
        if split >= tasks:
            return
        stride, count = SUMS + padded_bytes(cache.value_size), (last - first) * heads
        size, all_heads, scores = count * stride, cache.heads * a.group, scratch + SCRATCH_BYTES
        numbers = scores + count * ROW_BYTES
        states = numbers + count * padded_bytes(cache.key_size)  # (partials, count)
        positions = states + partials * size
        queries = Queries(count, positions, positions + 4 * count, scores, numbers)
        prepare(a, block, queries)

        place = first * all_heads + first_head * (last - first)  # among a small batch's queries
        counter = a.merge_buffer + place * CACHE_LINE
        if tasks > 1:
            states = a.merge_buffer + _small_batch(a.group) * all_heads * CACHE_LINE
            states += place * PARTIALS * stride
        low, high = partials * split // tasks, partials * (split + 1) // tasks  # this task's partials
        clear(states + size * low, size * (high - low), stride)
        for query in range(count if a.sinks and low == 0 else 0):
            sink = floats(a.sinks)[first_head + query % heads] * LOG2_E
            if not sink <= NO_SCORE:
                floats(states + query * stride + PEAK)[0] = sink
                floats(states + query * stride + WEIGHT_SUMS)[0] = 1.0

        sequence, cache_head = int32s(a.sequences)[first], first_head // a.group
        start = _next_tile(max(int32s(positions)[0] - a.window + 1, 0) & -TILE, low, high)
        # Among single tokens of many sequences, this is the task's next. Its first keys follow the last tile.
        later = last + a.splits - 1
        later_keys = later_cells = 0
        if later < int32s(a.row_count)[0] and int32s(a.sequences)[later] != sequence:
            position = int32s(a.positions)[later]
            oldest = max(position - a.window + 1, 0) & -TILE
            later_keys = locate(cache, int32s(a.sequences)[later], cache_head, oldest)[0]
            later_cells = min(position + 1 - oldest, TILE)
        while start < end:
            following, next_keys, next_cells = _next_tile(start + TILE, low, high), later_keys, later_cells
            keys, _, values = locate(cache, sequence, cache_head, start)
            if following < end:
                next_keys = locate(cache, sequence, cache_head, following)[0]
                next_cells = min(end - following, TILE)
            tile = Tile(start, keys, values, next_keys if next_cells else keys, next_cells)
            fold(a, tile, queries, states + size * (start // STRIPE % PARTIALS), scratch)
            start = following

        if tasks > 1:
            if atomic_add(counter, 1) + 1 < tasks:
                return
            int64s(counter)[0] = 0
        for partial in range(1, partials):
            merge(states, states + size * partial, size, stride)
        for row in range(first, last):
            for head in range(first_head, first_head + heads):
                conclude(states, a.out + 4 * (row * all_heads + head) * cache.value_size, cache.value_size)
                states += stride

    def task(a: AttentionArguments, first: int, last: int, part: int, scratch: int) -> None:
        sequences, rows = int32s(a.sequences), int32s(a.row_count)[0]
        share, split = part // a.splits, part % a.splits
        first_head = share * a.group // a.shares
        heads = (share + 1) * a.group // a.shares - first_head
        # The splits share a small batch's partials. Of more tokens, they take whole blocks in turn.
        small = rows <= _small_batch(a.group)
        most = rows if small else -(-rows // a.splits)
        for end in range(first + 1, last + 1):
            if end == last or sequences[end] != sequences[first] or end - first == most:
                final = end
                while not a.causal and final < rows and sequences[final] == sequences[first]:
                    final += 1
                # Sharing has a cost, so a short sequence among others gets only its part of the splits.
                deep = int32s(a.positions)[first] >= PARTIALS * STRIPE
                sharers = 1 if not small else a.splits if deep else -(-a.splits * (end - first) // rows)
                if split < sharers:
                    attend(a, QueryBlock(first, end, first_head, heads, final - 1), split, sharers, scratch)
                first, split = end, (split - sharers) % a.splits

    return task


@inlined
def _small_batch(group: int) -> int:
    """Return the most tokens whose partials threads may share."""
    return max(min(BLOCK_QUERIES // group, SMALL_BATCH), 1)


@inlined
def _next_tile(start: int, low: int, high: int) -> int:
    """Return the start of the first tile from `start` on that belongs to the partials [low, high)."""
    stripe = start // STRIPE
    return start if low <= stripe % PARTIALS < high else (stripe + (low - stripe) % PARTIALS) * STRIPE
