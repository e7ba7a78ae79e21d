"""The kernels that models can ask of a card, so that all of them can be compiled without a model."""

from collections.abc import Iterable, Iterator

from ggrt.formats.blocks import TensorType
from ggrt.graph.values import CacheSlot
from ggrt_cuda import geometry
from ggrt_cuda.attention_shapes import Teams, Tiles
from ggrt_cuda.card import Card
from ggrt_cuda.ceilings import tensor_probes
from ggrt_cuda.compiler import Kernel, sources
from ggrt_cuda.launches.products import product_kernels
from ggrt_cuda.launches.recurrent import MOST_KEY, MOST_WHOLE_HEAD, scan_kernel
from ggrt_cuda.layout import Form, has_unpacker


def all_kernels(card: Card, types: Iterable[TensorType] | None = None) -> Iterator[Kernel]:
    """Yield the kernels for weights of `types`, or of every type, and all other kernels in the sources."""
    for kind in filter(has_unpacker, TensorType if types is None else types):
        yield Kernel("embed.cu", "embed", (kind.name,))
        yield from product_kernels(card, kind)
    yield from _for_caches(card)
    yield from _for_scans()
    yield from tensor_probes(card)
    yield from (Kernel("convert.cu", "convert", (form.source_name,)) for form in Form)
    yield from (Kernel("repack.cu", "repack", (unit,)) for unit in ("u8", "u16"))
    yield from (Kernel(file, "") for file, text in sources().items() if 'extern "C"' in text)


def _for_caches(card: Card) -> Iterator[Kernel]:
    """Yield the kernels for each type of cache.

    Attention has an instance for every size of head, so these are the sizes that need the most registers.
    """
    halves, floats, blocks = ("F16Entry", "F16Entry"), ("F32Entry", "F32Entry"), ("Q8_0Entry", "Q4_0Entry")
    nibbles = "Q5_1Entry", "IQ4_NLEntry"  # the most fields, and the most arithmetic
    for entries in (halves, floats):
        yield from (Kernel("cache.cu", name, entries) for name in ("rotate_and_store", "shift_cache"))
        for size, sharing in ((128, 4), (geometry.MOST_HEAD, 1)):
            yield Kernel("attend_split.cu", "attend_split", (*entries, *Teams.of(size, sharing)))
    for entry in (*blocks, *nibbles):
        yield from (Kernel("cache.cu", name, (entry,)) for name in ("store_blocks", "shift_blocks"))
    for entries in (blocks, nibbles):
        yield Kernel("attend_split.cu", "attend_split", (*entries, *Teams.of(128, 4)))
    for entries, slot, rows in (
        (halves, CacheSlot(1, 128, 128), 1),
        (blocks, CacheSlot(1, 128, 128), 512),
        (nibbles, CacheSlot(1, 128, 128), 512),
        (halves, CacheSlot(1, 256, 256), 512),
        (halves, CacheSlot(1, 576, 512, latent=True), 1),
        (2 * blocks[:1], CacheSlot(1, 576, 512, latent=True), 512),
    ):
        if tiles := Tiles.fitting(card, slot, rows):
            yield Kernel("attend_tiles.cu", "attend_tiles", (*entries, *tiles))


def _for_scans() -> Iterator[Kernel]:
    """Yield the scans that need the most registers. There is an instance for every size of key."""
    yield from (scan_kernel(delta, MOST_KEY, 1) for delta in (True, False))
    yield scan_kernel(True, MOST_WHOLE_HEAD, MOST_WHOLE_HEAD // geometry.Size.STATE_PANEL)
