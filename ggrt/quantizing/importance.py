"""From an imatrix, or from sensitivities, to the weight that each column's error gets."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ggrt.calibration.merging import fitted_to
from ggrt.calibration.sketches import sketch_of, warn_of_provenance
from ggrt.errors import InputError
from ggrt.formats.imatrix import base_name, read_imatrix
from ggrt.formats.metadata import MetadataValue
from ggrt.quantizing.gradients.sensitivity import Sensitivities
from ggrt.quantizing.matrices import Matrix
from ggrt.runtime.header import Header

KEY_PREFIX = "quantize.imatrix."
# An expert's own sums are joined by this many tokens' worth of what is usual among its fellows.
PRIOR_TOKENS = 8
PRIOR_SHARE = 0.02  # the same for sensitivities, which count no tokens: of a mean expert's data


class Importance(NamedTuple):
    columns: Mapping[str, NDArray[np.float32]]  # (experts, columns), by a matrix's name. Some have none.
    keys: Mapping[str, MetadataValue]  # which tell, in the quantized file, where this came from

    @classmethod
    def read(cls, path: Path, model: Header, matrices: Sequence[Matrix]) -> Self:
        imatrix = fitted_to(path, read_imatrix(path), model.graph)
        matrices = [matrix for matrix in matrices if matrix.runs]
        _check_depth(path, set(imatrix.entries), matrices)
        warn_of_provenance(path, imatrix, sketch_of(model.file) if imatrix.models else None)
        columns = {
            matrix.name: _smoothed(matrix, entry.sums, entry.counts, PRIOR_TOKENS)
            for matrix in matrices
            if (entry := imatrix.entries.get(matrix.name)) and entry.counts.any() and entry.sums.any()
        }
        if lacking := [m.name for m in matrices if m.block is not None and m.name not in columns]:
            logging.getLogger("ggrt").warning(
                "%s has no data for %d matrices, such as %s, so all their columns count alike",
                *(path, len(lacking), lacking[0]),
            )
        keys: dict[str, MetadataValue] = {"file": path.name}
        if imatrix.datasets:
            keys["dataset"] = base_name(imatrix.datasets[0])
        keys |= {"entries_count": len(imatrix.entries), "chunks_count": imatrix.chunk_count}
        return cls(columns, {KEY_PREFIX + key: value for key, value in keys.items()})

    def joined_by(self, sums: Sensitivities) -> Self:
        """Average the imatrix with measured sensitivities.

        An imatrix only approximates them, but it may have seen more text, so it gets half the weight.
        """
        columns = dict(self.columns)
        for matrix, found in sums.items():
            if found.columns.any():
                measured = _smoothed(
                    matrix, found.columns.astype(np.float64), np.ones(matrix.experts), PRIOR_SHARE
                )
                given = columns.get(matrix.name, measured)
                level = measured.mean(axis=1, keepdims=True) / given.mean(axis=1, keepdims=True)
                columns[matrix.name] = (measured + level * given) / 2
        return self._replace(columns=columns)

    def of(self, matrix: Matrix, expert: int) -> NDArray[np.float32] | None:
        return self.columns[matrix.name][expert] if matrix.name in self.columns else None


UNIFORM = Importance({}, {})


def _check_depth(path: Path, names: set[str], matrices: Sequence[Matrix]) -> None:
    """Refuse an imatrix that lacks the last block. A shallower model's can have all the right widths."""
    last = [matrix.name for matrix in matrices if matrix.block is not None][-1]
    if not any(name.startswith(last.rsplit(".", 2)[0] + ".") for name in names):
        raise InputError(
            f"{path}: the imatrix has nothing for {last} or the rest of that block",
            "use one that was made from this model",
        )


def _smoothed(
    matrix: Matrix, sums: NDArray[np.float64], counts: NDArray[np.float64], prior: float
) -> NDArray[np.float32]:
    """Turn sums into importances with a mean of 1, pulling each expert's towards the average.

    Experts that read the block's hidden state see much the same columns stand out, so one that saw few tokens
    or none borrows from the others. An expert's inner columns are its own, and only their level is.
    """
    importance = sums.sum(axis=0, keepdims=True) / counts.sum()
    if len(counts) > 1:
        usual = importance.mean() if matrix.kind.startswith("ffn_down") else importance
        importance = (sums + prior * usual) / (counts[:, None] + prior)
    scaled: NDArray[np.float32] = (importance / importance.mean()).astype(np.float32)
    return scaled.reshape(matrix.experts, -1)  # an imatrix has the heads of MLA's matrices in one row
