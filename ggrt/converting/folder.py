"""Convert a folder: describe the model, plan its tensors, then write them one at a time."""

import logging
import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import gguf

from ggrt.converting.authorship import general_keys, origin_of
from ggrt.converting.checkpoint import list_tensors
from ggrt.converting.config import Config
from ggrt.converting.encoding import OUTPUT_TYPES, choose_types
from ggrt.converting.families import read_model, text_config
from ggrt.converting.generation import read_sampling
from ggrt.converting.model import ModelSpec
from ggrt.converting.plan import PlannedTensor, plan_tensors
from ggrt.converting.pooling import with_pooling
from ggrt.converting.templates import read_chat_templates
from ggrt.converting.vocabulary import Value, read_vocabulary
from ggrt.converting.writing import write_gguf
from ggrt.errors import InputError, ModelError
from ggrt.formats.blocks import TensorType
from ggrt.formats.model_file import MODEL

_PHI3 = re.compile("(phi)-?3", re.IGNORECASE)


class _Description(NamedTuple):
    model: ModelSpec
    metadata: dict[str, Value]
    is_phi3: bool


def check_folder(folder: Path) -> None:
    """Refuse a model that cannot be converted, going by its small files. The weights need not be there."""
    _describe(folder)


def is_encoder(folder: Path) -> bool:
    """Tell from its config.json whether a model is an encoder, such as BERT."""
    return read_model(text_config(Config.read(folder / "config.json"))).keys.get("attention.causal") is False


def exact_type(folder: Path) -> TensorType:
    """Return the type of most of a checkpoint's weights, which a conversion keeps to the bit."""
    counts = Counter[str]()
    for tensor in list_tensors(folder):
        counts[tensor.dtype] += math.prod(tensor.shape)
    return max(TensorType.F32, TensorType.F16, TensorType.BF16, key=lambda kind: counts[kind.name])


def convert_folder(
    folder: Path,
    destination: Path,
    tensor_type: TensorType = TensorType.Q8_0,
    progress: Callable[[int, int], None] | None = None,
    *,
    replace: bool = True,
    stated: Mapping[str, Any] | None = None,
) -> None:
    """Convert a checkpoint to a GGUF, written whole or not at all.

    `progress` is given the bytes written and their total. `stated` corrects what the model card says.
    """
    if tensor_type not in OUTPUT_TYPES:
        choices = ", ".join(choice.name for choice in OUTPUT_TYPES)
        raise InputError(f"ggrt cannot convert to {tensor_type.name}", f"choose one of {choices}")
    model, metadata, is_phi3 = _describe(folder)
    planned = plan_tensors(folder, model)
    _warn_if_headless(folder, model, planned)
    metadata |= model.metadata(with_mtp=any(".nextn." in tensor.name for tensor in planned))
    general = general_keys(folder, planned, stated or {})
    general["general.name"] = _marked(str(general["general.name"]), is_phi3=is_phi3)
    metadata = general | metadata | general  # first in the file, and last in precedence
    mxfp4 = any(tensor.mxfp4 for tensor in planned)
    file_type = gguf.LlamaFileType.MOSTLY_MXFP4_MOE if mxfp4 else OUTPUT_TYPES[tensor_type]
    metadata["general.file_type"] = int(file_type)
    entries = list(zip(planned, choose_types(model, planned, tensor_type), strict=True))
    write_gguf(folder, model, metadata, entries, destination, MODEL, progress, replace=replace)


def _describe(folder: Path) -> _Description:
    try:
        if not folder.is_dir():
            raise ModelError(f"{folder}: there is no such folder", "name the one that holds config.json")
        config = text_config(Config.read(folder / "config.json"))
        model = read_model(config)
        vocabulary = read_vocabulary(folder, config, model.sizes.tokens)
        templates, name = read_chat_templates(folder), origin_of(folder).rpartition("/")[2]
        model = with_pooling(model, folder, config, name, cast(list[str], vocabulary["tokens"]))
    except OSError as error:
        raise ModelError(f"{folder}: {error.strerror}", "check the path and its permissions") from None
    metadata: dict[str, Value] = {
        "general.type": "model",
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
        **model.metadata(),
        **{f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()},
        **templates,
        **read_sampling(folder),
    }
    is_phi3 = (model.architecture == "phi3" and vocabulary["model"] == "llama") or bool(_PHI3.search(name))
    return _Description(model, metadata, is_phi3)


def _warn_if_headless(folder: Path, model: ModelSpec, planned: Sequence[PlannedTensor]) -> None:
    """Warn of a head that is neither there nor tied. In a GGUF, that looks like a tied one."""
    expected = any(weight.name == "output" for weight in model.ends)
    absent = all(tensor.name != "output.weight" for tensor in planned)
    if (
        expected
        and absent
        and text_config(Config.read(folder / "config.json")).get("tie_word_embeddings") is False
    ):
        logging.getLogger("ggrt").warning(
            "%s: this model has no head, so it can embed text but not write it", folder
        )


def _marked(name: str, *, is_phi3: bool) -> str:
    """Only by its name does a runtime know that special tokens swallow the whitespace after them.

    So Phi-3's name must say so, and a card must not make another model's say so.
    """
    if not is_phi3:
        return _PHI3.sub(r"\1 3", name)
    return name if _PHI3.search(name) else f"{name} (Phi-3)"
