"""What a run of the quantizer is asked for. The command line imports this, so it loads nothing heavy."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self, TypeAlias

from ggrt.datasets.corpus import Corpus
from ggrt.errors import InputError
from ggrt.quantizing.choosing import Overrides
from ggrt.quantizing.mixes import Mix
from ggrt.runtime.devices import GpuSettings
from ggrt.runtime.settings import Scalar

ALL_CHUNKS = 2**31 - 1
_UNITS = {"GiB": 2**30, "GB": 10**9, "MiB": 2**20, "MB": 10**6, "KiB": 2**10, "KB": 10**3}


class Target(NamedTuple):
    """The size to reach, in bits for each weight or in bytes. One of the two is given."""

    bits: float | None = None  # the mean over all tensors' weights
    size: int | None = None  # of the whole model's files

    @property
    def name(self) -> str:
        """The target as a part of a file's name, such as 4.5bpw or 7.0GiB.

        It has a point, since to llama.cpp the tag 5GiB would also be found in 2.5GiB.
        """
        if self.size is None:
            return f"{self.bits}bpw"
        for name, unit in _UNITS.items():
            count = round(self.size / unit, 2)
            if count >= 1 and int(count * unit) == self.size:
                return f"{count}{name}"
        return f"{self.size}bytes"


Goal: TypeAlias = Mix | Target | None  # what one quant is to be. None is a copy.

GOALS: dict[str, Goal] = {**Mix.__members__, **{str(mix.file_type): mix for mix in Mix}, "COPY": None}


class Destination(NamedTuple):
    path: Path
    typed: bool = True  # False for a name that ggrt chose, which replaces nothing
    is_folder: bool = False  # in which ggrt names the files

    @classmethod
    def of(cls, name: str, *, several: bool = False) -> Self:
        """Read the name that a user gave. It is a folder if it is one, ends in a slash, or is for several."""
        is_folder = name.endswith(("/", os.sep)) or os.path.isdir(name)  # noqa: PTH112  (it never raises)
        if several and not is_folder and name.lower().endswith(".gguf"):
            raise InputError(f"{name} can hold only one quant", "name a folder for several")
        return cls(Path(name), is_folder=is_folder or several)


class Split(NamedTuple):
    """How a model is cut into shards. By default it is not."""

    keep: bool = False  # as its source is
    size: int | None = None  # the most bytes in a shard


@dataclass(frozen=True)
class QuantizeRequest:
    """All that the quants of one run share."""

    imatrix: Path | None = None
    pure: bool = False
    allow_requantize: bool = False
    overrides: Overrides = field(default_factory=Overrides)
    threads: int | None = None
    # The files
    dry_run: bool = False
    keys: tuple[tuple[str, Scalar], ...] = ()  # metadata to replace or add
    keep_split: bool = False
    split_size: int | None = None
    # The text, and how the model runs over it
    corpus: Corpus = field(default_factory=Corpus)
    sample_text: bool | None = None  # whether the model adds text of its own; None for some, beside a corpus
    context: int = 512
    chunks: int | None = None
    parse_special: bool = False
    memory: int | None = None
    gpus: GpuSettings = field(default_factory=GpuSettings)
    # Targets
    head_bits: int | None = None
    measurements: Path | None = None

    @property
    def has_text(self) -> bool:
        return bool(self.sample_text or self.corpus.names)

    @property
    def split(self) -> Split:
        return Split(self.keep_split, self.split_size)
