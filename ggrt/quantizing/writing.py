"""Write a quantized copy of a model, a slab of rows at a time. Threads encode while the file is written."""

import itertools
import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import BinaryIO, NamedTuple

import numpy as np

from ggrt.formats.gguf_file import GgufFile, Tensor
from ggrt.formats.gguf_layout import Layout, TensorInfo
from ggrt.formats.metadata import MetadataValue
from ggrt.quantizing.choosing import Types
from ggrt.quantizing.encoders import Encoded, encode
from ggrt.quantizing.importance import KEY_PREFIX, Importance
from ggrt.quantizing.matrices import Matrix, checked_rows, slab_rows
from ggrt.quantizing.workers import Workers
from ggrt.storage import Output

QUANTIZATION_VERSION = 2


class Change(NamedTuple):
    source: Tensor
    result: TensorInfo
    matrix: Matrix | None  # None for a tensor that is only ever copied


@dataclass(frozen=True)
class Recipe:
    """All that decides the new file."""

    source: GgufFile
    types: Types
    file_type: int
    importance: Importance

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
        }
        # What an earlier quantizer said of its imatrix is true no longer.
        kept = {
            key: value
            for key, value in self.source.metadata.items()
            if key not in stated and not key.startswith(("split.", KEY_PREFIX))
        }
        value_types = {key: code for key, code in self.source.value_types.items() if key in kept}
        return Layout({**kept, **stated}, [change.result for change in self.changes], value_types)


def write_quantized(
    recipe: Recipe,
    output: Output,
    threads: int | None = None,
    *,
    progress: Callable[[int, int], None] | None = None,
    on_tensor: Callable[[Change, float], None] | None = None,
) -> None:
    """Write the quantized model. `progress` is given the bytes written and their total.

    `on_tensor` is given each tensor's error: its root mean square, weighted by importance, over the weights'.
    """
    layout = recipe.layout
    output.check_room(layout.size)
    with closing(Workers(threads)) as workers, output.open() as file:
        done = file.write(layout.header)
        slabs = (slab for change in recipe.changes for slab in _slabs(change))
        results = workers.map(lambda slab: _encode(recipe, slab), slabs)
        for change in recipe.changes:
            recipe.source.check_unchanged()
            start, error, energy = done, 0.0, 0.0
            for encoded in itertools.islice(results, sum(1 for _ in _slabs(change))):
                done += file.write(encoded.data.data)
                error, energy = error + encoded.error, energy + encoded.energy
                if progress:
                    progress(done, layout.size)
            done += file.write(layout.padding(change.result.size))
            change.source.release_pages()
            _start_writeback(file, start)
            if on_tensor:
                on_tensor(change, math.sqrt(error / energy) if energy else 0.0)
        recipe.source.check_unchanged()


class _Slab(NamedTuple):
    change: Change
    expert: int
    rows: range  # of the tensor


def _slabs(change: Change) -> Iterator[_Slab]:
    tensor, matrix = change.source, change.matrix
    total, step = math.prod(tensor.shape[:-1]), slab_rows(tensor)
    height, first_expert = (matrix.rows, matrix.tensors.index(tensor)) if matrix else (total, 0)
    for expert, top in enumerate(range(0, total, height), first_expert):
        for start in range(top, top + height, step):
            yield _Slab(change, expert, range(start, min(start + step, top + height)))


def _encode(recipe: Recipe, slab: _Slab) -> Encoded:
    (tensor, result, matrix), expert, rows = slab
    values = checked_rows(recipe.source.path, tensor, np.arange(rows.start, rows.stop), result.type)
    if matrix and result.type is not tensor.type:
        return encode(values, result.type, recipe.importance.of(matrix, expert))
    row_bytes = tensor.type.row_bytes(tensor.shape[-1])
    return Encoded(tensor.data[rows.start * row_bytes : rows.stop * row_bytes], 0.0, 0.0)


def _start_writeback(file: BinaryIO, start: int) -> None:
    """Start writing to the disk now, so that it works while the threads do and the final sync is short."""
    file.flush()
    if hasattr(os, "posix_fadvise"):
        with suppress(OSError):
            os.posix_fadvise(file.fileno(), start, 0, os.POSIX_FADV_DONTNEED)
