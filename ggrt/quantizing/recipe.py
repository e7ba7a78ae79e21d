"""All that decides a quantized model: each tensor's type, how it is rounded, and where it lies."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ggrt.formats.gguf_file import GgufFile, Tensor
from ggrt.formats.gguf_layout import Layout, TensorInfo
from ggrt.formats.metadata import MetadataValue
from ggrt.quantizing import calibration, importance
from ggrt.quantizing.calibration import Calibration
from ggrt.quantizing.choosing import Types
from ggrt.quantizing.importance import Importance
from ggrt.quantizing.matrices import Matrix

QUANTIZATION_VERSION = 2
# What an earlier quantizer said of its own work is true no longer.
_OUTDATED = "split.", importance.KEY_PREFIX, calibration.KEY_PREFIX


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
    file_type: int
    importance: Importance
    calibration: Calibration | None = None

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
        stated: Mapping[str, MetadataValue] = {
            "general.quantization_version": QUANTIZATION_VERSION,
            "general.file_type": self.file_type,
            **self.importance.keys,
            **(self.calibration.keys if self.calibration else {}),
        }
        kept = {
            key: value
            for key, value in self.source.metadata.items()
            if key not in stated and not key.startswith(_OUTDATED)
        }
        value_types = {key: code for key, code in self.source.value_types.items() if key in kept}
        return Layout({**kept, **stated}, [change.result for change in self.changes], value_types)

    @property
    def layouts(self) -> list[Layout]:
        return [self.layout]

    @cached_property
    def places(self) -> dict[str, Place]:
        """Where each tensor's bytes start, by its name."""
        return {
            name: Place(file, offset)
            for file, layout in enumerate(self.layouts)
            for name, offset in layout.starts.items()
        }
