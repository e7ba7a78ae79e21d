"""A model's sensitivities, and the file that keeps them: a GGUF with four F32 tensors for each matrix."""

import hashlib
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ggrt.errors import InputError, ModelError, use
from ggrt.formats.blocks import TensorType
from ggrt.formats.gguf_file import read_gguf
from ggrt.formats.gguf_layout import Layout, TensorInfo
from ggrt.formats.metadata import MetadataValue
from ggrt.quantizing.gradients.sensitivity import Sensitivities, no_sensitivities
from ggrt.quantizing.matrices import Matrix
from ggrt.runtime import earlier_work
from ggrt.runtime.header import Header
from ggrt.storage import writing

VERSION = 3  # 2 lacks the tensors NAME.diffuse, and 1 also names its model in another way
_TYPE = "measurements"  # as `general.type`, and the prefix of the other keys
_REMEDIES = use("name another file with", measurements=None), "remove this one if you have no use for it"


class Subject(NamedTuple):
    """The model and the text that measurements are of."""

    model: str  # its `Header.digest`
    text: str  # a digest of the chunks
    chunks: int
    scored_tokens: int  # in all of them


class Measurements(NamedTuple):
    subject: Subject
    chunks_done: int
    sums: Sensitivities

    @classmethod
    def read(cls, path: Path, model: Header, matrices: Sequence[Matrix]) -> Self:
        """Read a file of any version. One of another model is refused."""
        try:
            file = read_gguf(path)
            keys = file.metadata
            if keys.text("general.type", "") != _TYPE:
                raise _unusable(path, "this GGUF file holds no measurements")
            if (version := keys.integer(f"{_TYPE}.version")) not in range(1, VERSION + 1):
                raise _unusable(path, "these measurements are from another version of ggrt")
            subject = Subject(
                *(keys.text(f"{_TYPE}.model"), keys.text(f"{_TYPE}.text")),
                *(keys.integer(f"{_TYPE}.chunks", least=1), keys.integer(f"{_TYPE}.scored_tokens", least=1)),
            )
            done = keys.integer(f"{_TYPE}.chunks_done", most=subject.chunks)
            checksum = keys.text(f"{_TYPE}.checksum")
        except ModelError as error:
            raise InputError(error.cause, *_REMEDIES) from None
        if version == 1 and subject.model == digest_in_version_1(model):
            if not ran_alike_in_version_1(model, subject):
                raise _unusable(path, "these measurements were made by a ggrt that ran this model wrongly")
            subject = subject._replace(model=model.digest)
        if subject.model != model.digest:
            raise _unusable(path, "these measurements are of another model")
        sums = no_sensitivities(matrices)
        stored = {
            name: each
            for name, each in _by_name(sums).items()
            if version > 2 or not name.endswith(".diffuse")
        }
        for name, values in stored.items():
            tensor = file.tensors.get(name)
            if not tensor or (tensor.type, tensor.shape) != (TensorType.F32, values.shape):
                raise _unusable(path, f"{name} is missing or misshapen")
            values[...] = tensor.data.view("<f4").reshape(values.shape)
            tensor.release_pages()
            if not 0 <= values.min() <= values.max() < np.inf:
                raise _unusable(path, f"{name} has values that are negative or not finite")
        if checksum != _checksum(stored):
            raise _unusable(path, "these measurements are damaged")
        return cls(subject, done, sums)

    def write(self, path: Path) -> None:
        own = {"version": VERSION, **self.subject._asdict(), "chunks_done": self.chunks_done}
        arrays = _by_name(self.sums)
        own["checksum"] = _checksum(arrays)
        keys: dict[str, MetadataValue] = {"general.type": _TYPE}
        keys |= {f"{_TYPE}.{key}": value for key, value in own.items()}
        layout = Layout(keys, [TensorInfo(name, TensorType.F32, each.shape) for name, each in arrays.items()])
        with writing(path) as file:
            file.write(layout.header)
            for values in arrays.values():
                file.write(values.astype("<f4").tobytes() + layout.padding(values.nbytes))


def digest_in_version_1(model: Header) -> str:
    return hashlib.sha256("".join(earlier_work.sampled_file_digests(model)).encode()).hexdigest()


def ran_alike_in_version_1(model: Header, subject: Subject) -> bool:
    """Say whether the ggrt that wrote version 1 ran these chunks as this one does."""
    return earlier_work.is_still_right(model, 2 * subject.scored_tokens // subject.chunks + 1)


def _unusable(path: Path, cause: str) -> InputError:
    return InputError(f"{path}: {cause}", *_REMEDIES)


def _checksum(arrays: dict[str, NDArray[np.float32]]) -> str:
    checksum = 0
    for _, values in sorted(arrays.items()):
        checksum = zlib.crc32(values.astype("<f4").tobytes(), checksum)
    return f"{checksum:08x}"


def _by_name(sums: Sensitivities) -> dict[str, NDArray[np.float32]]:
    return {
        f"{matrix.name}.{part}": values
        for matrix, sensitivity in sums.items()
        for part, values in sensitivity._asdict().items()
    }
