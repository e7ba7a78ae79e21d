"""Cases for the cache. Its layout is a backend's own, so writes and shifts are judged by attending."""

import numpy as np

from ggrt.formats.blocks import TensorType
from ggrt.graph import ops
from ggrt.graph.values import PAGE, CacheShape, CacheSlot
from ggrt.scheduler.batch import Shift
from tests.ops.rounding import CACHE_LEVELS
from tests.ops.rowwise import make_norm, make_rope
from tests.ops.scenario import Routine
from tests.reference import weights
from tests.reference.ops import hadamard

F32, F16, Q8_0, Q4_0 = TensorType.F32, TensorType.F16, TensorType.Q8_0, TensorType.Q4_0
# Backends compile attention for each of these, so there are few: the sizes and types of keys and values.
HEADS = {
    "8": (8, 8, F16, F16),
    "8f32": (8, 8, F32, F32),
    "20f32": (20, 20, F32, F32),
    "44/26": (44, 26, F16, F16),
    "64": (64, 64, F16, F16),
    "80": (80, 80, F16, F16),
    "128": (128, 128, F16, F16),
    "256": (256, 256, F16, F16),
    "64q8": (64, 64, Q8_0, Q8_0),
    "96q4/32q4": (96, 32, Q4_0, Q4_0),
    "128q8/40": (128, 40, Q8_0, F16),
    "512": (512, 512, F16, F16),
    "32": (32, 32, F16, F16),
    "latent576": (576, 512, F16, F16),
    "latent88f32": (88, 70, F32, F32),
    "latent96q8": (96, 64, Q8_0, Q8_0),
    "latent160q4": (160, 96, Q4_0, Q4_0),
    "96q5_1/64iq4": (96, 64, TensorType.Q5_1, TensorType.IQ4_NL),
    "64iq4/96q5_1": (64, 96, TensorType.IQ4_NL, TensorType.Q5_1),
    "64q5/26bf16": (64, 26, TensorType.Q5_0, TensorType.BF16),
    "latent96q4_1": (96, 64, TensorType.Q4_1, TensorType.Q4_1),
    "44bf16/32q4_1": (44, 32, TensorType.BF16, TensorType.Q4_1),
}
SEQUENCES = 3
LARGEST_BATCH = 72
LAPS = 5


def _representable(rng, cache_type, shape):
    """Blocks whose mix is levels times a power of two, among which are the lowest and the highest."""
    levels, count = CACHE_LEVELS[cache_type], np.prod(shape) // 32
    codes = rng.choice(levels[1:-1], size=(count, 32))
    ends = rng.permuted(np.tile(np.arange(32), (count, 1)), axis=1)[:, :2]
    np.put_along_axis(codes, ends, levels[[0, -1]], axis=1)
    if levels[0] == 0:  # the type has a minimum
        codes -= rng.integers(len(levels), size=(count, 1))
    signs = rng.choice([-1, 1], size=(count, 1))
    scales = signs * 2.0 ** rng.integers(3, 6, size=(count, 1)) / 2 ** np.ceil(np.log2(np.ptp(levels)))
    return hadamard(codes * scales).reshape(shape) / 32


class Layer:
    """One slot, and how far each of its sequences has got."""

    def __init__(self, rng, head, kv_heads, group, cells, sharpness=1.5, alibi=False, sinks=False, **options):
        key_size, value_size, *self.types = HEADS[head]
        heads = kv_heads * group
        self.slot = CacheSlot(kv_heads, key_size, value_size, latent=head.startswith("latent"))
        # Pages lie in no order. A sequence that goes on past its `cells` takes its first ones again.
        pages = np.random.default_rng(cells).permutation(SEQUENCES * cells // PAGE).reshape(SEQUENCES, -1)
        table = np.tile(pages, LAPS).astype(np.int32)
        self.caches = {self.slot: (CacheShape(pages.size, *table.shape, *self.types), table)}
        self.cells = cells
        self.lengths = [0] * SEQUENCES
        if alibi:
            options["slopes"] = weights.vector(2.0 ** (-8 * np.arange(1, heads + 1) / heads))
        if sinks:
            # The last sink takes everything, and overflows a softmax whose maximum leaves sinks out.
            options["sinks"] = weights.vector(np.r_[2 + 2 * rng.normal(size=heads - 1), 120])
        self.attention = ops.Attention(self.slot, heads, sharpness * key_size**-0.5, **options)
        self._rng = rng

    def routine(self, attend=True, rope=None, keep=False, tokens=LARGEST_BATCH, norms=False, decodes=0):
        slot, heads = self.slot, self.attention.heads
        routine = Routine(tokens=tokens, caches=self.caches, decodes=decodes)
        keys, *values = (routine.input(slot.heads * size) for size in slot.stored_sizes)
        queries = routine.input(heads * slot.key_size) if attend else None
        if norms:
            queries, keys = (routine.apply(make_norm(self._rng, slot.key_size), x) for x in (queries, keys))
        if rope:
            queries, keys = routine.apply(rope, queries), routine.apply(rope, keys)
            routine.kept = [queries, keys] if keep else []
        routine.add(ops.CacheWrite(slot), [keys, *values], [])
        if attend:
            routine.apply(self.attention, queries, width=heads * slot.value_size)
        return routine

    def extend(self, routine, counts, sweep=False, **fields):
        """A step that appends `counts[sequence]` random tokens to each sequence named."""
        sequences = np.repeat(list(counts), list(counts.values()))
        positions = np.concatenate([self.lengths[s] + np.arange(count) for s, count in counts.items()])
        for sequence, count in counts.items():
            self.lengths[sequence] += count
        inputs = [self._rng.normal(size=(len(positions), value.width)) for value in routine.inputs]
        # Sequence 1 has only entries that a quantized type holds exactly, so its bound is tight.
        for entries, cache_type in zip(inputs, self.types[: len(self.slot.stored_sizes)], strict=False):
            if cache_type.quantized:
                exact = sequences == 1
                entries[exact] = _representable(self._rng, cache_type, entries.shape)[exact]
        decodes = next((index for index, count in enumerate(counts.values()) if count > 1), len(counts))
        return routine.step(
            *inputs, positions=positions, sequences=sequences, decodes=decodes, sweep=sweep, **fields
        )

    def fill(self, lengths):
        """Steps that only write, which costs little."""
        most = min(self.cells, 512)
        writer = self.routine(attend=False, tokens=most)
        for sequence, length in lengths.items():
            while left := length - self.lengths[sequence]:
                yield self.extend(writer, {sequence: min(left, most)})


def prompt(rng, head, kv_heads, group, rope=None, keep=False, norms=False, **options):
    """Prompts, single tokens and mixed batches, which end on both sides of a tile's edge."""
    layer = Layer(rng, head, kv_heads, group, cells=128, **options)
    routine = layer.routine(rope=rope and make_rope(rng, layer.slot.key_size, **rope), keep=keep, norms=norms)
    yield layer.extend(routine, {1: 63}, sweep=True)
    for counts in ({1: 1}, {1: 1}, {0: 1}, {2: 5, 1: 1, 0: 2}, {0: 1, 1: 1, 2: 1}):
        yield layer.extend(routine, counts)
    yield layer.extend(routine, {2: 3, 0: 19, 1: 13}, sweep=True)
    # As after a truncation: the cells beyond hold keys that must not be seen.
    layer.lengths[1] = 30
    yield layer.extend(routine, {1: 2})


def encoder(rng, head, kv_heads, group):
    """Whole sequences with no mask. Their tokens see later ones, so no batch can be cut short."""
    layer = Layer(rng, head, kv_heads, group, cells=320, causal=False)
    routine = layer.routine(tokens=300, decodes=SEQUENCES)
    for counts in ({1: 270, 0: 17}, {2: 1, 0: 66, 1: 5}, {0: 1}, {2: 3, 1: 1, 0: 4}):
        layer.lengths = [0] * SEQUENCES
        yield layer.extend(routine, counts)


def shared_cache(rng, head, kv_heads, group, rope):
    """A later layer reads the cache and writes none. It has other heads, and a window."""
    layer = Layer(rng, head, kv_heads, group, cells=128)
    slot, rope = layer.slot, make_rope(rng, layer.slot.key_size, **rope)
    routine = layer.routine(rope=rope, norms=True)
    queries = routine.apply(make_norm(rng, slot.key_size), routine.input(2 * kv_heads * slot.key_size))
    reader = ops.Attention(slot, 2 * kv_heads, 0.1, window=40)
    routine.apply(reader, routine.apply(rope, queries), width=reader.heads * slot.value_size)
    yield layer.extend(routine, {1: 66}, sweep=True)
    yield layer.extend(routine, {1: 1, 0: 1})


def long_context(rng, head, kv_heads, group, cells, **options):
    layer = Layer(rng, head, kv_heads, group, cells, **options)
    routine = layer.routine()
    yield from layer.fill({2: cells - 21, 0: 257})
    for counts in ({2: 1}, {0: 1}, {1: 1}, {0: 1, 1: 1, 2: 1}, {2: 18}, {2: 1}):
        yield layer.extend(routine, counts)


def decodes_and_prompts(rng, head, kv_heads, group, depth=0, **options):
    """Single tokens of some sequences come first in a large batch, and a prompt follows, or does not."""
    layer = Layer(rng, head, kv_heads, group, cells=256 + depth, **options)
    routine = layer.routine(decodes=SEQUENCES)
    yield from layer.fill({0: 63, 1: 130 + depth, 2: depth})
    yield layer.extend(routine, {0: 1, 1: 1, 2: 70}, sweep=True)
    for counts in ({1: 1, 0: 9, 2: 1}, {2: 12}, {0: 1, 2: 65}):
        yield layer.extend(routine, counts)


def sliding(rng, head, kv_heads, group, cells, window, **options):
    """A window uses its pages again. The longest batch takes all the room that the window leaves."""
    layer = Layer(rng, head, kv_heads, group, cells, window=window, **options)
    longest = min(cells - window, LARGEST_BATCH)
    routine = layer.routine(tokens=longest)
    yield from layer.fill({1: cells - 5, 2: 3 * cells - 1})
    yield layer.extend(routine, {1: longest}, sweep=True)
    for counts in ({2: 1}, {2: 1}, {1: longest}, {0: 2, 2: 3, 1: 1}, {1: longest}, {1: 1}):
        yield layer.extend(routine, counts)


def shift(rng, head, kv_heads, length, moves, rope=None, context=0):
    """`moves` lists (tokens kept, tokens discarded). The neighbouring sequences must not change."""
    layer = Layer(rng, head, kv_heads, group=2, cells=length + -length % 64)
    op = ops.CacheShift(layer.slot, rope and make_rope(rng, layer.slot.key_size, **rope))
    routine, shifter = layer.routine(), Routine(caches=layer.caches, context=context)
    shifter.add(op, [], [])
    yield from layer.fill({0: 9, 1: length, 2: 9})
    for keep, discard in moves:
        yield shifter.step(shift=Shift(1, keep + discard, layer.lengths[1] - keep - discard, discard))
        layer.lengths[1] -= discard
        yield layer.extend(routine, {0: 1, 1: min(discard, 3), 2: 1})
