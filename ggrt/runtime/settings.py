"""What a user can say about how a model runs. Reading a command line imports this, so it imports no NumPy."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, StrEnum
from pathlib import Path
from typing import NamedTuple, TypeAlias

from ggrt.errors import InputError, use
from ggrt.formats.blocks import TensorType
from ggrt.runtime.devices import GpuSettings

Scalar: TypeAlias = bool | int | float | str


class Source(StrEnum):
    """Where a setting in effect came from."""

    FLAG = "flag"
    METADATA = "model metadata"
    DEFAULT = "default"
    FITTED = "fitted"


MAX_LORA_SCALE = 1e6


class Lora(NamedTuple):
    """A LoRA adapter's file, and how strongly to apply it."""

    path: Path
    scale: float = 1.0


@dataclass(frozen=True)
class Corrections:
    """The flags that change a model itself: its metadata, and its adapters.

    None and 0 stand for a flag that was not given.
    """

    overrides: tuple[tuple[str, Scalar], ...] = ()
    rope_scaling: str | None = None
    rope_scale: float | None = None
    rope_freq_scale: float | None = None
    rope_freq_base: float | None = None
    yarn_context: int | None = None
    loras: tuple[Lora, ...] = ()
    scaled_loras: tuple[Lora, ...] = ()  # from the flag that gives scales

    def __post_init__(self) -> None:
        if self.rope_scale and self.rope_freq_scale:
            raise InputError("--rope-scale and --rope-freq-scale both set the scale", "give one of them")
        if self.rope_scaling == "none" and self.rope_factor not in (None, 1):
            raise InputError("--rope-scaling none rules out a scale", "use linear or yarn, or give no scale")

    @property
    def rope_factor(self) -> float | None:
        return 1 / self.rope_freq_scale if self.rope_freq_scale else self.rope_scale

    def keys_for(self, metadata: Mapping[str, object]) -> dict[str, Scalar]:
        """Return the metadata keys that the flags replace, with their new values."""
        keys = dict(self.overrides)
        prefix = f"{keys.get('general.architecture', metadata.get('general.architecture'))}.rope."
        scaling = self.rope_scaling
        stated = keys.get(f"{prefix}scaling.type", metadata.get(f"{prefix}scaling.type"))
        if not scaling and self.rope_factor and isinstance(stated, str) and stated == "none":
            scaling = "linear"  # or the scale would be ignored
        rope = {
            "scaling.type": scaling,
            "scaling.factor": self.rope_factor,
            "freq_base": self.rope_freq_base,
            "scaling.original_context_length": self.yarn_context,
        }
        return keys | {prefix + name: value for name, value in rope.items() if value}


class DraftSource(Enum):
    NGRAMS = "n-grams"
    MODEL = "a draft model"
    MTP = "the MTP block"


# llama.cpp's names. Its five ways to look up n-grams are one here.
SPEC_TYPES = {
    "none": None,
    "draft-simple": DraftSource.MODEL,
    "draft-mtp": DraftSource.MTP,
    **{f"ngram-{way}": DraftSource.NGRAMS for way in ("mod", "simple", "map-k", "map-k4v", "cache")},
}


@dataclass(frozen=True)
class Drafting:
    """What speculative decoding drafts with."""

    types: tuple[str, ...] = ()  # of SPEC_TYPES. Without any, n-grams, and the draft model if there is one
    model_path: Path | None = None
    length: int = 15  # the most tokens in a draft

    def __post_init__(self) -> None:
        if "none" in self.types and self.sources:
            raise InputError("drafts are both asked for and switched off", "ask for one or the other")
        if DraftSource.MODEL in self.sources and not self.model_path:
            raise InputError("draft-simple needs a draft model", use("name one with", draft_model=None))
        if {DraftSource.MODEL, DraftSource.MTP} <= self.sources:
            raise InputError("a draft model and draft-mtp cannot be used together", "give one of them")

    @property
    def sources(self) -> set[DraftSource]:
        named = {source for name in self.types or ["ngram-mod"] if (source := SPEC_TYPES[name])}
        return named | {DraftSource.MODEL} if self.model_path else named


@dataclass(frozen=True)
class Settings:
    """How a model runs, as one value from the flags or keywords down to the planner.

    Remedies name its fields.
    """

    context: int = 0  # tokens; 0 for what the model was trained on
    useful_context: int | None = None  # to which a fitted context shrinks before any layer leaves a GPU
    batch: int = 2048  # the most tokens of a job that run together
    micro_batch: int = 512  # the most tokens in one pass
    threads: int | None = None  # None for one a core
    key_type: TensorType = TensorType.F16
    value_type: TensorType = TensorType.F16
    context_checkpoints: int = 8  # for each context; only recurrent layers and sliding windows need them
    mmap: bool = True  # whether the running model may read from its file
    mlock: bool = False  # whether weights in RAM are kept from being paged out
    profiled: bool = False  # whether every op is timed
    memory: int | None = None  # the most bytes of RAM for a job's process; None for what is free
    scheduler: str | None = None  # the address of a Dask scheduler, whose workers then run a job
    gpus: GpuSettings = field(default_factory=GpuSettings)
    corrections: Corrections = field(default_factory=Corrections)
    drafting: Drafting = field(default_factory=Drafting)  # for generation
