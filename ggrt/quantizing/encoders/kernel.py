"""The compiled encoder. It takes a row in each lane, and goes along them a block at a time."""

from collections.abc import Callable
from typing import NamedTuple

from ggrt.cpu.isa import Isa
from ggrt.cpu.vector import F32, F64, Address, Emitter, Variable, Vec
from ggrt.formats.blocks import TensorType
from ggrt.quantizing.encoders import formats
from ggrt.quantizing.encoders.coders import coder_for, runs_of
from ggrt.quantizing.encoders.lanes import Lanes, inverse, magnitude, tamed
from ggrt.quantizing.encoders.packing import Packer


class EncodeArguments(NamedTuple):
    weights: int  # (rows, columns) of float32
    columns: int
    emphasis: int  # (columns,) of float32, above 0 and at most 1: what the search counts errors by
    size_share: float  # an error counts this much more for each typical size that its weight has
    importance: int  # (columns,) of float32: what the sums count them by
    data: int  # (rows, bytes)
    sums: int  # (rows, 2) of float64: error and energy


def encode_rows(isa: Isa, tensor_type: TensorType, sources: str) -> Callable[..., None]:
    """Make the encoder's kernel for one type. `sources` only names the code in the cache."""

    @isa.vector_code
    def encode(
        emitter: Emitter,
        weights: Address,
        columns: Vec,
        emphasis: Address,
        size_share: Vec,
        importance: Address,
        data: Address,
        sums: Address,
        first: Vec,
        last: Vec,
        scratch: Address,
    ) -> None:
        size, blocks = tensor_type.block_size, columns // tensor_type.block_size
        with emitter.loop(first, last, isa.lanes) as top:
            encoder = _BlockEncoder(Lanes(emitter, isa, scratch), tensor_type)
            with emitter.loop(0, blocks) as block:
                # Spare lanes repeat the last row.
                with emitter.loop(0, isa.lanes) as lane:
                    encoder.read(lane, weights + ((top + lane).min(last - 1) * blocks + block) * (4 * size))
                encoder.weigh(emphasis + block * (4 * size), size_share.to(F32))
                encoder.encode(importance + block * (4 * size))
                with emitter.loop(0, (last - top).min(isa.lanes)) as lane:
                    encoder.packer.write(
                        lane, data + ((top + lane) * blocks + block) * tensor_type.block_bytes
                    )
            for row in range(isa.lanes):
                for index, total in enumerate((encoder.error, encoder.energy)):
                    (sums + (top + row).min(last - 1) * 16 + 8 * index).store(total.value.lane(row))

    def task(a: EncodeArguments, first: int, last: int, part: int, scratch: int) -> None:
        encode(
            a.weights, a.columns, a.emphasis, a.size_share, a.importance, a.data, a.sums, first, last, scratch
        )

    return task


class _BlockEncoder:
    def __init__(self, lanes: Lanes, tensor_type: TensorType) -> None:
        self._lanes, self._emitter = lanes, lanes.emitter
        self._type, self._size = tensor_type, tensor_type.block_size
        self._given, self._weights, self._matters = (lanes.vectors(self._size) for _ in range(3))
        self.packer = Packer(lanes, formats.ALL_FORMATS[tensor_type].fields)
        self.error, self.energy = (Variable(lanes.emitter.full(0, F64)) for _ in range(2))

    def read(self, lane: Vec, block: Address) -> None:
        with self._emitter.loop(0, self._size, 8) as start:
            for i in (start + offset for offset in range(8)):
                (self._given.at(i) + lane * 4).store((block + i * 4).load(F32))

    def weigh(self, emphasis: Address, size_share: Vec) -> None:
        total = self._lanes.zero()
        with self._emitter.loop(0, self._size) as i:
            self._weights[i] = weight = tamed(self._given[i])
            total.value += magnitude(weight)
        per_typical = inverse(total.value) * self._size
        with self._emitter.loop(0, self._size) as i:
            relative = magnitude(self._weights[i]) * per_typical
            self._matters[i] = relative.fma(size_share, 1) * (emphasis + i * 4).load(F32)

    def encode(self, importance: Address) -> None:
        coder = coder_for(self._lanes, self._type, self.packer.slots, moving=False)
        size, run = runs_of(self._type)
        weights, matters, decoded = self._weights, self._matters, self._lanes.vectors(run)
        if self._size > size:
            coder.choose_units(weights, matters)
        with self._emitter.loop(0, self._size, size) as start:
            coder.choose_grid(weights.starting(start), matters.starting(start), start // size)
            with self._emitter.loop(start, start + size, run) as first:
                coder.round(weights.starting(first), matters.starting(first), first, decoded)
                with self._emitter.loop(0, run) as i:
                    self._count(first + i, decoded[i], importance)
        self.packer.pack()

    def _count(self, i: Vec, decoded: Vec, importance: Address) -> None:
        given, counts = self._given[i], (importance + i * 4).load(F32).to(F64)
        for total, value in ((self.error, decoded - given), (self.energy, given)):
            wide = value.to(F64)
            total.value = (wide * counts).fma(wide, total.value)
