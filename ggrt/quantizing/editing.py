"""Give a model the metadata that its quants are to have."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from ggrt.errors import InputError
from ggrt.formats.gguf_file import SCALAR_FORMATS, GgufFile
from ggrt.formats.metadata import Metadata, MetadataValue
from ggrt.runtime.header import Header
from ggrt.runtime.settings import Corrections, Scalar

_KINDS = {bool: "bool", int: "int", float: "float", str: "str"}
_INTEGER_CODES = 4, 5, 10, 11  # for a new key, the first that holds its value: llama.cpp reads most as uint32


def read_edited(path: Path, keys: Mapping[str, Scalar]) -> Header:
    """Read a model as if its file had these keys, so that it is calibrated as it will be published."""
    if fixed := [key for key in keys if key == "general.alignment" or key.startswith("split.")]:
        raise InputError(f"{fixed[0]!r:.80} describes the file's layout", "leave that key as it is")
    model = Header.read(path, Corrections(tuple(keys.items())), any_kind=True)
    if not keys:
        return model
    file = model.stored
    codes = {key: code for key, value in keys.items() if (code := _code_of(file, key, value)) is not None}
    values: dict[str, MetadataValue] = {**file.metadata, **keys}
    metadata = Metadata(file.metadata.source, values)
    return Header(replace(file, metadata=metadata, value_types={**file.value_types, **codes}))


def _code_of(file: GgufFile, key: str, value: Scalar) -> int | None:
    """Return the GGUF type for an integer. A key keeps its type, since llama.cpp refuses any other."""
    if key in file.metadata and type(old := file.metadata[key]) is not type(value):
        kind = _KINDS.get(type(old))
        raise InputError(
            f"{key} is {kind or 'an array'} in this model, not {_KINDS[type(value)]}",
            f"give it as {kind}" if kind else "leave that key as it is",
        )
    if type(value) is not int:
        return None
    for code in [file.value_types[key]] if key in file.metadata else _INTEGER_CODES:
        if (limits := np.iinfo(np.dtype(SCALAR_FORMATS[code]))).min <= value <= limits.max:
            return code
    raise InputError(f"{key:.80} cannot be {value}", f"give a number from {limits.min} to {limits.max}")
