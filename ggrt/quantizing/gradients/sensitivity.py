"""The squared gradients of a matrix, summed along each axis. The whole would be as large as the model."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ggrt.quantizing.matrices import Matrix

# llama.cpp rounds a product's input to int8, with a scale for each run as long as the weights' blocks.
INPUT_BLOCKS = 32, 256


class Sensitivity(NamedTuple):
    rows: NDArray[np.float32]  # (experts, rows)
    columns: NDArray[np.float32]  # (experts, columns)
    rounding: NDArray[np.float32]  # for each of INPUT_BLOCKS: the input's squared gradient times its error
    diffuse: NDArray[np.float32]  # sensitivity outside the input's main directions, and in all


Sensitivities: TypeAlias = dict[Matrix, Sensitivity]


def no_sensitivities(matrices: Sequence[Matrix]) -> Sensitivities:
    def zeros(*shape: int) -> NDArray[np.float32]:
        return np.zeros(shape, np.float32)

    return {
        m: Sensitivity(
            zeros(m.experts, m.rows), zeros(m.experts, m.columns), zeros(len(INPUT_BLOCKS)), zeros(2)
        )
        for m in matrices
    }
