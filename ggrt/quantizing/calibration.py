"""The text that a model's rounding is calibrated on."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ggrt.formats.metadata import MetadataValue
from ggrt.runtime.header import Header
from ggrt.runtime.settings import Settings

KEY_PREFIX = "quantize.calibration."
METHOD = "second moments"


@dataclass(frozen=True, eq=False)
class Calibration:
    model: Header
    chunks: Sequence[NDArray[np.int32]]  # each runs from position 0
    datasets: Sequence[str]  # their names, without folders
    settings: Settings

    @cached_property
    def keys(self) -> dict[str, MetadataValue]:
        """What the quantized file says of its calibration."""
        sizes = [len(chunk) for chunk in self.chunks]
        keys: dict[str, MetadataValue] = {
            "method": METHOD,
            "datasets": list(self.datasets),
            "digest": hashlib.sha256(np.concatenate([sizes, *self.chunks], dtype="<i4")).hexdigest(),
            "tokens": sum(sizes),
            "chunks": len(sizes),
        }
        return {KEY_PREFIX + key: value for key, value in keys.items()}
