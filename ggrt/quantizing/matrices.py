"""The matrices of a model that quantizing may change."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ggrt.cpu.decoding import decode_rows
from ggrt.errors import ModelError, use
from ggrt.formats.blocks import TensorType
from ggrt.formats.gguf_file import GgufFile, Tensor
from ggrt.graph.values import Role, Weight
from ggrt.runtime.header import Header

EMBEDDING = "token_embd.weight"
OUTPUT = "output.weight"
# A router's errors change which experts run, and these are all small.
_KEPT = "position_embd", "token_types", "ffn_gate_inp", "ffn_gate_inp_shexp", "per_layer_model_proj"
_LARGEST_F16 = float(np.finfo(np.float16).max)
_SLAB_WEIGHTS = 1 << 19


@dataclass(frozen=True, eq=False)
class Matrix:
    """A matrix, or `experts` of them, of (rows, columns) that gets one type. A fused tensor is one matrix."""

    name: str  # as an imatrix has it
    tensors: tuple[Tensor, ...]  # one, or in the older layout one for each expert
    experts: int
    rows: int
    columns: int
    makes_logits: bool
    runs: bool = True  # if not, the model has it to spare, as it does a block that drafts tokens

    @property
    def kind(self) -> str:
        """The name without its block or suffix, such as `attn_v`."""
        return self.name.split(".")[-2]

    @property
    def is_embedding(self) -> bool:
        return self.kind in ("token_embd", "per_layer_token_embd")

    @property
    def block(self) -> int | None:
        return int(self.name.split(".")[1]) if self.name.startswith("blk.") else None

    @property
    def type(self) -> TensorType:
        return self.tensors[0].type

    @property
    def weights(self) -> int:
        return self.experts * self.rows * self.columns

    def size(self, tensor_type: TensorType) -> int:
        return tensor_type.row_bytes(self.weights)

    def locate(self, expert: int) -> tuple[Tensor, int]:
        """Return the tensor that holds an expert, and the row at which the expert starts."""
        return (self.tensors[expert], 0) if len(self.tensors) > 1 else (self.tensors[0], expert * self.rows)

    def top_of(self, weight: Weight) -> int:
        """Return the row at which a weight that was cut from this matrix starts."""
        return (weight.parts[0].offset - self.tensors[0].offset) // self.type.row_bytes(self.columns)


def matrices_of(model: Header) -> list[Matrix]:
    """List the matrices that may be quantized: those that run, in running order, and then any others."""
    file, weights = model.file, model.graph.weights
    head = OUTPUT if OUTPUT in file.tensors else EMBEDDING

    def matrix(name: str, tensors: tuple[Tensor, ...], runs: bool) -> Matrix:
        *outer, rows, columns = 1, *tensors[0].shape
        return Matrix(name, tensors, len(tensors) * math.prod(outer), rows, columns, name == head, runs)

    found = {
        # A weight that is cut from a tensor stands for all of it.
        weight.name: matrix(weight.name, tuple({file.tensors[part.name]: 0 for part in weight.parts}), True)
        for weight in weights
        if weight.role is not Role.VECTOR
    }
    read = {part.name for weight in weights for part in weight.parts}
    for name, tensor in file.tensors.items():
        if name not in read and name.endswith(".weight") and math.prod(tensor.shape[:-1]) > 1:
            found[name] = matrix(name, (tensor,), False)
    return [each for each in found.values() if each.kind not in _KEPT and each.experts * each.rows > 1]


def checked_rows(model: Path, tensor: Tensor, rows: ArrayLike, target: TensorType) -> NDArray[np.float32]:
    """Decode rows, and refuse values that `target` cannot hold. All quantized types have F16 scales."""
    values = decode_rows(tensor.data, tensor.type, tensor.shape[-1], rows)
    largest = max(values.max(), -values.min())  # both are NaN if any is
    if not np.isfinite(largest):
        raise ModelError(
            f"{model}: tensor {tensor.name} holds values that are not finite", "download or convert it again"
        )
    if largest > _LARGEST_F16 and target not in (TensorType.F32, TensorType.BF16, tensor.type):
        raise ModelError(
            f"{model}: tensor {tensor.name} holds {largest:.3g}, too large for {target.name}",
            use("give", tensor_types=f"{tensor.name}=bf16"),
        )
    return values


def check_finite(file: GgufFile) -> None:
    for tensor in file.tensors.values():
        rows, step = math.prod(tensor.shape[:-1]), slab_rows(tensor)
        for start in range(0, rows, step):
            checked_rows(file.path, tensor, np.arange(start, min(start + step, rows)), tensor.type)
        tensor.release_pages()


def slab_rows(tensor: Tensor) -> int:
    """Return how many rows of a tensor to decode at once."""
    return max(1, _SLAB_WEIGHTS // tensor.shape[-1])
