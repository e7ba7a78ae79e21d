"""What an op's rule is given, and what it returns."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ggrt.graph.values import Weight
from ggrt.quantizing.gradients.sensitivity import Sensitivities
from ggrt.quantizing.workers import Workers

Array: TypeAlias = NDArray[Any]

# Of an exponent. What lies below changes no sum, and would breed denormals, which are very slow.
NEGLIGIBLE = -40


class Run(NamedTuple):
    """One sample on its way through the model."""

    tokens: NDArray[np.int32]
    first_output: int
    workers: Workers
    found: Sensitivities  # the backward pass adds to these
    flips: np.random.Generator | None = None  # draws what changes of experts cost. None is the true gradient.


class Applied(NamedTuple):
    outputs: Sequence[Array]
    # From the gradient of the last output to those of the first inputs. It must not change its argument.
    backward: Callable[[Array], Sequence[Array]]


def floats_or(weight: Weight | None, default: float) -> Array | float:
    return weight.floats() if weight else default


def sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-np.clip(x, NEGLIGIBLE, -NEGLIGIBLE))))


def softmax(scores: Array, sink: float = -np.inf) -> Array:
    """Take the softmax of each row, in place. A sink is one more score, which gets no column."""
    top = np.maximum(scores.max(axis=1, keepdims=True), sink)
    scores -= top
    counts = scores > NEGLIGIBLE
    np.exp(np.maximum(scores, NEGLIGIBLE, out=scores), out=scores)
    scores *= counts
    scores /= scores.sum(axis=1, keepdims=True) + np.exp(sink - top)
    return scores


def through_softmax(probabilities: Array, gradient: Array) -> Array:
    result: Array = gradient - np.vecdot(probabilities, gradient)[:, None]
    result *= probabilities
    return result
