"""Match a checkpoint's tensors with the model's, so that every mismatch is found before any is read."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ggrt.converting import fp8
from ggrt.converting.checkpoint import StoredTensor, list_tensors
from ggrt.converting.config import Config
from ggrt.converting.model import ModelSpec, WeightSpec
from ggrt.converting.mxfp4 import check_mxfp4, load_mxfp4
from ggrt.converting.transforms import Array, Load, Shape, Transform
from ggrt.errors import ModelError

# Names gain these with each class that a model is wrapped in before it is saved.
_WRAPPERS = re.compile(r"^(?:(?:model|transformer|language_model|backbone|bert)\.)*")
# The parts that see, hear or draft tokens, the tables and masks that old checkpoints stored, BERT's heads
# for pretraining, and the scales with which FP8 checkpoints round activations.
_NOT_NEEDED = re.compile(
    r"(?:(?:vision|audio)_tower|embed_(?:vision|audio)|vision_embedder|visual|multi_modal_projector|mtp)\..*"
    r"|.*\brotary_emb\.inv_freq|h\.\d+\.attn\.(?:masked_)?bias"
    r"|embeddings\.position_ids|cls\.(?:predictions|seq_relationship)\..*"
    r"|.*[._](?:(?:input|activation|[qkv])_scale|input_scale_ub)"
)


class PlannedTensor(NamedTuple):
    name: str
    shape: Shape
    pieces: Sequence[Load]  # each loads one expert, or else the whole
    mxfp4: bool = False  # the pieces are its bytes already


def plan_tensors(folder: Path, model: ModelSpec) -> list[PlannedTensor]:
    checkpoint = _Checkpoint(folder)
    planned = _plan_each(checkpoint, model.weights()) + _plan_mtp(checkpoint, model)
    if unused := checkpoint.unused(model.ignored):
        raise ModelError(
            f"{folder}: tensor {min(unused)!r:.80} is no part of the {model.architecture} model "
            "that config.json describes",
            "look for a GGUF of this model",
        )
    tables = model.rope.tables.items()
    return planned + [PlannedTensor(f"{name}.weight", table.shape, [table.copy]) for name, table in tables]


def bare_name(stored: str) -> str:
    name = _WRAPPERS.sub("", stored)
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")


def is_needed(bare: str) -> bool:
    return not _NOT_NEEDED.fullmatch(bare)


def _endings(weight: WeightSpec) -> tuple[str, ...]:
    """Return the endings that a tensor's name may have: a layer's `.weight`, or none for a bare parameter."""
    return ("_blocks",) if weight.mxfp4 else (".weight", "")


def _plan_mtp(checkpoint: "_Checkpoint", model: ModelSpec) -> list[PlannedTensor]:
    """Plan the MTP block, if the checkpoint has one. The model is sound without it, so a fault only warns."""
    if not (model.mtp and checkpoint.has([".weight"], model.mtp.weights[0])):
        return []
    weights = (each._replace(name=f"blk.{model.sizes.blocks}.{each.name}") for each in model.mtp.weights)
    try:
        return _plan_each(checkpoint, weights)
    except ModelError as error:
        logging.getLogger("ggrt").warning("the MTP block is left out: %s", error.cause)
        return []


def _plan_each(checkpoint: "_Checkpoint", weights: Iterable[WeightSpec]) -> list[PlannedTensor]:
    ways: dict[tuple[str, str], list[WeightSpec]] = {}
    for weight in weights:
        ways.setdefault((weight.name, weight.suffix), []).append(weight)
    planned: list[PlannedTensor] = []
    for choices in ways.values():
        found = next((weight for weight in choices if checkpoint.has(_endings(weight), weight)), None)
        if found or not choices[0].optional:
            planned += _plan(checkpoint, found or choices[0])
    return planned


def _plan(checkpoint: "_Checkpoint", weight: WeightSpec) -> Iterator[PlannedTensor]:
    def planned(kind: str, shape: Shape, loads: list[Load]) -> PlannedTensor:
        pieces = [partial(_transformed, load, weight.transforms) for load in loads]
        shape = (weight.experts, *shape) if weight.experts else shape
        return PlannedTensor(
            f"{weight.name}.{kind}".removesuffix("."), shape, pieces, weight.mxfp4 and kind == "weight"
        )

    if weight.mxfp4:
        yield planned("weight", weight.shape, checkpoint.mxfp4(weight))
    else:
        yield planned(weight.suffix, weight.shape, checkpoint.floats(_endings(weight), weight, weight.shape))
    biases = (".bias", "_bias")
    may_be_biased = weight.name.startswith("blk.") and len(weight.shape) == 2 and not weight.experts
    if weight.biased or (may_be_biased and checkpoint.has(biases, weight)):
        yield planned("bias", weight.shape[:1], checkpoint.floats(biases, weight, weight.shape[:1]))


def _transformed(load: Load, transforms: Sequence[Transform]) -> Array:
    values = load()
    with np.errstate(all="ignore"):  # what is not finite is refused as it is encoded
        for transform in transforms:
            values = transform.apply(values)
    return values


def _stored_shape(weight: WeightSpec, shape: Shape) -> Shape:
    for transform in reversed(weight.transforms):
        shape = transform.shape_before(shape)
    return shape


class _Checkpoint:
    """The stored tensors by their bare names, and which of them have been asked for."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._tensors: dict[str, StoredTensor] = {}
        self._used: set[str] = set()
        self._block = fp8.stated_block(Config.read(folder / "config.json"))
        for tensor in list_tensors(folder):
            name = bare_name(tensor.name)
            if name in self._tensors and is_needed(name):
                raise ModelError(
                    f"{tensor.path}: tensor {tensor.name!r:.80} is stored twice", "download the model again"
                )
            self._tensors[name] = tensor

    def has(self, endings: Sequence[str], weight: WeightSpec) -> bool:
        return any(weight.source.format(expert=0) + ending in self._tensors for ending in endings)

    def floats(self, endings: Sequence[str], weight: WeightSpec, shape: Shape) -> list[Load]:
        shape = _stored_shape(weight, shape)
        if weight.experts and "{expert}" not in weight.source:
            return self._loads(weight.source, endings, (weight.experts, *shape), stacked=True)
        sources = (weight.source.format(expert=expert) for expert in range(weight.experts or 1))
        return [load for source in sources for load in self._loads(source, endings, shape)]

    def mxfp4(self, weight: WeightSpec) -> list[Load]:
        codes, scales = self._take(weight.source, ["_blocks"]), self._take(weight.source, ["_scales"])
        check_mxfp4(codes, scales, (weight.experts, *_stored_shape(weight, weight.shape)))
        return [
            partial(load_mxfp4, *pair) for pair in zip(codes.unstacked(), scales.unstacked(), strict=True)
        ]

    def unused(self, ignored: Sequence[str]) -> list[str]:
        names = filter(is_needed, self._tensors.keys() - self._used)
        return [self._tensors[name].name for name in names if not name.startswith(tuple(ignored))]

    def _loads(
        self, source: str, endings: Sequence[str], shape: Shape, *, stacked: bool = False
    ) -> list[Load]:
        """Return a function that loads a tensor, or one for each expert in it."""
        tensor = self._take(source, endings)
        if tensor.dtype != fp8.FP8:
            tensor.check(shape)
            return [each.load for each in (tensor.unstacked() if stacked else [tensor])]
        tensor.check(shape, [fp8.FP8])
        scales = self._take(source, [ending + scale for ending in endings for scale in fp8.SCALE_ENDINGS])
        return fp8.scaled_loads(tensor, scales, self._block)

    def _take(self, source: str, endings: Sequence[str]) -> StoredTensor:
        for name in (source + ending for ending in endings):
            if name in self._tensors:
                self._used.add(name)
                return self._tensors[name]
        raise ModelError(
            f"{self._folder}: tensor {source}{endings[0]} is missing", "download the model again"
        )
