"""The tensors in a folder's safetensors files."""

import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from ggrt.converting.config import Config
from ggrt.errors import ModelError

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
_DTYPES = {
    "F32": np.dtype("<f4"),
    "F16": np.dtype("<f2"),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "U8": np.dtype("u1"),
}


class StoredTensor(NamedTuple):
    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: str
    offset: int

    def check(self, shape: tuple[int, ...], dtypes: Sequence[str] = ("F32", "F16", "BF16")) -> None:
        if self.dtype not in dtypes:
            raise ModelError(
                f"{self.path}: tensor {self.name:.120} has type {self.dtype}",
                f"convert a checkpoint where it is {' or '.join(dtypes)}",
            )
        if self.shape != shape:
            raise ModelError(
                f"{self.path}: tensor {self.name:.120} has shape {self.shape!r:.60}, but config.json implies "
                f"{shape}",
                "use the config.json that came with these weights",
            )

    def unstacked(self) -> list["StoredTensor"]:
        """Split a stack of experts along its first axis."""
        count, shape = self.shape[0], self.shape[1:]
        size = math.prod(shape) * _DTYPES[self.dtype].itemsize
        return [self._replace(shape=shape, offset=self.offset + index * size) for index in range(count)]

    def load(self) -> NDArray[Any]:
        # Read and not mapped, so that the pages of earlier tensors do not stay resident.
        try:
            values = np.fromfile(self.path, _DTYPES[self.dtype], math.prod(self.shape), offset=self.offset)
            return values.reshape(self.shape)
        except (OSError, ValueError) as error:
            raise _unreadable(self.path, error) from None


def shard_names(folder: Path) -> list[str]:
    """Return the names of the files that hold the weights. They need not be there yet."""
    if (folder / WEIGHTS).exists() or not (folder / INDEX).exists():
        return [WEIGHTS]
    weight_map = Config.read(folder / INDEX).section("weight_map")
    for tensor in weight_map:
        name = weight_map.text(tensor)
        if not name.isprintable() or Path(name).name != name or not name.endswith(".safetensors"):
            weight_map.refuse(tensor, "the name of a .safetensors file in the same folder")
    return sorted({weight_map.text(tensor) for tensor in weight_map})


def list_tensors(folder: Path) -> Iterator[StoredTensor]:
    for shard in shard_names(folder):
        yield from tensors_in(folder / shard)


def tensors_in(path: Path) -> Iterator[StoredTensor]:
    start, header = _read_header(path)
    for name, entry in header.items():
        match entry:
            case {"shape": shape, "dtype": str(dtype), "data_offsets": [offset, _]}:
                yield StoredTensor(path, name, tuple(shape), dtype, start + offset)
            case _:
                raise _unreadable(path, f"the entry of {name} is not an object")


def _read_header(path: Path) -> tuple[int, dict[str, Any]]:
    """Return where a file's data starts, and each tensor's entry.

    `safetensors` checks the header against the file, but tells no offsets, and one expert is read at a time.
    """
    if not path.is_file():
        raise ModelError(f"{path}: there is no such file", "download the model's weights as safetensors")
    try:
        with safe_open(path, framework="numpy") as checked, path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            return file.tell(), {name: header[name] for name in checked.keys()}  # noqa: SIM118  (not a dict)
    except (SafetensorError, OSError, ValueError) as error:
        raise _unreadable(path, error) from None


def _unreadable(path: Path, cause: object) -> ModelError:
    return ModelError(f"{path}: cannot read the weights ({str(cause)!r:.120})", "download them again")
