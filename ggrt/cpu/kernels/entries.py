"""How each cache type stores an entry: one head's key or value at one position.

A value is a row, as in a GGUF file. Keys are interleaved in panels of KEY_PANEL positions, field by
field, so that a vector holds the same number of several keys. Then both of attention's products
broadcast one number over a vector from the cache, and neither needs a horizontal sum.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from ggrt.cpu.floats import narrow, stored_as, widen
from ggrt.cpu.isa import Isa
from ggrt.cpu.kernels.entry_blocks import BLOCK, FORMATS
from ggrt.cpu.vector import F32, I8, I16, I32, Address, Emitter, Type, Vec, bit_width
from ggrt.formats.blocks import TensorType

KEY_PANEL = 16
_PREFETCH_DISTANCE = 4096


class Codec(NamedTuple):
    """The vector code that stores and reads one cache type.

    Sizes count numbers, and `floats` is a contiguous row of f32.
    """

    encode: Callable[..., None]  # (floats, row, size)
    decode: Callable[..., None]  # (row, floats, size)
    put_in_panel: Callable[..., None]  # (row, panel, lane, size)
    take_from_panel: Callable[..., None]  # (row, panel, lane, size)


def codec(isa: Isa, cache_type: TensorType) -> Codec:
    def encode_floats(emitter: Emitter, floats: Address, row: Address, size: Vec) -> None:
        for chunk in emitter.chunks(size):
            chunk.store(row, narrow(isa, cache_type, chunk.load(floats)))

    def decode_floats(emitter: Emitter, row: Address, floats: Address, size: Vec) -> None:
        for chunk in emitter.chunks(size):
            chunk.store(floats, widen(isa, cache_type, chunk.load(row, stored_as(cache_type))))

    def encode_blocks(emitter: Emitter, floats: Address, row: Address, size: Vec) -> None:
        with emitter.loop(0, size // BLOCK) as index:
            form = FORMATS[cache_type]
            halves, codes = form.round(hadamard(emitter, (floats + index * 4 * BLOCK).load(F32, BLOCK)))
            block = row + index * cache_type.block_bytes
            for field in (*map(isa.narrow_half, halves), *form.packed(codes)):
                block.store(field)
                block += (field.lanes or 1) * bit_width(field.element) // 8

    def decode_blocks(emitter: Emitter, row: Address, floats: Address, size: Vec) -> None:
        _expand_row(isa, cache_type, emitter, row, floats, size)
        mix_row(emitter, floats, size, 1 / BLOCK)

    def fields(emitter: Emitter, size: Vec) -> Iterator[tuple[Vec, Type, int]]:
        """Loop over the offset, type and bytes of every field of a row."""
        block_bytes = cache_type.block_bytes
        with emitter.loop(0, size // cache_type.block_size * block_bytes, block_bytes) as block:
            if cache_type.quantized:
                bytes_at = 2 * FORMATS[cache_type].halves
                yield from ((block + half, I16, 2) for half in range(0, bytes_at, 2))
                with emitter.loop(block + bytes_at, block + block_bytes) as code:
                    yield code, I8, 1
            else:
                yield block, stored_as(cache_type), block_bytes

    def put(emitter: Emitter, row: Address, panel: Address, lane: Vec, size: Vec) -> None:
        for offset, element, width in fields(emitter, size):
            (panel + offset * KEY_PANEL + lane * width).store((row + offset).load(element))

    def take(emitter: Emitter, row: Address, panel: Address, lane: Vec, size: Vec) -> None:
        for offset, element, width in fields(emitter, size):
            (row + offset).store((panel + offset * KEY_PANEL + lane * width).load(element))

    encode = encode_blocks if cache_type.quantized else encode_floats
    decode = decode_blocks if cache_type.quantized else decode_floats
    compiled = isa.vector_code
    return Codec(compiled(encode), compiled(decode), compiled(put), compiled(take))


def expanders(isa: Isa, cache_type: TensorType) -> tuple[Callable[..., None], Callable[..., None]]:
    """Make the vector code that turns panels, and rows, into f32. Blocks stay mixed."""

    @isa.vector_code
    def expand_panels(emitter: Emitter, panels: Address, floats: Address, size: Vec, stride: Vec) -> None:
        """Write `size` numbers of KEY_PANEL keys each, `stride` bytes apart."""
        with emitter.loop(0, size // cache_type.block_size) as index:
            block = panels + index * (cache_type.block_bytes * KEY_PANEL)
            if not cache_type.quantized:
                stored = block.load(stored_as(cache_type), KEY_PANEL)
                (floats + index * stride).store(widen(isa, cache_type, stored))
            else:
                _expand_panel(isa, cache_type, emitter, block, floats + index * BLOCK * stride, stride)

    @isa.vector_code
    def expand_rows(emitter: Emitter, rows: Address, floats: Address, size: Vec) -> None:
        if cache_type.quantized:
            _expand_row(isa, cache_type, emitter, rows, floats, size)
        else:  # in whole vectors
            with emitter.loop(0, size, emitter.lanes) as first:
                stored = (rows + first * cache_type.block_bytes).load(stored_as(cache_type), emitter.lanes)
                (floats + first * 4).store(widen(isa, cache_type, stored))

    return expand_panels, expand_rows


def hadamard(emitter: Emitter, block: Vec) -> Vec:
    """Multiply by Sylvester's matrix of ±1. Doing it twice multiplies by BLOCK."""
    for distance in (1, 2, 4, 8, 16):
        signs = emitter.constant(F32, [-1 if lane & distance else 1 for lane in range(BLOCK)])
        block = block.fma(signs, block.shuffle([lane ^ distance for lane in range(BLOCK)]))
    return block


def mix_row(emitter: Emitter, floats: Address, size: Vec, factor: float) -> None:
    with emitter.loop(0, size * 4, 4 * BLOCK) as at:
        (floats + at).store(hadamard(emitter, (floats + at).load(F32, BLOCK)) * factor)


def _expand_panel(
    isa: Isa, cache_type: TensorType, emitter: Emitter, block: Address, floats: Address, stride: Vec
) -> None:
    """Expand one block of a panel's keys."""
    form = FORMATS[cache_type]
    halves = [isa.widen_half((block + 2 * at * KEY_PANEL).load(I16, KEY_PANEL)) for at in range(form.halves)]
    fifths = None
    if form.bits == 5:
        places = (block + (2 * form.halves + byte) * KEY_PANEL for byte in range(4))
        parts = [place.load(I8, KEY_PANEL).to(I32, signed=False) for place in places]
        fifths = parts[0] | parts[1] << 8 | parts[2] << 16 | parts[3] << 24
    with emitter.loop(0, form.code_bytes) as byte:
        at = block + (byte + (cache_type.block_bytes - form.code_bytes)) * KEY_PANEL
        (at + _PREFETCH_DISTANCE).prefetch()
        own_fifths = fifths and fifths >> byte.to(I32)
        for later, levels in form.unpacked(isa, emitter, at.load(I8, KEY_PANEL), own_fifths):
            (floats + (byte + later) * stride).store(_scaled(levels, *halves))


def _expand_row(
    isa: Isa, cache_type: TensorType, emitter: Emitter, row: Address, floats: Address, size: Vec
) -> None:
    form = FORMATS[cache_type]
    with emitter.loop(0, size // BLOCK) as index:
        block = row + index * cache_type.block_bytes
        (block + _PREFETCH_DISTANCE).prefetch()
        halves = [isa.widen_half((block + 2 * at).load(I16)) for at in range(form.halves)]
        fifths = None
        if form.bits == 5:
            fifths = (block + 2 * form.halves).load(I32).splat(16) >> emitter.constant(I32, range(16))
        for byte in range(0, form.code_bytes, 16):
            codes = (block + (cache_type.block_bytes - form.code_bytes + byte)).load(I8, 16)
            for later, levels in form.unpacked(isa, emitter, codes, fifths):
                (floats + (index * BLOCK + byte + later) * 4).store(_scaled(levels, *halves))


def _scaled(levels: Vec, scale: Vec, minimum: Vec | None = None) -> Vec:
    return levels * scale if minimum is None else levels.fma(scale, minimum)
