"""Steps from a checkpoint's tensor to the GGUF's. Each acts alike on a matrix and on its bias."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Load: TypeAlias = Callable[[], Array]
Shape: TypeAlias = tuple[int, ...]


class Transform(NamedTuple):
    apply: Callable[[Array], Array]
    shape_before: Callable[[Shape], Shape] = lambda shape: shape


TRANSPOSED = Transform(lambda values: values.T, lambda shape: shape[::-1])
PLUS_ONE = Transform(lambda values: values.astype(np.float32) + 1)


def scaled(factor: float) -> Transform:
    return Transform(lambda values: values.astype(np.float32) * np.float32(factor))


def part(index: int, parts: int, *, alternating: bool = False) -> Transform:
    """Take one of several equal matrices that were fused: end to end, or a row from each in turn."""
    return Transform(
        lambda values: values[index::parts] if alternating else np.split(values, parts)[index],
        lambda shape: (parts * shape[0], *shape[1:]),
    )


def neighbours(head: int) -> Transform:
    """Permute each head's rows (i, i + head / 2) to (2i, 2i + 1).

    transformers' RoPE turns the halves of a head against each other. Some GGUF architectures turn neighbours.
    """
    return Transform(
        lambda values: (
            values.reshape(-1, 2, head // 2, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
        )
    )


def ungrouped(kv_heads: int, head: int) -> Transform:
    """Reorder groups of (query heads, key head, value head) into all Q, then all K, then all V."""

    def apply(values: Array) -> Array:
        groups = np.arange(len(values)).reshape(kv_heads, -1, head)
        order = np.concatenate([groups[:, :-2], groups[:, -2], groups[:, -1]], axis=None)
        return values.take(order, axis=0)

    return Transform(apply)


def _unit_rows(values: Array) -> Array:
    rows = values.astype(np.float32)
    rows /= np.maximum(np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64)), 1e-12)[:, None]
    return rows


UNIT_ROWS = Transform(_unit_rows)


def taken_rows(rows: NDArray[np.int_], of: int) -> Transform:
    """Take these rows, in this order, of a tensor that has `of`."""
    return Transform(lambda values: values.take(rows, axis=0), lambda shape: (of, *shape[1:]))


def reordered_columns(order: NDArray[np.int_]) -> Transform:
    return Transform(lambda values: values.take(order, axis=1) if values.ndim > 1 else values)


def reshaped(stored: Shape, shape: Shape) -> Transform:
    """Give a weight that is `stored` in one shape another. A bias stays as it is."""
    return Transform(
        lambda values: values.reshape(shape) if values.shape == stored else values,
        lambda wanted: stored if wanted == shape else wanted,
    )
