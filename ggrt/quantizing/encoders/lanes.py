"""Tools for vector code in which every lane works on a row of its own, and so no lane ever branches."""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Generic, TypeVar

from ggrt.cpu.isa import Isa
from ggrt.cpu.vector import F32, I32, Address, Emitter, Type, Variable, Vec
from ggrt.cpu.vector_math import ROUNDING_BIAS

SCRATCH_BYTES = 1 << 18
_LARGEST_HALF, _SMALLEST_HALF = 65504.0, 2.0**-24
_NEGLIGIBLE = 1e-30
_SMALLEST_WEIGHT, _LARGEST_WEIGHT = 1e-10, 1e9

Record = TypeVar("Record", bound=tuple[Vec, ...])


class Vectors:
    """An array of vectors in memory."""

    def __init__(self, address: Address, lanes: int, element: Type) -> None:
        self._address, self._lanes, self._element = address, lanes, element

    def __getitem__(self, index: Vec | int) -> Vec:
        return self.at(index).load(self._element, self._lanes)

    def __setitem__(self, index: Vec | int, value: Vec) -> None:
        self.at(index).store(value)

    def at(self, index: Vec | int) -> Address:
        return self._address + index * (4 * self._lanes)

    def starting(self, index: Vec | int) -> "Vectors":
        return Vectors(self.at(index), self._lanes, self._element)


class Records(Generic[Record]):
    """An array of named tuples of vectors."""

    def __init__(self, lanes: "Lanes", kind: type[Record], count: int) -> None:
        self._kind: Callable[..., Record] = kind
        self._width = len(kind.__annotations__)
        self._vectors = lanes.vectors(count * self._width)

    def __getitem__(self, index: Vec) -> Record:
        return self._kind(*(self._vectors[index * self._width + field] for field in range(self._width)))

    def __setitem__(self, index: Vec, record: Record) -> None:
        for field, value in enumerate(record):
            self._vectors[index * self._width + field] = value


class Best(Generic[Record]):
    """In each lane, the record with the least first field of those offered. The first of equals wins."""

    def __init__(self, lanes: "Lanes", kind: type[Record]) -> None:
        self._kind: Callable[..., Record] = kind
        starts = [float("inf")] + [0.0] * (len(kind.__annotations__) - 1)
        self._fields = [Variable(lanes.emitter.full(start)) for start in starts]

    def offer(self, record: Record) -> None:
        better = record[0] < self._fields[0].value
        for field, value in zip(self._fields, record, strict=True):
            field.value = value.where(better, field.value)

    @property
    def value(self) -> Record:
        return self._kind(*(field.value for field in self._fields))


class Lanes:
    """An emitter, its instruction set, and a thread's scratch memory."""

    def __init__(self, emitter: Emitter, isa: Isa, scratch: Address) -> None:
        self.emitter, self.isa, self.count = emitter, isa, isa.lanes
        self._scratch, self._used = scratch, 0

    def vectors(self, count: int, element: Type = F32) -> Vectors:
        start, self._used = self._used, self._used + 4 * self.count * count
        assert self._used <= SCRATCH_BYTES
        return Vectors(self._scratch + start, self.count, element)

    def zero(self) -> Variable:
        return Variable(self.emitter.full(0))

    @contextmanager
    def each(self, rows: Sequence[Sequence[float]], element: Type = F32) -> Iterator[list[Vec]]:
        """Loop over a table of constants, at run time."""
        with self.emitter.loop(0, len(rows)) as index:
            yield self.row(rows, index, element)

    def row(self, rows: Sequence[Sequence[float]], index: Vec, element: Type = F32) -> list[Vec]:
        """Load row `index` of a table of constants, as scalars."""
        flat, width = [number for row in rows for number in row], len(rows[0])
        packed = struct.pack(f"{len(flat)}{'f' if element is F32 else 'i'}", *flat)
        start = self.emitter.table(struct.unpack(f"{len(flat)}i", packed)) + index * (4 * width)
        return [(start + 4 * column).load(element) for column in range(width)]

    def nearest_half(self, values: Vec) -> Vec:
        return self.isa.widen_half(self.isa.narrow_half(clamped(values, -_LARGEST_HALF, _LARGEST_HALF)))

    def nonzero_half(self, values: Vec) -> Vec:
        """Round to the nearest f16 that is not zero. A unit that underflowed would lose its whole block."""
        raised = magnitude(values).max(_SMALLEST_HALF)
        return self.nearest_half((raised * -1).where(values < 0, raised))


def clamped(values: Vec, lowest: float, highest: float) -> Vec:
    return values.max(lowest).min(highest)


def tamed(weights: Vec) -> Vec:
    """Bound weights, far beyond any format's reach, so that squares and their sums stay normal float32."""
    return clamped(weights, -_LARGEST_WEIGHT, _LARGEST_WEIGHT).where(magnitude(weights) > _SMALLEST_WEIGHT, 0)


def nearest_whole(values: Vec, allowed: Sequence[int]) -> Vec:
    return clamped(values, allowed[0], allowed[-1]) + ROUNDING_BIAS - ROUNDING_BIAS


def as_integers(wholes: Vec) -> Vec:
    return (wholes + ROUNDING_BIAS).view(I32) - wholes.like(ROUNDING_BIAS).view(I32)


def magnitude(values: Vec) -> Vec:
    return (values.view(I32) & 0x7FFFFFFF).view(F32)


def farther(first: Vec, second: Vec) -> Vec:
    """Return whichever is farther from zero."""
    return first.where(magnitude(first) >= magnitude(second), second)


def inverse(values: Vec) -> Vec:
    """Return 1 / values, or zero where there is next to nothing to divide by."""
    return (values.like(1) / values).where(magnitude(values) > _NEGLIGIBLE, 0)
