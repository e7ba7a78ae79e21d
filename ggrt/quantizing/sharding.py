"""Lay out a model as shards, with the keys by which llama.cpp finds them."""

import logging
from collections.abc import Mapping, Sequence

from ggrt.errors import InputError
from ggrt.formats.gguf_file import GgufFile
from ggrt.formats.gguf_layout import Layout, TensorInfo
from ggrt.formats.metadata import MetadataValue
from ggrt.formats.shards import MAX_SHARDS
from ggrt.quantizing.request import Split

_VALUE_TYPES = {"split.no": 2, "split.count": 2, "split.tensors.count": 5}  # two uint16 and an int32
_SHARD_HEADER = 160  # the most bytes that a shard's own keys add, before they are padded


def overhead(source: GgufFile, split: Split, alignment: int) -> int:
    """Return the most bytes that shards can take beyond one whole file."""
    shards = len(source.tensors) + 1 if split.size else len(source.paths) if split.keep else 1
    return shards * (_SHARD_HEADER + alignment) if shards > 1 else 0


def layouts_of(
    source: GgufFile,
    split: Split,
    keys: Mapping[str, MetadataValue],
    tensors: Sequence[TensorInfo],
    value_types: Mapping[str, int],
) -> list[Layout]:
    """Lay out each shard. The first has the metadata, and a model that needs only one is a plain file."""
    whole = Layout(keys, tensors, value_types)
    if split.keep:
        groups = [
            [tensor for tensor in tensors if source.tensors[tensor.name].mapping is shard]
            for shard in source.mappings
        ]
    elif split.size and whole.size > split.size:
        groups = _filled(tensors, split.size, Layout(keys, [], value_types))
    else:
        groups = []
    if len(groups) <= 1:
        return [whole]
    repeated = {key: value for key, value in keys.items() if key == "general.alignment"}
    counts = {"split.count": len(groups), "split.tensors.count": len(tensors)}
    return [
        Layout(
            {**(repeated if index else keys), "split.no": index, **counts},
            group,
            {**value_types, **_VALUE_TYPES},
        )
        for index, group in enumerate(groups)
    ]


def _filled(tensors: Sequence[TensorInfo], limit: int, metadata: Layout) -> list[list[TensorInfo]]:
    """Deal out tensors in order, so that each shard's file is within `limit`, its header included."""
    empty = _SHARD_HEADER + metadata.alignment
    groups: list[list[TensorInfo]] = [[]]
    used, largest = empty + metadata.size, 0
    for tensor in tensors:
        # Its entry has the name and its length, the axes and their count, a type and an offset.
        size = metadata.padded(tensor.size) + len(tensor.name.encode()) + 8 * len(tensor.shape) + 24
        if used + size > limit:
            groups.append([])
            largest, used = max(largest, used), empty
        groups[-1].append(tensor)
        used += size
    if len(groups) > MAX_SHARDS:
        raise InputError(
            f"that makes {len(groups)} shards, and the limit is {MAX_SHARDS}", "allow larger ones"
        )
    if (largest := max(largest, used)) > limit:
        logging.getLogger("ggrt").warning(
            "a tensor or the metadata cannot be split, so the largest shard has about %d bytes", largest
        )
    return groups
