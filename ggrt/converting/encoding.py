"""Which type each tensor gets, and its bytes in that type."""

import math
from collections.abc import Sequence
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from ggrt.converting.model import ModelSpec
from ggrt.converting.plan import PlannedTensor
from ggrt.errors import ModelError
from ggrt.formats.blocks import TensorType

# Each with its `general.file_type`.
OUTPUT_TYPES = {
    TensorType.F32: gguf.LlamaFileType.ALL_F32,
    TensorType.F16: gguf.LlamaFileType.MOSTLY_F16,
    TensorType.BF16: gguf.LlamaFileType.MOSTLY_BF16,
    TensorType.Q8_0: gguf.LlamaFileType.MOSTLY_Q8_0,
    TensorType.Q4_0: gguf.LlamaFileType.MOSTLY_Q4_0,
}
_ALWAYS_F32 = (
    "position_embd",
    "token_types",
    "ffn_gate_inp",
    "ffn_gate_inp_shexp",
    "ssm_conv1d",
    "ssm_norm",
    "conv",
)
_WEIGHTS_AT_ONCE = 1 << 16  # so that the temporaries stay in the processor's cache


def choose_types(model: ModelSpec, tensors: Sequence[PlannedTensor], wanted: TensorType) -> list[TensorType]:
    tied = all(tensor.name != "output.weight" for tensor in tensors)
    # Gemma 4's second table goes with its first.
    logits = ("token_embd.weight", "per_layer_token_embd.weight") if tied else ("output.weight",)
    return [_choose_type(model, tensor, wanted, makes_logits=tensor.name in logits) for tensor in tensors]


def keeps_f16(architecture: str, name: str, *, makes_logits: bool) -> bool:
    """Say whether a quantized conversion spares a matrix.

    GPT-2's tied embedding quantizes badly, and llama-quantize leaves Gemma 4's projection as it is.
    """
    tied_in_gpt2 = architecture == "gpt2" and name == "token_embd.weight" and makes_logits
    return tied_in_gpt2 or name == "per_layer_model_proj.weight"


def _choose_type(
    model: ModelSpec, tensor: PlannedTensor, wanted: TensorType, *, makes_logits: bool
) -> TensorType:
    """Choose a type by llama-quantize's rules: what is small or sensitive stays F32, or gets more bits."""
    if tensor.mxfp4:
        return TensorType.MXFP4
    *_, name, kind = tensor.name.split(".")
    if math.prod(tensor.shape[:-1]) == 1 or kind != "weight" or name in _ALWAYS_F32:
        return TensorType.F32
    if wanted.quantized and keeps_f16(model.architecture, tensor.name, makes_logits=makes_logits):
        return TensorType.F16
    choices = [wanted]
    if wanted is TensorType.Q4_0:
        if makes_logits and model.architecture != "falcon":
            choices = [TensorType.Q6_K, TensorType.Q8_0]
        elif makes_logits or (model.sizes.experts == 8 and name in ("attn_k", "attn_v")):
            choices = [TensorType.Q8_0]
    return next((choice for choice in choices if tensor.shape[-1] % choice.block_size == 0), TensorType.F16)


def encode(tensor: PlannedTensor, tensor_type: TensorType, label: str) -> NDArray[np.uint8]:
    """Encode a tensor as (pieces, rows, bytes). Only one piece at a time is in memory as floats."""
    columns = tensor.shape[-1]
    rows = math.prod(tensor.shape[:-1]) // len(tensor.pieces)
    encoded = np.empty((len(tensor.pieces), rows, tensor_type.row_bytes(columns)), np.uint8)
    for load, piece in zip(tensor.pieces, encoded, strict=True):
        if tensor.mxfp4:
            piece[:] = load()
        else:
            _encode_rows(load().reshape(rows, columns), tensor_type, label, piece)
    return encoded


def _encode_rows(rows: NDArray[Any], tensor_type: TensorType, label: str, encoded: NDArray[np.uint8]) -> None:
    step = max(1, _WEIGHTS_AT_ONCE // rows.shape[1])
    for start in range(0, len(rows), step):
        floats = rows[start : start + step].astype(np.float32, order="C")
        _check_range(floats, tensor_type, label)
        # Inverting the scale of a block of denormals overflows, harmlessly: in F16 that scale is zero.
        with np.errstate(all="ignore"):
            if tensor_type is TensorType.Q6_K:  # which `gguf` only decodes
                from ggrt.quantizing import encoders

                blocks = encoders.encode(floats, tensor_type, None).data
            else:
                blocks = gguf.quantize(floats, gguf.GGMLQuantizationType(tensor_type.code))
        encoded[start : start + step] = blocks.view(np.uint8).reshape(len(floats), -1)


def _check_range(values: NDArray[np.float32], tensor_type: TensorType, label: str) -> None:
    if not np.isfinite(values).all():
        raise ModelError(f"{label} holds values that are not finite", "download the model again")
    largest = np.abs(values).max()
    if tensor_type not in (TensorType.F32, TensorType.BF16) and largest > np.finfo(np.float16).max:
        raise ModelError(f"{label} holds {largest:.3g}, too large for {tensor_type.name}", "convert to BF16")
