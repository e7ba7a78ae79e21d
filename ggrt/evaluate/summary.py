"""What a model's file holds, in figures."""

import math
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple, Self

from ggrt.formats.blocks import TensorType
from ggrt.formats.gguf_file import GgufFile, Tensor

MIX_KEY = "quantize.mix"  # "measured" if the types were chosen for a size, and are no named mix


class Size(NamedTuple):
    tensors: int
    parameters: int
    bytes: int

    @classmethod
    def of(cls, tensors: Collection[Tensor]) -> Self:
        return cls(
            len(tensors),
            sum(math.prod(tensor.shape) for tensor in tensors),
            sum(tensor.data.size for tensor in tensors),
        )


def sizes_by_type(file: GgufFile) -> dict[TensorType, Size]:
    """Total the tensors of each type. The type with the most parameters comes first."""
    types = Counter[TensorType]()
    for tensor in file.tensors.values():
        types[tensor.type] += math.prod(tensor.shape)
    return {
        kind: Size.of([tensor for tensor in file.tensors.values() if tensor.type is kind])
        for kind, _ in types.most_common()
    }


def model_type(file: GgufFile) -> str:
    """Describe a model in a few words, such as "llama 135M Q4_K_M"."""
    parameters = Size.of(file.tensors.values()).parameters
    size = f"{parameters / 1e9:.1f}B" if parameters >= 1e9 else f"{parameters / 1e6:.0f}M"
    return f"{file.metadata.text('general.architecture')} {size} {quantization(file)}"


def quantization(file: GgufFile) -> str:
    """Name a measured mix by its bits, and any other as the file does, or else by its commonest type."""
    if file.metadata.get(MIX_KEY) == "measured" and (size := Size.of(file.tensors.values())).parameters:
        return f"{round(8 * size.bytes / size.parameters, 2)}bpw"
    from gguf import LlamaFileType

    names = {known.value: known.name.partition("_")[2] for known in LlamaFileType}
    code = file.metadata.get("general.file_type")
    stated = names.get(code) if isinstance(code, int) else None
    return stated or next((kind.name for kind in sizes_by_type(file)), "without tensors")
