"""Encode slabs of rows on several threads, once for each type, and put them in their places in the files."""

import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import BinaryIO, NamedTuple, TypeAlias

import numpy as np

from ggrt.formats.blocks import TensorType
from ggrt.formats.gguf_file import Tensor
from ggrt.quantizing.encoders import Encoded, encode
from ggrt.quantizing.matrices import checked_rows, slab_rows
from ggrt.quantizing.recipe import Change, Recipe
from ggrt.quantizing.workers import Workers

# Is given a tensor's error: its root mean square, weighted by importance, over the weights'.
OnTensor: TypeAlias = Callable[[Recipe, Change, float], None]


class Slab(NamedTuple):
    """Some rows of a tensor, all of one expert."""

    tensor: Tensor
    expert: int
    rows: range


class Sink:
    """A file that is written at offsets. If they come in order, it need not be able to seek."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._position = file, 0

    def write(self, offset: int, data: bytes | memoryview) -> None:
        if offset != self._position:
            self._file.seek(offset)
        self._position = offset + self._file.write(data)

    def start_writeback(self, start: int, size: int) -> None:
        """Start writing to the disk now, so that it works while the threads do and a sync is short."""
        self._file.flush()
        if hasattr(os, "posix_fadvise"):
            with suppress(OSError):
                os.posix_fadvise(self._file.fileno(), start, size, os.POSIX_FADV_DONTNEED)


class SlabWriter:
    """Writes the tensors of recipes that have one source. `sinks` has one for each layout of each recipe."""

    def __init__(
        self,
        recipes: Sequence[Recipe],
        sinks: Sequence[Sequence[Sink]],
        workers: Workers,
        on_tensor: OnTensor,
    ) -> None:
        self._recipes, self._sinks, self._workers, self._on_tensor = recipes, sinks, workers, on_tensor
        self._source = recipes[0].source
        self._changes = {
            changes[0].source.name: changes for changes in zip(*(r.changes for r in recipes), strict=True)
        }
        self._rows_done: Counter[str] = Counter()
        self._sums = {name: np.zeros((len(recipes), 2)) for name in self._changes}  # of errors and energies

    def write_headers(self) -> int:
        """Start the files, and return the bytes written."""
        for recipe, sinks in zip(self._recipes, self._sinks, strict=True):
            for layout, sink in zip(recipe.layouts, sinks, strict=True):
                sink.write(0, layout.header)
        return sum(len(layout.header) for recipe in self._recipes for layout in recipe.layouts)

    def slabs_of(self, tensor: Tensor) -> Iterator[Slab]:
        total, step = math.prod(tensor.shape[:-1]), slab_rows(tensor)
        matrix = next((change.matrix for change in self._changes[tensor.name] if change.matrix), None)
        height, first_expert = (matrix.rows, matrix.tensors.index(tensor)) if matrix else (total, 0)
        for expert, top in enumerate(range(0, total, height), first_expert):
            for start in range(top, top + height, step):
                yield Slab(tensor, expert, range(start, min(start + step, top + height)))

    def write(self, slabs: Iterable[Slab]) -> Iterator[int]:
        """Encode and write slabs, and yield the bytes that each added."""
        for slab, results in self._workers.map(lambda slab: (slab, self._encode(slab)), slabs):
            tensor, added = slab.tensor, 0
            self._sums[tensor.name] += [(encoded.error, encoded.energy) for encoded in results]
            for index, encoded in enumerate(results):
                file, start = self._recipes[index].places[tensor.name]
                row_bytes = encoded.data.size // len(slab.rows)
                self._sinks[index][file].write(start + slab.rows.start * row_bytes, encoded.data.data)
                added += encoded.data.size
            self._rows_done[tensor.name] += len(slab.rows)
            if self._rows_done[tensor.name] == math.prod(tensor.shape[:-1]):
                added += self._finish(tensor)
            yield added

    def _encode(self, slab: Slab) -> list[Encoded]:
        """Return the slab as each recipe has it."""
        tensor, expert, rows = slab
        made: dict[tuple[TensorType, int], Encoded] = {}
        results = []
        for recipe, (_, result, matrix) in zip(self._recipes, self._changes[tensor.name], strict=True):
            if (key := (result.type, id(recipe.importance))) not in made:
                values = checked_rows(
                    self._source.path, tensor, np.arange(rows.start, rows.stop), result.type
                )
                if matrix and result.type is not tensor.type:
                    made[key] = encode(values, result.type, recipe.importance.of(matrix, expert))
                else:
                    size = tensor.type.row_bytes(tensor.shape[-1])
                    made[key] = Encoded(tensor.data[rows.start * size : rows.stop * size], 0.0, 0.0)
            results.append(made[key])
        return results

    def _finish(self, tensor: Tensor) -> int:
        """Pad a tensor that is whole, report it, and return the bytes of padding."""
        self._source.check_unchanged()
        tensor.release_pages()
        added = 0
        for index, (recipe, change) in enumerate(zip(self._recipes, self._changes[tensor.name], strict=True)):
            (file, start), size = recipe.places[tensor.name], change.result.size
            sink, padding = self._sinks[index][file], recipe.layouts[file].padding(size)
            sink.write(start + size, padding)
            sink.start_writeback(start, size)
            added += len(padding)
            error, energy = self._sums[tensor.name][index]
            self._on_tensor(recipe, change, math.sqrt(error / energy) if energy else 0.0)
        return added
