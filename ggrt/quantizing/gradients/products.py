"""The ops that read matrices. They decode a tile at a time, and the backward pass squares its gradient."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ggrt.cpu.decoding import decode_rows
from ggrt.graph import ops
from ggrt.graph.values import Transposed, Weight
from ggrt.quantizing.gradients.rule import Applied, Array, Run, floats_or
from ggrt.quantizing.gradients.sensitivity import INPUT_BLOCKS, Sensitivity

# A task makes a strip of the result, and walks along the other axis. Both are whole blocks of any type.
STRIP, STRIDE = 256, 2048
_MAIN_DIRECTIONS = 32  # at most, and no more than a sixteenth of the tokens or of the columns


def embed(op: ops.Embed, run: Run, named: Array | None = None) -> Applied:
    table = op.table
    rows: Array = np.arange(len(run.tokens)) if op.by_position else run.tokens
    if named is not None:
        rows = named[:, 0]

    def backward(gradient: Array) -> list[Array]:
        if found := _sensitivity(run, table):
            used, places = np.unique(rows, return_inverse=True)
            by_row = np.zeros((len(used), table.columns), np.float32)
            np.add.at(by_row, places, gradient * op.scale)
            found.rows[0, used] += np.vecdot(by_row, by_row)
            found.columns[0] += np.square(by_row).sum(axis=0)
        return []

    return Applied([decode_rows(table.expert_bytes(0), table.type, table.columns, rows) * op.scale], backward)


def matmul(op: ops.MatMul, run: Run, x: Array) -> Applied:
    scale = op.scale * floats_or(op.weight_scale, 1)
    product = _Product(run, op.weight, x, np.zeros((len(x), 1), np.int32))
    y = product.forward()
    y *= scale
    if op.bias:
        y += op.scale * op.bias.floats()
    if op.softcap:
        y = op.softcap * np.tanh(y / op.softcap)

    def backward(gradient: Array) -> list[Array]:
        slope = scale * (1 - np.square(y / op.softcap)) if op.softcap else scale
        return [product.backward(gradient * slope)]

    return Applied([y], backward)


def expert_matmul(op: ops.ExpertMatMul, run: Run, x: Array, choices: Array) -> Applied:
    product, chosen = _Product(run, op.weight, x, choices), choices.reshape(-1)
    scale = op.weight_scale.floats()[chosen, None] if op.weight_scale else 1
    y = product.forward()
    y *= scale
    if op.bias:
        y += op.bias.floats().reshape(op.weight.experts, -1)[chosen]
    return Applied([y.reshape(len(x), -1)], lambda g: [product.backward(g.reshape(y.shape) * scale)])


def head_matmul(op: ops.HeadMatMul, run: Run, x: Array) -> Applied:
    every_head = np.tile(np.arange(op.weight.experts), (len(x), 1))
    return expert_matmul(ops.ExpertMatMul(op.weight), run, x, every_head)


class _Task(NamedTuple):
    expert: int
    pairs: Array | slice  # that go to this expert
    inputs: Array | slice  # the row of the input that each of them reads
    strip: slice


class _Product:
    """A product with a matrix or its experts. Each pair of a token and a choice has a row of the result."""

    def __init__(self, run: Run, weight: Weight, x: Array, choices: Array) -> None:
        self._run, self._weight, self._shape = run, weight, x.shape
        self._inputs, self._chosen = x.reshape(-1, weight.columns), choices.reshape(-1)
        self._sharing = len(self._chosen) // len(self._inputs)  # pairs that read one row

    def forward(self) -> Array:
        """Compute the product, as (pairs, rows)."""
        y = np.zeros((len(self._chosen), self._weight.rows), np.float32)

        def make_rows(task: _Task) -> None:
            for columns in _cuts(self._weight.columns, STRIDE):
                tile = self._tile(task.expert, task.strip, columns)
                y[task.pairs, task.strip] += self._inputs[task.inputs, columns] @ tile.T

        for _ in self._run.workers.map(make_rows, self._tasks(self._weight.rows)):
            pass
        self._release()
        return y

    def backward(self, gradient: Array) -> Array:
        """Turn the result's gradient, (pairs, rows), into the input's, and add to the sensitivities."""
        weight = self._weight
        result = np.empty((len(self._chosen), weight.columns), np.float32)

        def make_columns(task: _Task) -> tuple[_Task, Array, Array, Array]:
            x = np.ascontiguousarray(self._inputs[task.inputs, task.strip])
            back, by_row, by_column = np.zeros_like(x), np.empty(weight.rows, np.float32), np.zeros_like(x[0])
            for rows in _cuts(weight.rows, STRIDE):
                part = gradient[task.pairs, rows]
                back += part @ self._tile(task.expert, rows, task.strip)
                of_weights = part.T @ x
                by_row[rows] = np.vecdot(of_weights, of_weights)
                by_column += np.einsum("rc,rc->c", of_weights, of_weights)
            result[task.pairs, task.strip] = back
            return task, by_row, by_column, _rounding(x, back)

        found = _sensitivity(self._run, weight)
        for task, by_row, by_column, rounding in self._run.workers.map(
            make_columns, self._tasks(weight.columns)
        ):
            if found:
                found.rows[task.expert] += by_row
                found.columns[task.expert, task.strip] += by_column
                found.rounding[:] += rounding
        self._release()
        if self._sharing > 1:
            result = result.reshape(-1, self._sharing, weight.columns).sum(axis=1)
        if found:
            found.diffuse[:] += _diffuse(self._inputs, result)
        return result.reshape(self._shape)

    def _tasks(self, length: int) -> Iterator[_Task]:
        if self._weight.experts == 1:
            yield from (_Task(0, slice(None), slice(None), strip) for strip in _cuts(length, STRIP))
            return
        for expert in np.unique(self._chosen).tolist():
            pairs = np.flatnonzero(self._chosen == expert)
            yield from (_Task(expert, pairs, pairs // self._sharing, strip) for strip in _cuts(length, STRIP))

    def _tile(self, expert: int, rows: slice, columns: slice) -> Array:
        weight, size = self._weight, self._weight.type.row_bytes
        stored = weight.expert_bytes(expert).reshape(weight.rows, -1)
        tile = np.ascontiguousarray(stored[rows, size(columns.start) : size(columns.stop)])
        return decode_rows(tile, weight.type, columns.stop - columns.start, np.arange(len(tile)))

    def _release(self) -> None:
        for tensor in self._weight.parts:
            tensor.release_pages()


def _cuts(length: int, step: int) -> Iterator[slice]:
    return (slice(start, min(start + step, length)) for start in range(0, length, step))


def _sensitivity(run: Run, weight: Weight) -> Sensitivity | None:
    """Return views of a weight's part of its matrix's sums, or None if it is never quantized."""
    if not (matrix := next((each for each in run.found if each.name == weight.name), None)):
        return None
    found, turned = run.found[matrix], isinstance(weight, Transposed)
    top, height = matrix.top_of(weight), weight.columns if turned else weight.rows
    rows = found.rows.reshape(weight.experts, -1)[:, top : top + height]
    # If one matrix holds every head's, they all add to its one sum for each column.
    columns = np.broadcast_to(found.columns, (weight.experts, matrix.columns))
    columns.flags.writeable = True
    return Sensitivity(*((columns, rows) if turned else (rows, columns)), found.rounding, found.diffuse)


def _rounding(x: Array, gradient: Array) -> Array:
    """Estimate the cost of rounding the input to int8, for each size of block.

    A value's squared error is a twelfth of the squared step, or its own square if it rounds to zero.
    """
    costs = np.zeros(len(INPUT_BLOCKS), np.float32)
    squares, gradient = np.square(x), np.square(gradient)
    for index, size in enumerate(INPUT_BLOCKS):
        if x.shape[1] % size == 0:
            blocks = squares.reshape(-1, size)
            errors = np.minimum(blocks, blocks.max(axis=1, keepdims=True) / (12 * 127**2))
            costs[index] = np.vdot(errors, gradient)
    return costs


def _diffuse(x: Array, gradient: Array) -> Array:
    """Sum a sample of a weight's squared gradients with the input's main directions removed, and without.

    Those directions are found by one power iteration from some of the tokens. Each column counts alike, since
    plain rounding already sees to columns that are merely large.
    """
    count = min(_MAIN_DIRECTIONS, min(x.shape) // 16)
    unit = x / np.sqrt(np.einsum("tc,tc->c", x, x)).clip(min=np.finfo(np.float32).tiny)
    main = np.linalg.qr(unit @ unit[np.linspace(0, len(x) - 1, count + 1, dtype=int)[1:]].T).Q
    main = np.linalg.qr(unit @ (unit.T @ main)).Q
    some = gradient[:, :: -(-gradient.shape[1] // 64)]
    return np.array([np.square(each.T @ unit).sum() for each in (some - main @ (main.T @ some), some)])
