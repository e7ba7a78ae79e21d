"""`ggrt.convert` and `ggrt.quantize`: from a checkpoint to a folder of quants."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

from ggrt import conversion
from ggrt.api import arguments
from ggrt.api.arguments import GpuLayers, StrPath
from ggrt.api.boundary import PublicCall, check_compiler, reporting
from ggrt.api.measuring import OnProgress, Text, corpus_of
from ggrt.api.resource import finish_closing
from ggrt.converting import OUTPUT_TYPES
from ggrt.datasets.corpus import Corpus
from ggrt.errors import InputError, refuse
from ggrt.fetching import locate_unquantized
from ggrt.formats.blocks import TensorType
from ggrt.quantizing import run
from ggrt.quantizing.choosing import Overrides, TypeRule
from ggrt.quantizing.request import GOALS, Destination, Goal, QuantizeRequest, Target
from ggrt.runtime.settings import Scalar

_MAX_BYTES = 2**63 - 1


def convert(
    checkpoint: StrPath,
    output: StrPath = ".",
    *,
    outtype: str = "auto",
    metadata: Mapping[str, Any] | None = None,
    progress: OnProgress | None = None,
) -> Path:
    """Make a GGUF of a folder of safetensors, or of `OWNER/NAME` on the hub, as `ggrt convert` does.

    `output` is a file or a folder, and `metadata` has `general.*` keys that correct the model card's.
    """
    source, report = arguments.source("checkpoint", checkpoint), reporting(progress)
    names = ["auto", *(kind.name.lower() for kind in OUTPUT_TYPES)]
    if arguments.string("outtype", outtype).lower() not in names:
        refuse("outtype", outtype, f"one of {', '.join(names)}")
    stated = _mapping("metadata", metadata)
    with PublicCall():
        return conversion.convert(source, _destination(output), outtype.lower(), stated, progress=report)


def quantize(
    model: StrPath,
    output: StrPath,
    types: str | Sequence[str] = (),
    *,
    bpw: float | Sequence[float] = (),
    size: int | Sequence[int] = (),
    text: Text | None = None,
    sample_text: bool | None = None,
    imatrix: StrPath | None = None,
    tensor_types: Mapping[str, str] | None = None,
    allow_requantize: bool = False,
    metadata: Mapping[str, Scalar] | None = None,
    split_max_size: int | None = None,
    context: int = 512,
    chunks: int | None = None,
    memory: int | None = None,
    gpu_layers: GpuLayers = "auto",
    threads: int | None = None,
    progress: OnProgress | None = None,
) -> list[Path]:
    """Write a quant for each of `types`, `bpw` and `size`, as `ggrt quantize` does, and return their paths.

    For several, `output` is a folder. All share one calibration, on `text` or on text that the model samples.
    Sizes are in bytes. `progress` gets what is done and the total, and starts again at each stage.
    """
    source, goals = arguments.source("model", model), _goals(types, bpw, size)
    settings, report = arguments.settings(threads, gpu_layers, ()), reporting(progress)
    finish_closing()
    with PublicCall():
        request = QuantizeRequest(
            imatrix=None if imatrix is None else arguments.path("imatrix", imatrix),
            allow_requantize=bool(allow_requantize),
            overrides=Overrides(type_rules=_type_rules(tensor_types)),
            threads=settings.threads,
            keys=_keys(metadata),
            split_size=_bytes("split_max_size", split_max_size),
            corpus=Corpus() if text is None else corpus_of(text),
            sample_text=None if sample_text is None else bool(sample_text),
            context=arguments.whole("context", context, 1),
            chunks=arguments.optional_count("chunks", chunks),
            memory=_bytes("memory", memory),
            gpus=settings.gpus,
        )
        if any(isinstance(goal, Target) for goal in goals) and not request.has_text:
            raise InputError("there is nothing to measure with", "give text, or sample_text=True")
        if request.chunks and not request.has_text:
            raise InputError("there is no text to take chunks from", "give text, or sample_text=True")
        if not any(goals) and (request.has_text or imatrix or tensor_types):
            raise InputError(
                "COPY changes no weight", "name a type, or give no text, imatrix or tensor_types"
            )
        check_compiler()
        destination = _destination(output, several=len(goals) > 1)
        listener = run.Listener(report, lambda _, now: report(now.done, now.chunks))
        made = run.quantize(locate_unquantized(source, report), destination, goals, request, listener)
    return [quant.paths[0] for quant in made]


def _destination(output: StrPath, *, several: bool = False) -> Destination:
    arguments.path("output", output)
    return Destination.of(os.fsdecode(output), several=several)  # a Path would lose a folder's last slash


def _goals(types: str | Sequence[str], bpw: float | Sequence[float], size: int | Sequence[int]) -> list[Goal]:
    goals: list[Goal] = []
    for name in types.split(",") if isinstance(types, str) else _listed(types):
        if arguments.string("a type", name).upper() not in GOALS:
            refuse("a type", name, f"one of {', '.join(each for each in GOALS if not each.isdigit())}")
        goals.append(GOALS[name.upper()])
    for bits in _listed(bpw):
        if isinstance(bits, bool) or not isinstance(bits, Real) or not 1 <= float(bits) <= 32:
            refuse("bpw", bits, "a number from 1 to 32, or a list of them")
        goals.append(Target(bits=float(bits)))
    goals += [Target(size=arguments.whole("size", each, 1, _MAX_BYTES)) for each in _listed(size)]
    if not goals:
        raise InputError("there is no quant to make", "give types, bpw or size")
    return goals


def _listed(value: object) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes) else [value]


def _bytes(name: str, value: int | None) -> int | None:
    return None if value is None else arguments.whole(name, value, 1, _MAX_BYTES)


def _mapping(name: str, value: Mapping[str, Any] | None) -> dict[str, Any]:
    if not isinstance(value, Mapping | None) or not all(isinstance(key, str) and key for key in value or ()):
        refuse(name, value, "a dict whose keys are str")
    return dict(value or {})


def _type_rules(tensor_types: Mapping[str, str] | None) -> tuple[TypeRule, ...]:
    rules = []
    for pattern, name in _mapping("tensor_types", tensor_types).items():
        try:
            rules.append(TypeRule(re.compile(pattern, re.IGNORECASE), TensorType[str(name).upper()]))
        except (re.error, OverflowError, RecursionError, KeyError):
            refuse("tensor_types", {pattern: name}, 'regular expressions with types, as {"attn_v": "Q8_0"}')
    return tuple(rules)


def _keys(metadata: Mapping[str, Scalar] | None) -> tuple[tuple[str, Scalar], ...]:
    keys = _mapping("metadata", metadata)
    for key, value in keys.items():
        if type(value) not in (bool, int, float, str) or (type(value) is float and not abs(value) <= 1e38):
            refuse(f"metadata[{key!r:.80}]", value, "a bool, an int, a float that 32 bits hold, or a str")
        if re.search("[\ud800-\udfff]", f"{key}{value}"):
            refuse(f"metadata[{key!r:.80}]", value, "text that UTF-8 can hold")
    return tuple(keys.items())
