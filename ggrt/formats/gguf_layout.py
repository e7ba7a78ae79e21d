"""Lay out a GGUF file of version 3. The tensors' bytes are the caller's to write, so they can be streamed."""

import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ggrt.formats.blocks import TensorType
from ggrt.formats.gguf_file import ARRAY, DEFAULT_ALIGNMENT, MAGIC, SCALAR_FORMATS, STRING
from ggrt.formats.metadata import Metadata, MetadataValue

_CODES = {np.dtype("<" + letter): code for code, letter in SCALAR_FORMATS.items()}
# llama.cpp takes counts and ids only as unsigned numbers.
_USUAL_TYPES = {int: _CODES[np.dtype("<u4")], float: _CODES[np.dtype("<f4")], bool: _CODES[np.dtype("?")]}


class TensorInfo(NamedTuple):
    name: str
    type: TensorType
    shape: tuple[int, ...]  # slowest axis first

    @property
    def size(self) -> int:
        return self.type.row_bytes(math.prod(self.shape))


class Layout:
    """The header and the size of a new file. After `header` come each tensor's bytes and `padding`."""

    def __init__(
        self,
        keys: Mapping[str, MetadataValue],
        tensors: Sequence[TensorInfo],
        value_types: Mapping[str, int] | None = None,
    ) -> None:
        """Encode the header. `value_types` gives keys their GGUF types, and other numbers get 32 bits."""
        self.alignment = Metadata("the new file", keys).integer("general.alignment", DEFAULT_ALIGNMENT)
        pieces = [MAGIC, struct.pack("<IQQ", 3, len(tensors), len(keys))]
        for key, value in keys.items():
            pieces += [_string(key), *_value(value, (value_types or {}).get(key))]
        offset, offsets = 0, {}
        for tensor in tensors:
            axes = tensor.shape[::-1]
            entry = struct.pack(f"<I{len(axes)}QIQ", len(axes), *axes, tensor.type.code, offset)
            pieces += [_string(tensor.name), entry]
            offsets[tensor.name], offset = offset, offset + self.padded(tensor.size)
        header = b"".join(pieces)
        self.header = header + self.padding(len(header))
        self.starts = {name: len(self.header) + each for name, each in offsets.items()}  # in the file
        self.size = len(self.header) + offset

    def padded(self, size: int) -> int:
        return size + -size % self.alignment

    def padding(self, size: int) -> bytes:
        return bytes(self.padded(size) - size)


def _string(text: str) -> bytes:
    encoded = text.encode("utf-8", "surrogateescape")
    return struct.pack("<Q", len(encoded)) + encoded


def _value(value: MetadataValue, code: int | None) -> Iterator[bytes]:
    if isinstance(value, str):
        yield struct.pack("<I", STRING) + _string(value)
    elif isinstance(value, list):
        yield struct.pack("<IIQ", ARRAY, STRING, len(value))
        yield from map(_string, value)
    elif isinstance(value, np.ndarray):
        yield struct.pack("<IIQ", ARRAY, _CODES[value.dtype], len(value)) + value.tobytes()
    else:
        if code is None:
            code = _CODES[np.dtype("<i4")] if type(value) is int and value < 0 else _USUAL_TYPES[type(value)]
        yield struct.pack(f"<I{SCALAR_FORMATS[code]}", code, value)
