"""Find a base and its quants among the files and folders that a user names."""

import logging
from collections.abc import Sequence
from pathlib import Path

from ggrt.errors import InputError
from ggrt.evaluate.summary import sizes_by_type
from ggrt.formats.blocks import TensorType
from ggrt.formats.gguf_file import GgufFile
from ggrt.formats.model_file import MODEL, read_model_file
from ggrt.formats.naming import model_name, stem
from ggrt.formats.shards import ShardName
from ggrt.hub.choosing import Role, role_of
from ggrt.storage import unfinished_in

_BASE_TYPES = TensorType.F32, TensorType.BF16, TensorType.F16  # the likeliest to be the original first

_log = logging.getLogger("ggrt")


def find_models(paths: Sequence[Path]) -> tuple[Path, list[Path]]:
    """Return the base, which is the first path or lies in it, and the quants. A folder's go by size."""
    if len(paths) > 1 and not any(path.is_dir() for path in paths):
        return paths[0], list(paths[1:])
    listed = {path: _models_in(path) for path in paths if path.is_dir()}
    first = paths[0]
    base = _base_among(first, listed[first]) if first in listed else read_model_file(first)
    quants = [path for path in paths[1:] if path not in listed]
    for model in (model for models in listed.values() for model in models):
        if _kind(model) != _kind(base):
            _log.warning("%s is left out, as it is no quant of %s", model.path, base.path)
        elif not any(path.exists() and path.samefile(model.path) for path in [*base.paths, *quants]):
            quants.append(model.path)
    if not quants:
        raise InputError(f"there is nothing to compare with {base.path}", "name its quants, or their folder")
    return base.path, quants


def _models_in(folder: Path) -> list[GgufFile]:
    """Read a folder's models, the largest first. On the hub, one in shards often has a folder of its own."""
    if unfinished := unfinished_in(folder):
        _log.warning("%s is an unfinished file; finish its run or remove it before you upload", unfinished[0])
    shards = [path for path in folder.glob("[!.]*/[!.]*.gguf") if ShardName.parse(path.name)]
    named: dict[Path, Path] = {}
    for path in sorted([*folder.glob("[!.]*.gguf"), *shards]):
        if role_of(path.name) is not Role.COMPANION:  # such as an imatrix, which need not be a GGUF
            named.setdefault(path.with_name(stem(path.name)) if ShardName.parse(path.name) else path, path)
    models = []
    for path in named.values():
        # A damaged file, or one whose first shard is missing, is refused here and not passed over.
        if MODEL.recognises(read_model_file(path, with_tensors=False).path):
            models.append(read_model_file(path))
    return sorted((model for model in models if model.tensors), key=disk_size, reverse=True)


def disk_size(model: GgufFile) -> int:
    return sum(path.stat().st_size for path in model.paths)


def _base_among(folder: Path, models: Sequence[GgufFile]) -> GgufFile:
    bases = [model for model in models if set(sizes_by_type(model)) <= set(_BASE_TYPES)]
    remedy = "name the base before the folder"
    if not bases:
        raise InputError(f"{folder} has no model in F16, BF16 or F32 to be the base", remedy)
    base = min(bases, key=lambda model: _BASE_TYPES.index(next(iter(sizes_by_type(model)))))
    if others := [model for model in bases if model_name(model) != model_name(base)]:
        raise InputError(f"either of {base.path} and {others[0].path} could be the base", remedy)
    _log.info("the base is %s", base.path)
    return base


def _kind(model: GgufFile) -> tuple[object, ...]:
    """Return what all quants of one model share, whichever converter made them."""
    keys = model.metadata
    architecture = keys.text("general.architecture")
    sizes = (str(keys.get(f"{architecture}.{key}")) for key in ("block_count", "embedding_length"))
    return architecture, *sizes, keys.texts("tokenizer.ggml.tokens", [])
