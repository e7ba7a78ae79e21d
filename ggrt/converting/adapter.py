"""Convert a PEFT LoRA adapter. Its base model's config.json says what each tensor becomes in a GGUF."""

import math
import os
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import regex

from ggrt.converting.checkpoint import StoredTensor, tensors_in
from ggrt.converting.config import Config
from ggrt.converting.families import read_model, text_config
from ggrt.converting.model import WeightSpec
from ggrt.converting.plan import PlannedTensor, bare_name, is_needed
from ggrt.converting.transforms import TRANSPOSED, Array, Shape, Transform
from ggrt.converting.vocabulary import Value
from ggrt.converting.writing import write_gguf
from ggrt.errors import InputError, ModelError, use
from ggrt.formats import adapter as gguf_adapter
from ggrt.formats.blocks import TensorType

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_LINEAR, _LOOKUP = (".lora_A.weight", ".lora_B.weight"), (".lora_embedding_A", ".lora_embedding_B")
_BASE_COPY = ".base_layer.weight"  # which PEFT saves with an adapted embedding, in case it was resized
_MERGE = "merge it into its base with PEFT's merge_and_unload(), and convert the result"
# The settings that make an adapter more than a sum of products, with what each stands for.
_VARIANTS = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "Arrow's routing",
    "lora_bias": "biases",
    "alora_invocation_tokens": "activation by tokens",
    "invocation_string": "activation by tokens",
    "modules_to_save": "whole modules of its own",
    "trainable_token_indices": "trained tokens",
    "layer_replication": "repeated layers",
    "target_parameters": "target_parameters",
    "ensure_weight_tying": "tied adapters",
}
_PLAIN_STARTS = True, False, "gaussian", "eva", "orthogonal"  # the others change the base model's weights


def is_adapter(folder: Path) -> bool:
    """Tell an adapter's folder from a model's. A merged model may still have an adapter's files beside it."""
    return os.path.isfile(folder / CONFIG) and not any(folder.glob("model*.safetensors"))  # noqa: PTH113  (it never raises)


def base_of(folder: Path) -> str:
    """Return the folder or the repository that an adapter names as its base."""
    return _read_config(folder).text("base_model_name_or_path", "")


def convert_adapter(
    folder: Path,
    base: Path,
    destination: Path,
    tensor_type: TensorType,
    progress: Callable[[int, int], None] | None = None,
    *,
    replace: bool = True,
) -> None:
    """Write an adapter as a GGUF, whole or not at all. Of the `base` folder, only config.json is read."""
    if tensor_type not in gguf_adapter.TYPES:
        choices = ", ".join(kind.name for kind in gguf_adapter.TYPES)
        raise InputError(f"an adapter cannot be {tensor_type.name}", f"choose one of {choices}")
    adapter, model = _Adapter(folder), read_model(text_config(Config.read(base / "config.json")))
    planned = {tensor.name: tensor for weight in model.weights() for tensor in adapter.plan(weight)}
    adapter.refuse_unused(model.architecture)
    keys: dict[str, Value] = {
        "general.type": "adapter",
        "adapter.type": "lora",
        gguf_adapter.ALPHA: adapter.alpha,
    }
    entries = [
        (tensor, TensorType.F16 if tensor.shape[-1] % tensor_type.block_size else tensor_type)
        for tensor in planned.values()
    ]
    write_gguf(folder, model, keys, entries, destination, gguf_adapter.ADAPTER, progress, replace=replace)


def _read_config(folder: Path) -> Config:
    config = Config.read(folder / CONFIG)
    found = [meaning for key, meaning in _VARIANTS.items() if config.get(key)]
    if (method := config.text("peft_type", "LORA")) != "LORA":
        found.append(f"{method!r:.40} in place of LoRA")
    if config.text("bias", "none") != "none":
        found.append("biases")
    if "init_lora_weights" in config and (start := config.get("init_lora_weights")) not in _PLAIN_STARTS:
        found.append(f"a base that {start!r:.40} has changed")
    if found:
        raise ModelError(
            f"{config.path}: the adapter has {found[0]}, which a GGUF adapter cannot express", _MERGE
        )
    return config


class _Arrangement(NamedTuple):
    """What a weight's transforms do: they take these rows and columns of a stored matrix, times a factor."""

    stored: Shape
    rows: Array
    columns: Array
    factor: float


@cache
def _arrangement(transforms: tuple[Transform, ...], shape: Shape) -> _Arrangement | None:
    """Find what transforms do by applying them to matrices of indices. None if it is anything else."""
    transforms = tuple(each for each in transforms if each is not TRANSPOSED)  # PEFT's pairs never are
    stored = shape
    for transform in reversed(transforms):
        stored = transform.shape_before(stored)
    if len(stored) != 2:
        return None
    if not transforms:  # as for an embedding, whose matrix of indices would take gigabytes
        return _Arrangement(stored, np.arange(stored[0]), np.arange(stored[1]), 1.0)

    def applied(values: Array) -> Array:
        values = np.broadcast_to(values.astype(np.float32), stored)
        for transform in transforms:
            values = transform.apply(values)
        return values

    factor = float(applied(np.ones(1))[0, 0])
    by_row, by_column = (applied(indices + 1) for indices in np.indices(stored, sparse=True))
    rows, columns = (np.rint(each / factor).astype(int) - 1 for each in (by_row[:, 0], by_column[0]))
    expected = (by_row, rows[:, None]), (by_column, columns)
    is_plain = all(
        np.allclose(found, np.float32(factor * (indices + 1)), 1e-6, 0) for found, indices in expected
    )
    return _Arrangement(stored, rows, columns, factor) if is_plain else None


class _Adapter:
    """PEFT's tensors by their bare names, and which of them have been asked for."""

    def __init__(self, folder: Path) -> None:
        self._path, self._config = folder / WEIGHTS, _read_config(folder)
        named = ((bare_name(each.name.removeprefix("base_model.")), each) for each in tensors_in(self._path))
        self._tensors = {name: tensor for name, tensor in named if is_needed(name)}
        self._used: set[str] = set()
        # A GGUF has one alpha, which is divided by each pair's rank. A pair that needs another is scaled.
        rank = self._config.integer("r", 8)
        self.alpha = self._scale("", rank) * rank

    def plan(self, weight: WeightSpec) -> Iterator[PlannedTensor]:
        """Yield the pair for one of the model's weights, if the adapter has one."""
        lookup = f"{weight.name}.weight" == gguf_adapter.EMBEDDING
        endings = _LOOKUP if lookup else _LINEAR
        modules = [weight.source.format(expert=expert) for expert in range(weight.experts or 1)]
        if not any(module + ending in self._tensors for module in modules for ending in endings):
            return
        pairs = [[self._take(module + ending) for ending in endings] for module in modules]
        if not (arranged := len(weight.shape) == 2 and _arrangement(weight.transforms, weight.shape)):
            raise ModelError(f"{self._path}: a GGUF adapter cannot change {modules[0]}", _MERGE)
        rank = max([1, *pairs[0][0].shape[:1]])
        outputs, inputs = arranged.stored[::-1] if lookup else arranged.stored
        for module, (first, second) in zip(modules, pairs, strict=True):
            first.check((rank, inputs))
            second.check((outputs, rank))
            if module + _BASE_COPY in self._tensors:
                self._take(module + _BASE_COPY).check(arranged.stored)

        def down(first: StoredTensor) -> Array:
            return first.load().T[arranged.rows] if lookup else first.load()[:, arranged.columns]

        def up(first: StoredTensor, second: StoredTensor) -> Array:
            module = first.name.removeprefix("base_model.model.").removesuffix(endings[0])
            factor = arranged.factor * self._scale(module, rank) * rank / self.alpha
            with np.errstate(all="ignore"):  # what is not finite is refused as it is encoded
                values = second.load().astype(np.float32) * np.float32(factor)
            return values[arranged.columns if lookup else arranged.rows]

        (rows, columns), experts = weight.shape, (weight.experts,) if weight.experts else ()
        shapes = ((rows, rank), (columns, rank)) if lookup else ((rank, columns), (rows, rank))
        loads = [partial(down, first) for first, _ in pairs], [partial(up, *pair) for pair in pairs]
        for half, shape, pieces in zip((gguf_adapter.DOWN, gguf_adapter.UP), shapes, loads, strict=True):
            yield PlannedTensor(f"{weight.name}.weight{half}", (*experts, *shape), pieces)

    def refuse_unused(self, architecture: str) -> None:
        if unused := sorted(self._tensors.keys() - self._used):
            raise ModelError(
                f"{self._path}: tensor {self._tensors[unused[0]].name!r:.120} is not half of a pair "
                f"for a matrix of the {architecture} model that its base describes",
                use("give the right", base=None),
                _MERGE,
            )
        if not self._used:
            raise ModelError(f"{self._path}: the adapter changes nothing in a language model", "name another")

    def _take(self, name: str) -> StoredTensor:
        if name not in self._tensors:
            raise ModelError(f"{self._path}: tensor {name} is missing", "download the adapter again")
        self._used.add(name)
        return self._tensors[name]

    def _scale(self, module: str, rank: int) -> float:
        """Return what PEFT multiplies a module's product by."""
        config, patterns = self._config, self._config.section("alpha_pattern")
        try:
            key = next(
                (key for key in patterns if regex.fullmatch(rf"(.*\.)?({key})", module, timeout=1)), None
            )
        except (regex.error, TimeoutError):
            config.refuse("alpha_pattern", "keyed by simple regular expressions")
        alpha = config.scale("lora_alpha", 8) if key is None else patterns.scale(key)
        return alpha / (math.sqrt(rank) if config.flag("use_rslora", False) else rank)
