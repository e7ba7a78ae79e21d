"""llama-quantize's type names, and the type that each one gives to each matrix. This imports no NumPy."""

from enum import Enum
from typing import NamedTuple

from ggrt.formats.blocks import TensorType as Type


class Mix(Enum):
    """A mix of types, such as Q4_K_M.

    Each has its `general.file_type`, and the type of most of its matrices.
    """

    IQ1_S = 24, Type.IQ1_S
    IQ1_M = 31, Type.IQ1_M
    IQ2_XXS = 19, Type.IQ2_XXS
    IQ2_XS = 20, Type.IQ2_XS
    IQ2_S = 28, Type.IQ2_XS
    IQ2_M = 29, Type.IQ2_S
    Q2_K = 10, Type.Q2_K
    Q2_K_S = 21, Type.Q2_K
    IQ3_XXS = 23, Type.IQ3_XXS
    IQ3_S = 26, Type.IQ3_S
    IQ3_XS = 22, Type.IQ3_S
    IQ3_M = 27, Type.IQ3_S
    Q3_K_S = 11, Type.Q3_K
    Q3_K_M = 12, Type.Q3_K
    Q3_K_L = 13, Type.Q3_K
    MXFP4_MOE = 38, Type.MXFP4
    IQ4_XS = 30, Type.IQ4_XS
    IQ4_NL = 25, Type.IQ4_NL
    Q4_0 = 2, Type.Q4_0
    Q4_1 = 3, Type.Q4_1
    Q4_K_S = 14, Type.Q4_K
    Q4_K_M = 15, Type.Q4_K
    Q5_0 = 8, Type.Q5_0
    Q5_1 = 9, Type.Q5_1
    Q5_K_S = 16, Type.Q5_K
    Q5_K_M = 17, Type.Q5_K
    Q6_K = 18, Type.Q6_K
    Q8_0 = 7, Type.Q8_0
    F16 = 1, Type.F16
    BF16 = 32, Type.BF16
    F32 = 0, Type.F32
    # Aliases
    Q3_K = Q3_K_M
    Q4_K = Q4_K_M
    Q5_K = Q5_K_M

    def __init__(self, file_type: int, base: Type) -> None:
        self.file_type = file_type
        self.base = base

    @property
    def needs_importance(self) -> bool:
        """Whether some of its types do, in a model whose rows suit them."""
        return self is Mix.IQ3_XS or needs_importance(self, self.base)


WRITTEN_TYPES = tuple(dict.fromkeys(mix.base for mix in Mix))

# The matrices that make attention's values, whatever else they make.
VALUES = "attn_v", "attn_qkv", "attn_qkv_gate", "attn_kv_b"

_IQ4 = Mix.IQ4_NL, Mix.IQ4_XS
_IQ3 = Mix.IQ3_XXS, Mix.IQ3_XS, Mix.IQ3_S, Mix.IQ3_M
# The mixes below three bits follow rules of their own. Each has a type for the matrices that need more.
_RAISED = {
    **dict.fromkeys((Mix.IQ1_S, Mix.IQ1_M, Mix.IQ2_XXS, Mix.IQ2_XS), Type.Q2_K),
    **dict.fromkeys((Mix.IQ2_S, Mix.IQ2_M), Type.IQ3_S),
}
_NEED_IMPORTANCE = Type.IQ1_S, Type.IQ1_M, Type.IQ2_XXS, Type.IQ2_XS, Type.IQ2_S, Type.IQ3_XXS
_IN_SMALL_BLOCKS = {
    **dict.fromkeys((*_NEED_IMPORTANCE, Type.IQ3_S), Type.IQ4_NL),
    Type.Q2_K: Type.Q4_0,
    Type.Q3_K: Type.Q4_0,
    Type.IQ4_XS: Type.IQ4_NL,
    Type.Q4_K: Type.Q5_0,
    Type.Q5_K: Type.Q5_1,
    Type.Q6_K: Type.Q8_0,
}


class Place(NamedTuple):
    """Where a matrix comes among those of its kind. In most models that is its block."""

    number: int
    total: int

    def in_first(self, part: int) -> bool:
        return self.number < self.total // part

    @property
    def outer(self) -> bool:
        """Whether it is in the first or the last eighth."""
        return self.in_first(8) or self.number >= 7 * self.total // 8

    @property
    def favoured(self) -> bool:
        """Whether it gets more bits: the outer ones do, and every third in between."""
        return self.outer or (self.number - self.total // 8) % 3 == 2


class Traits(NamedTuple):
    """All that a mix asks about a model."""

    architecture: str
    blocks: int
    queries_per_key: int
    experts: int
    calibrated: bool  # whether there is an imatrix

    @property
    def falcon(self) -> bool:
        return self.architecture == "falcon"


def counts_matrices(mix: Mix, model: Traits) -> bool:
    """Say whether a feed-forward matrix's place is its number among its kind, rather than its block."""
    return model.experts <= 1 or mix in _RAISED


def fitting(wanted: Type, columns: int) -> Type:
    """Return `wanted`, or its fallback if rows of `columns` are not whole blocks of it."""
    choices = wanted, _IN_SMALL_BLOCKS.get(wanted, wanted), Type.F16
    return next(choice for choice in choices if columns % choice.block_size == 0)


def head_type(mix: Mix, model: Traits, columns: int) -> Type:
    """Return the type of the matrix that makes the logits, which may be the embedding."""
    if not mix.base.quantized:
        return mix.base
    if model.falcon or mix is Mix.Q8_0 or columns % mix.base.block_size:
        return Type.Q8_0
    return Type.Q5_K if mix in _RAISED or mix is Mix.IQ3_XXS else Type.Q6_K


def embedding_type(mix: Mix) -> Type:
    """Return the type of an embedding that does not make the logits."""
    return Type.IQ3_S if mix is Mix.IQ3_XXS else _RAISED.get(mix, mix.base)


def needs_importance(mix: Mix, chosen: Type) -> bool:
    """Say whether a type ruins a block's matrix unless an imatrix or a calibration text guides it."""
    return chosen in _NEED_IMPORTANCE or (mix is Mix.Q2_K_S and chosen is Type.Q2_K)


def block_type(mix: Mix, model: Traits, kind: str, place: Place) -> Type:
    """Return the type of a block's matrix. `kind` is a name such as `attn_v` or `ffn_down_exps`."""
    if not mix.base.quantized:
        return mix.base
    if mix in _RAISED:
        return _below_three_bits(mix, model, kind, place)
    if model.experts == 8 and kind in ("attn_k", *VALUES):
        return Type.Q8_0
    if kind in VALUES:
        chosen = _values(mix, model, place)
        is_70b = model.architecture in ("llama", "qwen2") and model.blocks == 80
        is_70b &= model.architecture == "qwen2" or model.queries_per_key > 1
        return Type.Q5_K if is_70b and chosen in (Type.Q3_K, Type.Q4_K) else chosen
    if kind.startswith("ffn_down"):
        return _down(mix, model, place)
    if kind in ("attn_q", "attn_k"):
        return {Mix.IQ3_XS: Type.IQ3_XXS, Mix.IQ3_XXS: Type.IQ2_S}.get(mix, mix.base)
    if kind.startswith(("ffn_gate", "ffn_up")) and mix is Mix.IQ3_XS and not place.outer:
        return Type.IQ3_XXS
    return _attention_output(mix, model) if kind == "attn_output" else mix.base


def _below_three_bits(mix: Mix, model: Traits, kind: str, place: Place) -> Type:
    if kind in VALUES:
        return Type.Q4_K if model.queries_per_key >= 4 or model.experts >= 4 else _RAISED[mix]
    if kind.startswith("ffn_down") and place.in_first(8):
        return _RAISED[mix]
    if model.experts == 8 and kind in ("attn_k", "attn_output"):
        return Type.Q4_K if kind == "attn_k" else Type.Q5_K
    if kind == "attn_output" and mix in (Mix.IQ1_S, Mix.IQ1_M):
        return Type.IQ2_XXS
    if kind == "attn_output" and mix in (Mix.IQ2_S, Mix.IQ2_M):
        return Type.IQ3_S
    return mix.base


def _values(mix: Mix, model: Traits, place: Place) -> Type:
    grouped = model.queries_per_key >= 4
    match mix:
        case Mix.Q2_K:
            return Type.Q4_K if grouped else Type.Q3_K
        case Mix.Q2_K_S | Mix.IQ3_XXS | Mix.IQ3_XS | Mix.IQ3_S if grouped:
            return Type.Q4_K
        case Mix.IQ3_XXS if not model.calibrated:
            return Type.IQ3_S
        case Mix.IQ3_M:
            return Type.Q4_K
        case Mix.Q3_K_M:
            return Type.Q5_K if place.number < 2 else Type.Q4_K
        case Mix.Q3_K_L:
            return Type.Q5_K
        case Mix.Q4_K_S if place.number < 4:
            return Type.Q5_K
        case Mix.Q4_K_M | Mix.Q5_K_M if place.favoured:
            return Type.Q6_K
        case Mix.IQ4_NL | Mix.IQ4_XS if grouped:
            return Type.Q5_K
    return mix.base


def _down(mix: Mix, model: Traits, place: Place) -> Type:
    early, favoured = place.in_first(8), place.favoured
    match mix:
        case Mix.Q2_K:
            return Type.Q3_K
        case Mix.Q2_K_S | Mix.IQ3_M if early:
            return Type.Q4_K
        case Mix.IQ3_XXS if not model.calibrated:
            return Type.Q4_K if early else Type.Q3_K
        case Mix.IQ3_M if favoured and model.experts == 8:
            return Type.Q4_K
        case Mix.Q3_K_M if place.in_first(16):
            return Type.Q5_K
        case Mix.Q3_K_M if favoured or not model.falcon:
            return Type.Q4_K
        case Mix.Q3_K_L:
            return Type.Q4_K if model.falcon else Type.Q5_K
        case Mix.Q4_K_S if early and not model.falcon:
            return Type.Q5_K
        case Mix.Q4_K_M if favoured and model.falcon:
            return Type.Q6_K if place.in_first(16) else Type.Q5_K
        case Mix.Q4_K_M | Mix.Q5_K_M if favoured:
            return Type.Q6_K
        case Mix.IQ4_NL | Mix.IQ4_XS if early and not model.calibrated:
            return Type.Q5_K
        case Mix.Q4_0 | Mix.Q5_0 if early and model.calibrated:
            return Type.Q4_1 if mix is Mix.Q4_0 else Type.Q5_1
    return mix.base


def _attention_output(mix: Mix, model: Traits) -> Type:
    if model.falcon:
        return Type.Q4_K if mix is Mix.Q3_K_L else mix.base
    if model.experts == 8:
        raised = Mix.Q2_K, Mix.Q3_K_S, Mix.Q3_K_M, Mix.Q4_K_S, Mix.Q4_K_M, *_IQ3, *_IQ4
        return Type.Q5_K if mix in raised else mix.base
    return {
        Mix.Q2_K: Type.Q3_K,
        Mix.IQ3_XXS: Type.IQ3_S,
        Mix.IQ3_M: Type.Q4_K,
        Mix.Q3_K_M: Type.Q4_K,
        Mix.Q3_K_L: Type.Q5_K,
    }.get(mix, mix.base)
