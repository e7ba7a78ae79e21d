"""All that decides a quantized model: each tensor's type, how it is rounded, and where it lies."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from ggrt.evaluate.summary import Size
from ggrt.formats.gguf_file import GgufFile, Tensor
from ggrt.formats.gguf_layout import Layout, TensorInfo
from ggrt.formats.metadata import MetadataValue
from ggrt.quantizing.calibration import Calibration
from ggrt.quantizing.choosing import Types
from ggrt.quantizing.importance import Importance
from ggrt.quantizing.matrices import Matrix
from ggrt.quantizing.request import Split
from ggrt.quantizing.sharding import layouts_of

QUANTIZATION_VERSION = 2


class Change(NamedTuple):
    source: Tensor
    result: TensorInfo
    matrix: Matrix | None  # None for a tensor that is only ever copied


class Place(NamedTuple):
    file: int  # an index of `Recipe.layouts`
    offset: int


@dataclass(frozen=True)
class Recipe:
    """All that decides the new model. With a `calibration`, `importance` serves only what that lacks."""

    source: GgufFile
    types: Types
    file_type: int | None  # None for a copy
    importance: Importance
    calibration: Calibration | None = None
    keys: Mapping[str, MetadataValue] = field(default_factory=dict)  # which prevail over all others
    split: Split = field(default_factory=Split)

    @cached_property
    def changes(self) -> list[Change]:
        owners = {tensor.name: matrix for matrix in self.types for tensor in matrix.tensors}
        return [
            Change(
                tensor, TensorInfo(name, self.types[matrix] if matrix else tensor.type, tensor.shape), matrix
            )
            for name, tensor in self.source.tensors.items()
            for matrix in [owners.get(name)]
        ]

    @cached_property
    def layout(self) -> Layout:
        """The model as one file."""
        return Layout(self._metadata, [change.result for change in self.changes], self._value_types)

    @cached_property
    def layouts(self) -> list[Layout]:
        """The files that are written."""
        tensors = [change.result for change in self.changes]
        return layouts_of(self.source, self.split, self._metadata, tensors, self._value_types)

    @property
    def size(self) -> int:
        return sum(layout.size for layout in self.layouts)

    @property
    def bits_per_weight(self) -> float:
        weights = Size.of(self.source.tensors.values()).parameters
        return 8 * sum(change.result.size for change in self.changes) / weights

    @cached_property
    def places(self) -> dict[str, Place]:
        """Where each tensor's bytes start, by its name."""
        return {
            name: Place(file, offset)
            for file, layout in enumerate(self.layouts)
            for name, offset in layout.starts.items()
        }

    @cached_property
    def _stated(self) -> dict[str, MetadataValue]:
        """What the new model says of how it was made. A copy says what its source does."""
        if self.file_type is None:
            return {}
        is_rounded = any(kind.quantized for kind in self.types.values())
        return {
            "general.quantization_version": QUANTIZATION_VERSION,
            "general.file_type": self.file_type,
            **self.importance.keys,
            **(self.calibration.keys if self.calibration and is_rounded else {}),
        }

    @cached_property
    def _metadata(self) -> dict[str, MetadataValue]:
        # What an earlier quantizer said of its own work is true no longer.
        outdated = ("split.", "quantize.") if self._stated else "split."
        kept = {
            key: value
            for key, value in self.source.metadata.items()
            if key not in self._stated and not key.startswith(outdated)
        }
        return {**kept, **self._stated, **self.keys}

    @property
    def _value_types(self) -> dict[str, int]:
        codes = self.source.value_types
        return {key: codes[key] for key in codes if key in self.keys or key not in self._stated}
