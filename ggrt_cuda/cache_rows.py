"""Convert between the layout of a GPU's KV cache (see kernels/cache.cuh) and plain rows."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggrt.formats.blocks import TensorType
from ggrt.graph.values import CacheShape, CacheSlot
from ggrt.scheduler.backend import EntryLayout
from ggrt_cuda.geometry import Size, round_up
from ggrt_cuda.layout import cache_sizes

_GROUP = 16  # quantized entries, whose codes all come before their scales


class _Padded(NamedTuple):
    offset: int
    entry_bytes: int
    row_bytes: int

    def to_rows(self, stored: NDArray[np.uint8]) -> NDArray[np.uint8]:
        return stored.reshape(-1, self.entry_bytes)[:, : self.row_bytes]

    def from_rows(self, rows: NDArray[np.uint8]) -> NDArray[np.uint8]:
        return np.pad(rows, ((0, 0), (0, self.entry_bytes - self.row_bytes))).reshape(-1)


class _Grouped(NamedTuple):
    """The layout of quantized entries: in groups, with all their codes before all their other fields.

    Nibbles are in order here, and Q4_0's are signed. A plain row pairs nibble i with i + 16.
    """

    offset: int
    entry_bytes: int
    type: TensorType

    def to_rows(self, stored: NDArray[np.uint8]) -> NDArray[np.uint8]:
        groups = stored.reshape(-1, _GROUP * self.entry_bytes)
        split = groups.shape[1] // self.type.block_bytes * self._code_bytes
        codes: NDArray[Any] = groups[:, :split].reshape(-1, self._code_bytes)
        if self.type is not TensorType.Q8_0:
            nibbles = np.stack([codes & 15, codes >> 4], axis=-1).reshape(-1, 32) ^ self._sign
            codes = nibbles[:, :16] | nibbles[:, 16:] << 4
        others = groups[:, split:].reshape(-1, self.type.block_bytes - self._code_bytes)
        return np.hstack([others, codes]).reshape(-1, self.entry_bytes)

    def from_rows(self, rows: NDArray[np.uint8]) -> NDArray[np.uint8]:
        codes: NDArray[Any]
        others, codes = np.hsplit(rows.reshape(-1, self.type.block_bytes), [-self._code_bytes])
        if self.type is not TensorType.Q8_0:
            nibbles = np.hstack([codes & 15, codes >> 4]) ^ self._sign
            codes = nibbles[:, ::2] | nibbles[:, 1::2] << 4
        groups = len(rows) // _GROUP
        return np.hstack([codes.reshape(groups, -1), others.reshape(groups, -1)]).reshape(-1)

    @property
    def _code_bytes(self) -> int:
        return 32 if self.type is TensorType.Q8_0 else 16

    @property
    def _sign(self) -> int:
        return 8 if self.type is TensorType.Q4_0 else 0


def entry_layouts(slot: CacheSlot, shape: CacheShape) -> tuple[EntryLayout, ...]:
    def layout(offset: int, kind: TensorType, size: int) -> EntryLayout:
        if kind.quantized:
            return _Grouped(offset, kind.row_bytes(size), kind)
        return _Padded(offset, kind.row_bytes(round_up(size, Size.ENTRY_MULTIPLE)), kind.row_bytes(size))

    offsets = 0, cache_sizes(slot, shape)[0]
    return tuple(layout(offset, *side) for offset, side in zip(offsets, shape.sides(slot), strict=False))
