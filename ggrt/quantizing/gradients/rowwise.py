"""The ops in which no token affects another, and no matrix is read."""

from collections.abc import Callable

import numpy as np

from ggrt.graph import ops
from ggrt.quantizing.gradients.rule import (
    Applied,
    Array,
    Run,
    floats_or,
    sigmoid,
)


def norm(op: ops.Norm, run: Run, x: Array) -> Applied:
    size, shape, gains = op.size, (-1, op.weight.columns), op.weight.floats()

    def centred(runs: Array) -> Array:
        return runs - runs.mean(axis=1, keepdims=True) if op.centred else runs

    runs = centred(x.reshape(-1, size))
    inverse = 1 / np.sqrt(np.vecdot(runs, runs)[:, None] / size + op.epsilon)

    def backward(gradient: Array) -> list[Array]:
        unit, of_unit = runs * inverse, (gradient.reshape(shape) * gains).reshape(-1, size)
        along = np.vecdot(unit, of_unit)[:, None] / size
        return [centred((of_unit - unit * along) * inverse).reshape(x.shape)]

    return Applied(
        [((runs * inverse).reshape(shape) * gains + floats_or(op.bias, 0)).reshape(x.shape)], backward
    )


def add(op: ops.Add, run: Run, x: Array, branch: Array) -> Applied:
    return Applied([x + op.scale * branch], lambda gradient: [gradient, op.scale * gradient])


def multiply(op: ops.Multiply, run: Run, x: Array) -> Applied:
    factors = np.resize(op.weight.floats(), x.shape[1])
    return Applied([x * factors], lambda gradient: [gradient * factors])


def slice_heads(op: ops.Slice, run: Run, x: Array) -> Applied:
    stop = op.start + op.size

    def backward(gradient: Array) -> list[Array]:
        padded = np.pad(gradient.reshape(-1, op.size), ((0, 0), (op.start, op.head_size - stop)))
        return [padded.reshape(x.shape)]

    return Applied([x.reshape(-1, op.head_size)[:, op.start : stop].reshape(len(x), -1)], backward)


def concatenate(op: ops.Concatenate, run: Run, first: Array, second: Array) -> Applied:
    rows, heads = len(first), len(first) * op.heads

    def backward(gradient: Array) -> list[Array]:
        parts = np.hsplit(gradient.reshape(heads, -1), [first.shape[1] // op.heads])
        return [part.reshape(rows, -1) for part in parts]

    return Applied([np.hstack([x.reshape(heads, -1) for x in (first, second)]).reshape(rows, -1)], backward)


def activate(op: ops.Activate, run: Run, x: Array, up: Array | None = None) -> Applied:
    def parts() -> tuple[Array, Callable[[], Array], Array | float]:
        """Compute the activation's factors. They are wide, so the backward pass recomputes them."""
        curve, slope = _curve(op, x if op.limit is None else np.minimum(x, op.limit))
        if up is None:
            return curve, slope, 1.0
        return curve, slope, (up if op.limit is None else np.clip(up, -op.limit, op.limit)) + op.offset

    def backward(gradient: Array) -> list[Array]:
        curve, slope, factor = parts()
        of_x = gradient * factor * slope()
        if op.limit is not None:
            of_x *= x < op.limit
        if up is None:
            return [of_x]
        of_up = gradient * curve
        return [of_x, of_up if op.limit is None else of_up * (np.abs(up) < op.limit)]

    curve, _, factor = parts()
    return Applied([curve * factor], backward)


def _curve(op: ops.Activate, x: Array) -> tuple[Array, Callable[[], Array]]:
    """Return an activation's values, and a function that computes its slopes."""
    if op.curve is ops.Curve.SQUARED_RELU:
        return np.square(np.maximum(x, 0)), lambda: 2 * np.maximum(x, 0)
    if op.curve is ops.Curve.GELU:  # NumPy has no erf, and the usual approximation is within 5e-4
        op = ops.GELU
    opening = sigmoid(x * (op.slope + op.cubic * np.square(x) if op.cubic else op.slope))

    def rise() -> Array:
        inner = op.slope + 3 * op.cubic * np.square(x) if op.cubic else op.slope
        return np.asarray(opening * (1 - opening) * inner)

    return (opening, rise) if op.curve is ops.Curve.SIGMOID else (x * opening, lambda: opening + x * rise())


def select_outputs(op: ops.SelectOutputs, run: Run, x: Array) -> Applied:
    return Applied(
        [x[run.first_output :]], lambda gradient: [np.pad(gradient, ((run.first_output, 0), (0, 0)))]
    )


def rope(op: ops.Rope, run: Run, x: Array) -> Applied:
    frequencies = op.frequencies.floats() / floats_or(op.divisors_for(len(run.tokens)), 1)
    angles = np.arange(len(run.tokens), dtype=np.float32)[-len(x) :, None, None] * frequencies
    cos, sin = op.magnitude * np.cos(angles), op.magnitude * np.sin(angles)
    start, stop = op.offset, op.offset + 2 * op.pairs
    if op.pairing is ops.Pairing.ADJACENT:
        first, second = slice(start, stop, 2), slice(start + 1, stop, 2)
    else:
        first, second = slice(start, start + op.pairs), slice(start + op.pairs, stop)

    def rotate(rows: Array, sin: Array) -> list[Array]:
        heads = rows.reshape(len(rows), -1, op.head_size)
        a, b, rotated = heads[..., first], heads[..., second], heads.copy()
        rotated[..., first], rotated[..., second] = a * cos - b * sin, a * sin + b * cos
        return [rotated.reshape(rows.shape)]

    return Applied(rotate(x, sin), lambda gradient: rotate(gradient, -sin))


def combine(op: ops.Combine, run: Run, x: Array, gains: Array) -> Applied:
    parts = x.reshape(*gains.shape, -1)

    def backward(gradient: Array) -> list[Array]:
        return [(gains[:, :, None] * gradient[:, None]).reshape(x.shape), np.vecdot(parts, gradient[:, None])]

    return Applied([np.einsum("tuw,tu->tw", parts, gains)], backward)
