"""How each kind of block type chooses its scales and codes, a step at a time."""

from typing import Protocol

from ggrt.cpu.vector import I32, Vec
from ggrt.formats.blocks import TensorType
from ggrt.quantizing.encoders import formats
from ggrt.quantizing.encoders.codebook_search import CodebookSearch
from ggrt.quantizing.encoders.fp4_search import Fp4Search
from ggrt.quantizing.encoders.lanes import Lanes, Vectors, as_integers, inverse
from ggrt.quantizing.encoders.levels import nearest_level
from ggrt.quantizing.encoders.octets import OCTET
from ggrt.quantizing.encoders.search import Search


class Coder(Protocol):
    """Fills a block's slots. `matters` says how much a miss of each of `targets` counts."""

    def choose_units(self, targets: Vectors, matters: Vectors) -> None:
        """Choose what the groups of a block of 256 share. They may be in any order."""

    def choose_grid(self, targets: Vectors, matters: Vectors, group: Vec) -> None:
        """Choose the scales of the block's `group`, whose columns may be in any order."""

    def round(self, targets: Vectors, matters: Vectors, position: Vec, decoded: Vectors) -> None:
        """Round one run of the last group, which begins at `position` in the block."""


def runs_of(tensor_type: TensorType) -> tuple[int, int]:
    """Return how many columns share a grid, and how many are rounded as one."""
    run = OCTET if tensor_type in formats.CODEBOOK_FORMATS else 1
    return formats.ALL_FORMATS[tensor_type].group_size, run


def coder_for(lanes: Lanes, tensor_type: TensorType, slots: Vectors, *, moving: bool) -> Coder:
    """Make a type's coder. Unless targets are `moving`, they keep their places and values between steps."""
    if tensor_type in formats.CODEBOOK_FORMATS:
        return CodebookSearch(lanes, tensor_type, slots)
    if tensor_type is TensorType.MXFP4:
        return Fp4Search(lanes, slots)
    return _LevelCoder(lanes, tensor_type, slots, moving)


class _LevelCoder:
    def __init__(self, lanes: Lanes, tensor_type: TensorType, slots: Vectors, moving: bool) -> None:
        self._lanes, self._format = lanes, formats.FORMATS[tensor_type]
        self._groups = tensor_type.block_size // self._format.group_size
        self._slots, self._moving = slots, moving

    def choose_units(self, targets: Vectors, matters: Vectors) -> None:
        self._search = Search(self._lanes, self._format, self._groups, targets, matters)
        self._units = self._search.choose_units(self._search.fit())
        self._store_halves(self._units.step, self._units.base * -1)

    def choose_grid(self, targets: Vectors, matters: Vectors, group: Vec) -> None:
        lanes, multiples = self._lanes, self._format.multiples
        if multiples and not self._moving:  # the fits that chose the units still hold
            search, index = self._search, group
        else:
            search, index = Search(lanes, self._format, 1, targets, matters), group.like(0)
            search.fit()
        if multiples:
            units = self._units
            grid = search.choose(index, search.to_multiple(units.step), search.to_multiple(units.base))
            for slots, value, unit in (
                (formats.STEP_MULTIPLES, grid.step, units.step),
                (formats.BASE_MULTIPLES, grid.base, units.base),
            ):
                self._slots[group + slots[0]] = as_integers(value / unit) + formats.stored_offset(multiples)
        else:
            grid = search.choose(index, lanes.nearest_half, lanes.nearest_half)
            self._store_halves(grid.step, grid.base)
        self._grid, self._per_step = grid, inverse(grid.step)

    def round(self, targets: Vectors, matters: Vectors, position: Vec, decoded: Vectors) -> None:
        exact = (targets[0] - self._grid.base) * self._per_step
        level, self._slots[position] = nearest_level(self._lanes, self._format.levels, exact)
        decoded[0] = level.fma(self._grid.step, self._grid.base)

    def _store_halves(self, step: Vec, base: Vec) -> None:
        for slot, half in (formats.STEP_UNIT, step), (formats.BASE_UNIT, base):
            self._slots[slot] = self._lanes.isa.narrow_half(half).to(I32)
