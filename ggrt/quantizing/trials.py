"""What each type would cost each matrix, in KL divergence, from encoding a sample of its rows."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from ggrt.cpu.decoding import decode_rows
from ggrt.formats.blocks import TensorType
from ggrt.graph.values import Weight
from ggrt.quantizing.calibration import Calibration
from ggrt.quantizing.encoders import encode
from ggrt.quantizing.gradients.sensitivity import INPUT_BLOCKS, Sensitivity
from ggrt.quantizing.importance import Importance
from ggrt.quantizing.matrices import Matrix, checked_rows
from ggrt.quantizing.measurements import Measurements
from ggrt.quantizing.workers import Workers

Candidates: TypeAlias = Mapping[Matrix, Sequence[TensorType]]
Damages: TypeAlias = dict[Matrix, dict[TensorType, float]]

# Every type is tried on the same rows, so the sample's luck does not favour one.
_ROWS, _LEAST_ROWS_OF_EXPERT = 128, 16
_REFERENCE = TensorType.Q4_0  # which is quick, and suits the most rows
_CANCELLED_IN_HEADS = 0.55  # as measured on SmolLM2, from 2 to 4 bits


class Trials:
    """The divergence that types would cost a model's matrices. Each is tried once, for all targets."""

    def __init__(
        self,
        model: Path,
        found: Measurements,
        given: Importance,
        workers: Workers,
        progress: Callable[[int, int], None],
        calibration: Calibration | None,
    ) -> None:
        self.importance = given.joined_by(found.sums)
        self._model, self._found, self._workers, self._progress = model, found, workers, progress
        self._left = dict.fromkeys(found.sums, 1.0)
        if calibration:
            heads = [
                each.weight for stage in calibration.stages.stages for each in stage.attending.projections
            ]
            for matrix, sums in found.sums.items():
                self._left[matrix] = left_by_calibration(sums) * left_by_heads(matrix, sums, heads)
        self._errors: Damages = {matrix: {} for matrix in found.sums}

    def tried(self, candidates: Candidates) -> Damages:
        def untried(matrix: Matrix) -> dict[TensorType, float]:
            kinds = [kind for kind in candidates[matrix] if kind not in self._errors[matrix]]
            sensitivity = self._found.sums[matrix]
            return damage_of(self._model, matrix, kinds, sensitivity, self.importance) if kinds else {}

        done, total = 0, sum(matrix.size(matrix.type) for matrix in candidates)
        for matrix, errors in zip(candidates, self._workers.map(untried, candidates), strict=True):
            self._errors[matrix] |= errors
            self._progress(done := done + matrix.size(matrix.type), total)
        return {
            matrix: {kind: self._divergence(matrix, kind, self._errors[matrix][kind]) for kind in kinds}
            for matrix, kinds in candidates.items()
        }

    def guessed(self, candidates: Candidates) -> Damages:
        """Try one type for each matrix, and take every further bit to quarter the squared error."""
        # A matrix that cannot change to that type has only a few others, so they are all tried.
        first = {
            matrix: [_REFERENCE] if _REFERENCE in kinds and matrix.type is not _REFERENCE else kinds
            for matrix, kinds in candidates.items()
        }
        known = self.tried(first)

        def guess(matrix: Matrix, kind: TensorType) -> float:
            if kind in known[matrix]:
                return known[matrix][kind]
            more_bits = 8 * (matrix.size(kind) - matrix.size(_REFERENCE)) / matrix.weights
            errors = 0 if kind is matrix.type else self._errors[matrix][_REFERENCE] / 4**more_bits
            return self._divergence(matrix, kind, errors)

        return {matrix: {kind: guess(matrix, kind) for kind in kinds} for matrix, kinds in candidates.items()}

    def _divergence(self, matrix: Matrix, kind: TensorType, of_weights: float) -> float:
        """Add up the cost of a matrix's rounded weights and of its rounded input, for each scored token."""
        sensitivity, of_input = self._found.sums[matrix], 0.0
        if kind.block_size in INPUT_BLOCKS:
            of_input = float(sensitivity.rounding[INPUT_BLOCKS.index(kind.block_size)]) / 2
        return (self._left[matrix] * of_weights + of_input) / self._found.subject.scored_tokens


def left_by_calibration(sensitivity: Sensitivity) -> float:
    """Estimate the share of plain rounding's damage that calibrated rounding leaves.

    It cancels errors along the input's main directions. The root is a fit to the matrices of SmolLM2.
    """
    diffuse, whole = sensitivity.diffuse.tolist()
    return math.sqrt(diffuse / whole) if whole else 1.0


def left_by_heads(matrix: Matrix, sensitivity: Sensitivity, heads: Sequence[Weight]) -> float:
    """Estimate the share of that damage that is left when errors also pass between the rows of `heads`."""
    rows = sensitivity.rows[0]
    among = sum(rows[matrix.top_of(each) :][: each.rows].sum() for each in heads if each.name == matrix.name)
    return 1 - _CANCELLED_IN_HEADS * float(among / rows.sum()) if among else 1.0


def damage_of(
    model: Path, matrix: Matrix, types: list[TensorType], sensitivity: Sensitivity, importance: Importance
) -> dict[TensorType, float]:
    """Estimate the KL divergence that plainly rounding a matrix's weights to each type would cost.

    A weight's sensitivity is taken as its row's, shared among the columns as the whole expert's is.

    Every expert is tried. One can have nearly all the sensitivity, in a column that even the coarsest type
    gets right, and then it is the others that do the damage.
    """
    damage = dict.fromkeys(types, 0.0)
    count = max(_LEAST_ROWS_OF_EXPERT, _ROWS // matrix.experts)
    for expert in np.flatnonzero(sensitivity.rows.any(axis=1)).tolist():
        tensor, top = matrix.locate(expert)
        rows, shares = _sample(sensitivity.rows[expert].astype(np.float64), count)
        values = checked_rows(model, tensor, top + rows, min(types, key=matrix.size))
        for kind in types:
            if kind is not matrix.type:
                data = encode(values, kind, importance.of(matrix, expert)).data
                errors = decode_rows(data, kind, matrix.columns, np.arange(count)) - values
                damage[kind] += float(shares @ np.square(errors) @ sensitivity.columns[expert]) / 2
    for tensor in matrix.tensors:
        tensor.release_pages()
    return damage


def _sample(weights: NDArray[np.float64], count: int) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """Sample `count` indices, and return them with the share of the total weight that each stands for.

    They lie at even steps through the running total of the weights' roots, so that no few take them all.
    """
    roots = np.sqrt(weights)
    totals = np.cumsum(roots)
    drawn = np.asarray(np.searchsorted(totals, (np.arange(count) + 0.5) / count * totals[-1]))
    return drawn, roots[drawn] / roots[drawn].sum()
