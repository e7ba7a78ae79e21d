"""Which type each matrix gets: what the user says, and for the rest what a named mix says."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from ggrt.errors import InputError, Notice, use
from ggrt.formats.blocks import TensorType
from ggrt.quantizing.mixes import (
    VALUES,
    WRITTEN_TYPES,
    Mix,
    Place,
    Traits,
    block_type,
    counts_matrices,
    embedding_type,
    fitting,
    head_type,
    needs_importance,
)

if TYPE_CHECKING:
    from ggrt.arch.hyperparameters import Hyperparameters
    from ggrt.quantizing.matrices import Matrix

Types: TypeAlias = dict["Matrix", TensorType]

_log = logging.getLogger("ggrt")


class TypeRule(NamedTuple):
    pattern: re.Pattern[str]
    type: TensorType

    def finds(self, matrix: "Matrix") -> bool:
        return any(map(self.pattern.search, [matrix.name, *(tensor.name for tensor in matrix.tensors)]))


@dataclass(frozen=True)
class Overrides:
    """The types that the user's flags set. The command line imports this, so it loads nothing heavy."""

    output_type: TensorType | None = None
    embedding_type: TensorType | None = None
    type_rules: tuple[TypeRule, ...] = ()  # the first that finds a matrix decides
    leave_output: bool = False

    def pinned(self, matrices: Sequence["Matrix"]) -> Types:
        """Return the types of the matrices that the user has decided on."""
        wanted = {matrix: kind for matrix in matrices if (kind := self._type_of(matrix))}
        for matrix, kind in wanted.items():
            if kind not in WRITTEN_TYPES and kind is not matrix.type:
                raise InputError(
                    f"{matrix.name} is {matrix.type.name}, and ggrt does not make {kind.name}",
                    f"choose one of {', '.join(each.name for each in WRITTEN_TYPES)}",
                )
        for rule in self.type_rules:
            if not (found := list(filter(rule.finds, matrices))):
                raise InputError(
                    f"the pattern {rule.pattern.pattern!r:.60} finds no matrix that can be quantized",
                    "correct it",
                    use("leave it out and list them with", dry_run=True),
                )
            if all(wanted[matrix] is not rule.type for matrix in found):
                _log.warning(
                    "the pattern %.60r changes nothing: other settings come first for all that it finds, "
                    "and make %s %s",
                    *(rule.pattern.pattern, found[0].name, wanted[found[0]].name),
                )
        return _fitted(wanted)

    def _type_of(self, matrix: "Matrix") -> TensorType | None:
        ruled = next((rule.type for rule in self.type_rules if rule.finds(matrix)), None)
        if matrix.kind == "per_layer_token_embd":
            return ruled or self.embedding_type
        if matrix.kind == "token_embd" and self.embedding_type:
            if matrix.makes_logits and (
                self.leave_output or self.output_type not in (None, self.embedding_type)
            ):
                raise InputError(
                    "this model's embedding is its output matrix too, and the flags give it two types",
                    "keep one of them",
                )
            return self.embedding_type
        if matrix.makes_logits and (self.output_type or self.leave_output):
            return self.output_type or matrix.type
        return ruled


def types_of_mix(
    mix: Mix, sizes: "Hyperparameters", matrices: Sequence["Matrix"], *, calibrated: bool, pure: bool = False
) -> Types:
    kv_heads = sizes.of_block(0).kv_heads
    group = kv_heads and sizes.heads // kv_heads
    model = Traits(sizes.architecture, sizes.stored_blocks, group, sizes.experts, calibrated)
    places = _places(mix, model, matrices)
    tied = any(matrix.makes_logits and matrix.is_embedding for matrix in matrices)

    def choose(matrix: "Matrix") -> TensorType:
        if pure:
            return mix.base
        if mix is Mix.MXFP4_MOE:
            return mix.base if matrix.experts > 1 else TensorType.Q8_0
        if matrix.makes_logits or (tied and matrix.is_embedding):
            return head_type(mix, model, matrix.columns)
        if matrix.is_embedding:
            return embedding_type(mix)
        return block_type(mix, model, matrix.kind, places[matrix]) if matrix in places else mix.base

    return _fitted({matrix: choose(matrix) for matrix in matrices})


def _places(mix: Mix, model: Traits, matrices: Sequence["Matrix"]) -> dict["Matrix", Place]:
    """Number the blocks' matrices as llama-quantize does. It counts some kinds, which a block may lack."""
    blocks = {matrix: matrix.block for matrix in matrices if matrix.block is not None}
    ordered = sorted(blocks, key=lambda matrix: (blocks[matrix], matrix.name))
    values = [matrix for matrix in ordered if matrix.kind in VALUES]
    places = {matrix: Place(block, model.blocks) for matrix, block in blocks.items()}
    places |= {matrix: Place(number, len(values)) for number, matrix in enumerate(values)}
    for kind in ("ffn_down", "ffn_gate", "ffn_up") if counts_matrices(mix, model) else ():
        alike = (matrix for matrix in ordered if matrix.kind.startswith(kind))
        places |= {matrix: Place(number, model.blocks) for number, matrix in enumerate(alike)}
    return places


def refuse_requantizing(types: Types) -> None:
    for matrix, chosen in types.items():
        if matrix.type.quantized and chosen is not matrix.type:
            raise InputError(
                f"{matrix.name} is {matrix.type.name} already, and {chosen.name} would add to that error",
                "start from an F16 or BF16 file",
                use("give", allow_requantize=True),
                use("keep it with", tensor_types=f"{matrix.kind}={matrix.type.name}"),
            )


def refuse_guessing(mix: Mix, types: Types, *, dry_run: bool) -> None:
    """Refuse, as llama-quantize does, the types that need importances. A dry run only warns of them."""
    for matrix, chosen in types.items():
        is_exempt = matrix.is_embedding or matrix.makes_logits or chosen is matrix.type
        if needs_importance(mix, chosen) and not is_exempt:
            cause = f"{matrix.name} would be {chosen.name}, which is too coarse without calibration"
            remedies = use("calibrate with", text=None), use("give an importance matrix with", imatrix=None)
            if not dry_run:
                raise InputError(cause, *remedies)
            _log.warning(Notice(f"{cause}, so a real run would be refused", *remedies))
            return


def _fitted(wanted: Types) -> Types:
    types = {matrix: fitting(kind, matrix.columns) for matrix, kind in wanted.items()}
    if changed := [matrix for matrix in wanted if types[matrix] is not wanted[matrix]]:
        first = changed[0]
        _log.warning(
            "the rows of %d matrices are not whole blocks of their type, so they get another: "
            "%s has rows of %d, and is %s instead of %s",
            *(len(changed), first.name, first.columns, types[first].name, wanted[first].name),
        )
    return types
