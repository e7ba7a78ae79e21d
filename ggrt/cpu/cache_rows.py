"""Convert between the layout of the CPU's KV cache (see kernels/entries.py) and plain rows."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggrt.cpu.kernels.cache import CacheLayout
from ggrt.cpu.kernels.entries import KEY_PANEL
from ggrt.cpu.kernels.entry_blocks import FORMATS
from ggrt.formats.blocks import TensorType
from ggrt.graph.values import CacheShape, CacheSlot
from ggrt.scheduler.backend import CacheBuffer


class Panels(NamedTuple):
    """The layout of keys or values that are interleaved field by field, `lanes` entries at a time."""

    offset: int
    entry_bytes: int
    type: TensorType
    lanes: int

    def to_rows(self, stored: NDArray[np.uint8]) -> NDArray[np.uint8]:
        panels = stored.reshape(-1, self.lanes * self.entry_bytes)
        return panels[:, self._places()].reshape(-1, self.entry_bytes)

    def from_rows(self, rows: NDArray[np.uint8]) -> NDArray[np.uint8]:
        panels = rows.reshape(-1, self.lanes * self.entry_bytes)
        return panels.take(self._places().argsort(), axis=1).reshape(-1)

    def _places(self) -> NDArray[np.intp]:
        """Return where in a panel each byte of its rows is, as (lanes * entry_bytes,)."""
        byte = np.arange(self.entry_bytes)
        within = byte % self.type.block_bytes
        if self.type.quantized:  # halves, and then single bytes
            is_half = within < 2 * FORMATS[self.type].halves
            width, inside = np.where(is_half, 2, 1), np.where(is_half, within % 2, 0)
        else:
            width, inside = np.full_like(byte, self.type.block_bytes), within
        return np.ravel((byte - inside) * self.lanes + np.arange(self.lanes)[:, None] * width + inside)


def entry_layouts(slot: CacheSlot, shape: CacheShape) -> tuple[Panels, ...]:
    cache = CacheLayout.of(slot, CacheBuffer(0, 0, shape))
    keys = Panels(cache.keys, cache.key_bytes, shape.key_type, KEY_PANEL)
    return (keys,) if slot.latent else (keys, Panels(cache.values, cache.value_bytes, shape.value_type, 1))
