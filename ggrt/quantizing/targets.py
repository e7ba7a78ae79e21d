"""Choose the types that lose least within a target size."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from ggrt.errors import InputError, use
from ggrt.evaluate.summary import MIX_KEY, Size
from ggrt.formats.blocks import TensorType
from ggrt.graph.graph import Graph
from ggrt.quantizing import budget
from ggrt.quantizing.choosing import Types
from ggrt.quantizing.matrices import Matrix
from ggrt.quantizing.mixes import WRITTEN_TYPES, Mix, fitting
from ggrt.quantizing.recipe import Recipe
from ggrt.quantizing.request import Target
from ggrt.quantizing.trials import Candidates, Damages, Trials

_NEAR_ENOUGH = 0.99
_BITS_WORTH_TRYING = 1.1  # on either side of a guess
# A type that looks weights up in a grid runs more slowly, so it must do this much better than a plain one.
_GRID_HANDICAP = 1.05

_log = logging.getLogger("ggrt")


def candidates_of(
    graph: Graph,
    matrices: Sequence[Matrix],
    pinned: Types,
    head_bits: int | None = None,
    *,
    requantize: bool = False,
) -> Candidates:
    """List each matrix's possible types: the user's choice, or else its own and any smaller that fits."""
    measured = {weight.name for weight in graph.weights}

    def own(matrix: Matrix) -> list[TensorType]:
        if matrix in pinned:
            if head_bits and matrix.makes_logits:
                raise InputError(
                    f"--head-bits and another flag both decide {matrix.name}", "keep one of them"
                )
            return [pinned[matrix]]
        kinds = [matrix.type]
        if requantize or not matrix.type.quantized:
            whole = (kind for kind in WRITTEN_TYPES if matrix.columns % kind.block_size == 0)
            kinds += [kind for kind in whole if matrix.size(kind) < matrix.size(matrix.type)]
        if matrix.name not in measured:  # another program may yet draft with it, or want its logits
            usual = fitting(TensorType.Q4_K, matrix.columns)
            return [usual if usual in kinds else matrix.type]
        return _with_bits(head_bits, matrix, kinds) if head_bits and matrix.makes_logits else kinds

    if not requantize and all(matrix.type.quantized for matrix in matrices):
        raise InputError(
            "this model is quantized already",
            "start from an F16 or BF16 file",
            use("give", allow_requantize=True),
        )
    return {matrix: own(matrix) for matrix in matrices}


class Allowance:
    """The bytes that a target leaves for the matrices. Making one refuses a target that is out of reach."""

    def __init__(self, target: Target, template: Recipe, candidates: Candidates) -> None:
        """`template` has all of the recipe but its types."""
        source = template.source
        smallest = {matrix: min(kinds, key=matrix.size) for matrix, kinds in candidates.items()}
        keys = {MIX_KEY: "measured", **template.keys}
        self._smallest, self._candidates = (
            replace(template, types=smallest, file_type=0, keys=keys),
            candidates,
        )
        self._of_file = target.bits is None
        parameters, file_size = Size.of(source.tensors.values()).parameters, self._smallest.layout.size
        least = file_size if self._of_file else sum(change.result.size for change in self._smallest.changes)
        self._total = (target.size or 0) if target.bits is None else int(target.bits * parameters / 8)
        if self._total < least:
            size, bits = -(-least >> 20), -(-800 * least // parameters) / 100
            raise InputError(
                "the smallest types that this model's rows and your settings allow take more than that",
                use("give", size=f"{size}MiB or more")
                if self._of_file
                else use("give", bpw=f"{bits} or more"),
            )
        self._fixed = least - self._sum(smallest)
        largest = {matrix: max(kinds, key=matrix.size) for matrix, kinds in candidates.items()}
        self.file_size = file_size - least + min(self._total, self._fixed + self._sum(largest))  # at most

    def spend(self, trials: Trials) -> tuple[Recipe, float]:
        """Choose the types, and return the recipe with the KL divergence that the measurements predict.

        A first choice, from guesses, tells which types are worth trying for each matrix.
        """
        guesses = self._best(trials.guessed(self._candidates))
        damages = trials.tried(
            {matrix: _near(guesses[matrix], matrix, kinds) for matrix, kinds in self._candidates.items()}
        )
        types = self._best(damages)
        if (share := (self._fixed + self._sum(types)) / self._total) < _NEAR_ENOUGH:
            _log.warning("this takes only %.1f%% of the target: no better type fits in the rest", 100 * share)
        file_type = _nearest_name(types).file_type
        recipe = replace(self._smallest, types=types, file_type=file_type, importance=trials.importance)
        return recipe, sum(damages[matrix][kind] for matrix, kind in types.items())

    def _best(self, damages: Damages) -> Types:
        options = {
            matrix: [
                budget.Option(
                    self._size(matrix, kind), damage * (_GRID_HANDICAP if _has_grid(kind) else 1), kind
                )
                for kind, damage in each.items()
            ]
            for matrix, each in damages.items()
        }
        chosen = budget.spend(options, self._total - self._fixed)
        return {matrix: option.label for matrix, option in chosen.items()}

    def _sum(self, types: Types) -> int:
        return sum(self._size(matrix, kind) for matrix, kind in types.items())

    def _size(self, matrix: Matrix, kind: TensorType) -> int:
        size, parts = matrix.size(kind), len(matrix.tensors)
        return parts * self._smallest.layout.padded(size // parts) if self._of_file else size


def _has_grid(kind: TensorType) -> bool:
    return kind.name.startswith(("IQ1", "IQ2", "IQ3"))


def _near(guess: TensorType, matrix: Matrix, kinds: Sequence[TensorType]) -> list[TensorType]:
    """Keep the types of about the size of `guess`, and however far off they are, the next on either side."""
    size, reach = matrix.size(guess), _BITS_WORTH_TRYING * matrix.weights / 8
    least = min(size - reach, max((each for each in map(matrix.size, kinds) if each < size), default=size))
    most = max(size + reach, min((each for each in map(matrix.size, kinds) if each > size), default=size))
    return [kind for kind in kinds if least <= matrix.size(kind) <= most]


def _with_bits(bits: int, matrix: Matrix, kinds: list[TensorType]) -> list[TensorType]:
    """Keep the types with that number of bits in their names, or failing that the next higher."""
    spent = {kind: int(re.findall(r"\d+", kind.name)[0]) for kind in kinds}
    nearest = min((each for each in spent.values() if each >= bits), default=spent[matrix.type])
    if nearest != bits:
        _log.warning(
            "%s is %s in rows of %d, and can get no type of %d bits, so it gets %d",
            *(matrix.name, matrix.type.name, matrix.columns, bits, nearest),
        )
    return [kind for kind in kinds if spent[kind] == nearest]


def _nearest_name(types: Types) -> Mix:
    """Choose the mix to label the file with: the usual one for the type of most of its weights."""
    weights: Counter[TensorType] = Counter()
    for matrix, kind in types.items():
        weights[kind] += matrix.weights
    return max((Mix.Q3_K, Mix.Q4_K, Mix.Q5_K, *Mix), key=lambda mix: weights[mix.base])
