"""Convert between f32 and the float types that weights and the KV cache are stored in."""

from ggrt.cpu.isa import Isa
from ggrt.cpu.vector import F32, I16, I32, Type, Vec
from ggrt.formats.blocks import TensorType


def stored_as(float_type: TensorType) -> Type:
    return F32 if float_type is TensorType.F32 else I16


def widen(isa: Isa, float_type: TensorType, stored: Vec) -> Vec:
    if float_type is TensorType.BF16:
        return (stored.to(I32, signed=False) << 16).view(F32)
    return isa.widen_half(stored) if float_type is TensorType.F16 else stored


def narrow(isa: Isa, float_type: TensorType, values: Vec) -> Vec:
    if (
        float_type is TensorType.BF16
    ):  # to the nearest, with ties to even. That could carry a NaN into the sign
        bits = values.view(I32)
        return (bits + 0x7FFF + (bits >> 16 & 1) >> 16).where(values.equals(values), 0x7FC0).to(I16)
    return isa.narrow_half(values) if float_type is TensorType.F16 else values
