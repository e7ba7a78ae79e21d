"""Check what callers give. Kernels trust their input, and a message should name the argument at fault."""

import operator
import os
from collections.abc import Iterable, Mapping, Sequence, Set
from contextlib import suppress
from numbers import Real
from pathlib import Path
from typing import Any, Literal, SupportsIndex, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from ggrt.api.boundary import PublicCall
from ggrt.errors import refuse
from ggrt.fetching import locate
from ggrt.formats.blocks import CACHE_TYPES, TensorType
from ggrt.runtime.devices import ALL_LAYERS, GpuSettings
from ggrt.runtime.settings import MAX_LORA_SCALE, SPEC_TYPES, Corrections, Drafting, Lora, Settings
from ggrt.sampling.settings import Sampling
from ggrt.scheduler.work import MAX_SEQUENCES

StrPath: TypeAlias = str | os.PathLike[str]
Tokens: TypeAlias = Sequence[SupportsIndex] | NDArray[np.integer[Any]]
GpuLayers: TypeAlias = int | Literal["auto", "all"]
CacheSize: TypeAlias = int | Literal["auto"]
Loras: TypeAlias = StrPath | Sequence[StrPath] | Mapping[str, float] | Mapping[Path, float]
Item = TypeVar("Item")

MAX_WHOLE = 2**31 - 1
MAX_PROMPTS = 4096  # in one call, since each has a sampler from the start


def whole(name: str, value: int, least: int, most: int = MAX_WHOLE) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or not least <= value <= most:
        refuse(name, value, f"a whole number from {least} to {most}")
    return int(value)


def optional_count(name: str, value: int | None) -> int | None:
    return None if value is None else whole(name, value, 1)


def parallel(value: int) -> int:
    return whole("parallel", value, 1, MAX_SEQUENCES)


def path(name: str, value: object) -> Path:  # noqa: RET503
    with suppress(UnicodeEncodeError):
        if isinstance(value, str | os.PathLike) and b"\0" not in os.fsencode(value):
            return Path(os.fsdecode(value))
    refuse(name, value, "the path of a file")


def source(name: str, value: object) -> str | Path:
    """Check a path, or a name on the hub, which only a str can be."""
    checked = path(name, value)
    return value if isinstance(value, str) else checked


def model(name: str, value: StrPath) -> Path:
    """Return the GGUF that a path or a name on the hub stands for, fetching it first if need be."""
    with PublicCall():
        return locate(source(name, value)).absolute()


def drafting(spec_type: str | None, draft_model: StrPath | None, draft_tokens: int) -> Drafting:
    types = () if spec_type is None else tuple(string("spec_type", spec_type).split(","))
    if not set(types) <= set(SPEC_TYPES):
        refuse("spec_type", spec_type, '"none", "ngram-mod", "draft-simple" or "draft-mtp"')
    model_path = None if draft_model is None else model("draft_model", draft_model)
    return Drafting(types, model_path, whole("draft_tokens", draft_tokens, 0))


def cache_type(name: str, value: str) -> TensorType:
    known = {kind.name.lower(): kind for kind in CACHE_TYPES}
    if not isinstance(value, str) or value.lower() not in known:
        refuse(name, value, f"one of {', '.join(known)}")
    return known[value.lower()]


def string(name: str, value: str) -> str:
    if not isinstance(value, str):
        refuse(name, value, "a str")
    return value


def settings(threads: int | None, gpu_layers: GpuLayers, lora: Loras, moe_cache: CacheSize = 0) -> Settings:
    return Settings(
        threads=optional_count("threads", threads),
        gpus=GpuSettings(gpu_layers=_gpu_layers(gpu_layers), moe_cache_mib=_cache_size(moe_cache)),
        corrections=Corrections(loras=_loras(lora)),
    )


def _loras(value: Loras) -> tuple[Lora, ...]:
    if isinstance(value, Mapping):
        for scale in value.values():
            if isinstance(scale, bool) or not isinstance(scale, Real) or not abs(scale) <= MAX_LORA_SCALE:
                refuse("a scale in lora", scale, f"a number from {-MAX_LORA_SCALE:g} to {MAX_LORA_SCALE:g}")
        return tuple(Lora(path("lora", name).absolute(), float(scale)) for name, scale in value.items())
    names = value if isinstance(value, Sequence) and not isinstance(value, str | bytes) else [value]
    return tuple(Lora(path("lora", name).absolute()) for name in names)


def _cache_size(mebibytes: CacheSize) -> int | None:
    if not isinstance(mebibytes, str):
        return whole("moe_cache_mib", mebibytes, 0)
    if mebibytes != "auto":
        refuse("moe_cache_mib", mebibytes, '"auto" or a number of MiB')
    return None


def _gpu_layers(layers: GpuLayers) -> int | None:
    if not isinstance(layers, str):
        return min(whole("gpu_layers", layers, 0), ALL_LAYERS - 1)
    if layers not in ("auto", "all"):
        refuse("gpu_layers", layers, '"auto", "all" or a number of layers')
    return ALL_LAYERS if layers == "all" else None


def tokens(name: str, value: Tokens) -> list[int]:  # noqa: RET503
    """Check token ids and return a copy, which the caller cannot change under a running pass."""
    with suppress(TypeError):
        if not isinstance(value, str | bytes | bytearray | Set | Mapping):
            return list(map(operator.index, value))
    refuse(name, value, "one sequence of token ids, as from `model.tokenize`")


def stops(value: str | Sequence[str]) -> list[str]:
    listed = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not all(isinstance(stop, str) and stop for stop in listed):
        refuse("stop", value, "a str or a list of them, and no empty one")
    return listed


def sampling(value: Sampling | None) -> Sampling:
    if not isinstance(value, Sampling | None):
        refuse("sampling", value, "a ggrt.Sampling")
    return value or Sampling()


def samplings(value: Sampling | Sequence[Sampling] | None, count: int) -> list[Sampling]:
    if not isinstance(value, Sequence):
        return [sampling(value)] * count
    if len(value) != count:
        refuse("sampling", value, f"a ggrt.Sampling, or a list of {count}")
    return list(map(sampling, value))


def many(name: str, value: Sequence[Item]) -> list[Item]:
    if isinstance(value, str | bytes) or not isinstance(value, Sequence) or len(value) > MAX_PROMPTS:
        refuse(name, value, f"a list of at most {MAX_PROMPTS}")
    return list(value)
