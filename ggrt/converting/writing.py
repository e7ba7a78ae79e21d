"""Write planned tensors and their metadata as a GGUF, with one tensor in memory at a time."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from ggrt.converting.encoding import encode
from ggrt.converting.model import ModelSpec
from ggrt.converting.plan import PlannedTensor
from ggrt.converting.vocabulary import Value
from ggrt.errors import ModelError
from ggrt.formats.blocks import TensorType
from ggrt.formats.gguf_layout import Layout, TensorInfo
from ggrt.formats.metadata import MetadataValue
from ggrt.storage import FileKind, Output


def write_gguf(
    folder: Path,
    model: ModelSpec,
    metadata: Mapping[str, Value],
    entries: Sequence[tuple[PlannedTensor, TensorType]],
    destination: Path,
    file_kind: FileKind,
    progress: Callable[[int, int], None] | None,
    *,
    replace: bool,
) -> None:
    """Write a model or an adapter, whole or not at all. `folder` names its source in errors."""
    layout = _layout(folder, model, metadata, entries)
    with Output(destination, file_kind, replace=replace) as output:
        output.check_room(layout.size)
        with output.open() as file:
            done = file.write(layout.header)
            for tensor, kind in entries:
                data = encode(tensor, kind, f"{folder}: tensor {tensor.name}")
                done += file.write(np.ascontiguousarray(data).reshape(-1).view(np.uint8).data)
                done += file.write(layout.padding(data.nbytes))
                if progress:
                    progress(done, layout.size)


def _layout(
    folder: Path,
    model: ModelSpec,
    metadata: Mapping[str, Value],
    entries: Sequence[tuple[PlannedTensor, TensorType]],
) -> Layout:
    try:
        keys = {"general.architecture": model.architecture} | {
            key: _stored(value) for key, value in metadata.items()
        }
    except UnicodeEncodeError:
        raise ModelError(
            f"{folder}: a token or chat template is not valid Unicode", "download it again"
        ) from None
    return Layout(keys, [TensorInfo(tensor.name, kind, tensor.shape) for tensor, kind in entries])


def _stored(value: Value) -> MetadataValue:
    """Give a list of numbers the type that llama.cpp expects, and check that text can be encoded."""
    if not isinstance(value, list):
        str(value).encode()
        return value
    if texts := [item for item in value if isinstance(item, str)]:
        "".join(texts).encode()
        return texts
    kind = {bool: "?", int: "<i4", float: "<f4"}[type(value[0]) if value else int]
    return np.array(value, kind)
