"""llama-quantize's type names, and the type that each one gives to each matrix. This imports no NumPy."""

from enum import Enum
from typing import NamedTuple

from ggrt.formats.blocks import TensorType as Type


class Mix(Enum):
    """A mix of types, such as Q4_K_M.

    Each has its `general.file_type`, and the type of most of its matrices.
    """

    Q2_K = 10, Type.Q2_K
    Q3_K_S = 11, Type.Q3_K
    Q3_K_M = 12, Type.Q3_K
    Q3_K_L = 13, Type.Q3_K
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


WRITTEN_TYPES = tuple(dict.fromkeys(mix.base for mix in Mix))

# The matrices that make attention's values, whatever else they make.
VALUES = "attn_v", "attn_qkv", "attn_qkv_gate", "attn_kv_b"

_IQ4 = Mix.IQ4_NL, Mix.IQ4_XS
_IN_SMALL_BLOCKS = {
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
    def favoured(self) -> bool:
        """Whether it gets more bits: the first and last eighths do, and every third in between."""
        number, total = self
        return self.in_first(8) or number >= 7 * total // 8 or (number - total // 8) % 3 == 2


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


def fitting(wanted: Type, columns: int) -> Type:
    """Return `wanted`, or its fallback if rows of `columns` are not whole blocks of it."""
    choices = wanted, _IN_SMALL_BLOCKS.get(wanted, wanted), Type.F16
    return next(choice for choice in choices if columns % choice.block_size == 0)


def head_type(mix: Mix, model: Traits) -> Type:
    """Return the type of the matrix that makes the logits, which may be the embedding."""
    if not mix.base.quantized:
        return mix.base
    return Type.Q8_0 if model.falcon or mix is Mix.Q8_0 else Type.Q6_K


def block_type(mix: Mix, model: Traits, kind: str, place: Place) -> Type:
    """Return the type of a block's matrix. `kind` is a name such as `attn_v` or `ffn_down_exps`."""
    if not mix.base.quantized:
        return mix.base
    if model.experts == 8 and kind in ("attn_k", *VALUES):
        return Type.Q8_0
    if kind in VALUES:
        chosen = _values(mix, model, place)
        is_70b = model.architecture in ("llama", "qwen2") and model.blocks == 80
        is_70b &= model.architecture == "qwen2" or model.queries_per_key > 1
        return Type.Q5_K if is_70b and chosen in (Type.Q3_K, Type.Q4_K) else chosen
    if kind.startswith("ffn_down"):
        return _down(mix, model, place)
    return _attention_output(mix, model) if kind == "attn_output" else mix.base


def _values(mix: Mix, model: Traits, place: Place) -> Type:
    grouped = model.queries_per_key >= 4
    match mix:
        case Mix.Q2_K:
            return Type.Q4_K if grouped else Type.Q3_K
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
        raised = Mix.Q2_K, Mix.Q3_K_S, Mix.Q3_K_M, Mix.Q4_K_S, Mix.Q4_K_M, *_IQ4
        return Type.Q5_K if mix in raised else mix.base
    return {Mix.Q2_K: Type.Q3_K, Mix.Q3_K_M: Type.Q4_K, Mix.Q3_K_L: Type.Q5_K}.get(mix, mix.base)
