"""Encode slabs of rows on several threads, once for each type, and put them in their places in the files."""

import math
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import BinaryIO, NamedTuple, TypeAlias

import numpy as np

from ggrt.formats.blocks import TensorType
from ggrt.formats.gguf_file import Tensor
from ggrt.quantizing.encoders import Encoded, encode
from ggrt.quantizing.encoders.formats import CODEBOOK_FORMATS
from ggrt.quantizing.matrices import Matrix, checked_rows, slab_rows
from ggrt.quantizing.recipe import Change, Recipe
from ggrt.quantizing.rounding import Factored, Heads, calibrated_slab_rows, encode_calibrated, encode_heads
from ggrt.quantizing.workers import Workers
from ggrt.storage import Output

_STRETCH = 0.65  # fitted on SmolLM2 and Granite MoE. Twice as much gains nothing.

# Is given a tensor's error: the root mean square of the change in its products, over that of the products.
# In calibrated queries and keys, a row's change is counted from its target.
OnTensor: TypeAlias = Callable[[Recipe, Change, float], None]


class Quant(NamedTuple):
    recipe: Recipe
    outputs: Sequence[Output]  # one for each of its layouts, and entered


class Slab(NamedTuple):
    """Some rows of a tensor, all of one expert."""

    tensor: Tensor
    expert: int
    rows: range
    factored: Factored | None = None  # the moments of their input, for calibrated rounding
    heads: Heads | None = None  # if they are whole heads of queries or keys


class Written(NamedTuple):
    """What one quant has of a tensor."""

    size: int = 0
    checksum: int = 0  # the CRC-32 of its bytes
    error: float = 0.0
    energy: float = 0.0

    def plus(self, slab: Encoded) -> "Written":
        checksum = zlib.crc32(slab.data.data, self.checksum)
        return Written(
            self.size + slab.data.size, checksum, self.error + slab.error, self.energy + slab.energy
        )


Finished: TypeAlias = dict[str, list[Written]]  # by a tensor's name, for each quant


def calibrated_slabs(
    matrix: Matrix, expert: int, factored: Factored, heads: Mapping[int, Heads]
) -> Iterator[Slab]:
    """Cut a matrix, or one of its experts. `heads` has its queries and keys, by their first rows."""
    (tensor, top), step = matrix.locate(expert), calibrated_slab_rows(matrix.columns)
    bottom = top + matrix.rows
    while top < bottom:
        if own := heads.get(top):
            count, size = own.order.shape
            for some in _cut(0, count, max(1, step // size)):
                rows = range(top + some.start * size, top + some.stop * size)
                yield Slab(tensor, expert, rows, factored, own.some(slice(some.start, some.stop)))
            top += count * size
        else:
            stop = min((start for start in heads if start > top), default=bottom)
            yield from (Slab(tensor, expert, rows, factored) for rows in _cut(top, stop - top, step))
            top = stop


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
    """Writes the tensors of recipes that have one source. `sinks` has one for each layout of each recipe.

    A tensor's slabs must come in order, but those of several tensors may be mixed.
    """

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
        self._written = {name: [Written()] * len(recipes) for name in self._changes}
        self.finished: Finished = {}

    def write_headers(self) -> int:
        """Start the files, and return the bytes written."""
        for recipe, sinks in zip(self._recipes, self._sinks, strict=True):
            for layout, sink in zip(recipe.layouts, sinks, strict=True):
                sink.write(0, layout.header)
        return sum(len(layout.header) for recipe in self._recipes for layout in recipe.layouts)

    def restore(self, finished: Finished) -> None:
        """Count and report the tensors that an earlier run has put in the files."""
        for name, written in finished.items():
            self._written[name] = written
            self._finish(self._source.tensors[name])

    def slabs_of(self, tensor: Tensor) -> Iterator[Slab]:
        """Cut a tensor that is copied, or rounded without moments."""
        total = math.prod(tensor.shape[:-1])
        matrix = next((change.matrix for change in self._changes[tensor.name] if change.matrix), None)
        height, first_expert = (matrix.rows, matrix.tensors.index(tensor)) if matrix else (total, 0)
        for expert, top in enumerate(range(0, total, height), first_expert):
            for rows in _cut(top, height, slab_rows(tensor)):
                yield Slab(tensor, expert, rows)

    def write(self, slabs: Iterable[Slab]) -> Iterator[tuple[Slab, int]]:
        """Encode and write slabs, and yield each with the bytes that it added."""
        for slab, results in self._workers.map(lambda slab: (slab, self._encode(slab)), slabs):
            tensor, written = slab.tensor, self._written[slab.tensor.name]
            for index, encoded in enumerate(results):
                file, start = self._recipes[index].places[tensor.name]
                self._sinks[index][file].write(start + written[index].size, encoded.data.data)
                written[index] = written[index].plus(encoded)
            _stored(slab).release_pages()
            is_last = slab.rows.stop == math.prod(tensor.shape[:-1])
            yield slab, sum(each.data.size for each in results) + (self._finish(tensor) if is_last else 0)

    def _encode(self, slab: Slab) -> list[Encoded]:
        """Return the slab as each recipe has it."""
        made: dict[tuple[TensorType, int | None], Encoded] = {}
        results = []
        for recipe, change in zip(self._recipes, self._changes[slab.tensor.name], strict=True):
            if (key := (change.result.type, None if slab.factored else id(recipe.importance))) not in made:
                made[key] = _encoded(recipe, change, slab)
            results.append(made[key])
        return results

    def _finish(self, tensor: Tensor) -> int:
        """Pad a tensor that is whole, report it, and return the bytes of padding."""
        self._source.check_unchanged()
        tensor.release_pages()
        self.finished[tensor.name], added = self._written[tensor.name], 0
        for recipe, sinks, change, written in zip(
            self._recipes, self._sinks, self._changes[tensor.name], self._written[tensor.name], strict=True
        ):
            file, start = recipe.places[tensor.name]
            padding = recipe.layouts[file].padding(written.size)
            sinks[file].write(start + written.size, padding)
            sinks[file].start_writeback(start, written.size)
            added += len(padding)
            self._on_tensor(
                recipe, change, math.sqrt(written.error / written.energy) if written.energy else 0.0
            )
        return added


def _encoded(recipe: Recipe, change: Change, slab: Slab) -> Encoded:
    tensor, result, matrix = change
    values = checked_rows(recipe.source.path, tensor, np.arange(slab.rows.start, slab.rows.stop), result.type)
    if not matrix or result.type is tensor.type:
        return Encoded(_stored(slab).data, 0.0, 0.0)
    if not slab.factored:
        return encode(values, result.type, recipe.importance.of(matrix, slab.expert))
    aims = values * _stretch(result.type) if result.type in CODEBOOK_FORMATS else values
    if slab.heads and result.type.quantized:
        return encode_heads(aims, result.type, slab.factored, slab.heads)
    return encode_calibrated(aims, result.type, slab.factored)


def _stretch(type: TensorType) -> float:
    """Return how much larger than the weights to aim, so that a coarse type does not shrink the products.

    The nearest codes are short by about their squared error, and unlike noise, that adds up over the blocks.
    """
    return 1 + _STRETCH * math.pow(4, -8 * type.block_bytes / type.block_size)


def _stored(slab: Slab) -> Tensor:
    """Return a slab's rows as the source has them."""
    tensor, rows, size = slab.tensor, slab.rows, slab.tensor.type.row_bytes(slab.tensor.shape[-1])
    data, shape = tensor.data[rows.start * size : rows.stop * size], (len(rows), tensor.shape[-1])
    return replace(tensor, shape=shape, data=data, offset=tensor.offset + rows.start * size)


def _cut(top: int, height: int, step: int) -> Iterator[range]:
    return (range(start, min(start + step, top + height)) for start in range(top, top + height, step))
