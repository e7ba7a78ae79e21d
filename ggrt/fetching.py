"""Get the GGUF for a name on the hub. A repository that has only safetensors is converted, once."""

import logging
import shutil
import tempfile
from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from ggrt.errors import InputError, ModelError
from ggrt.formats.blocks import TensorType
from ggrt.hub import ModelRequest, Progress, Repository, find, is_hub_name
from ggrt.hub.choosing import choose_gguf
from ggrt.quantizing.mixes import Mix
from ggrt.storage import ANY_FILE, Output

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_ORIGINAL = "unquantized"  # names a note. The quants that users name are in upper case.
# What a conversion reads besides the weights.
_SMALL_FILES = (
    *("config.json", "generation_config.json", "README.md", _INDEX),
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "vocab.txt", "special_tokens_map.json"),
    *("modules.json", "*_Pooling/config.json", "sentence_bert_config.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)


def locate(model: str | Path, progress: Progress | None = None) -> Path:
    """Return the file that a path or a name on the hub stands for. A `Path` is never such a name."""
    return fetch_model(model, progress) if isinstance(model, str) and is_hub_name(model) else Path(model)


def locate_unquantized(model: str | Path, progress: Progress | None = None) -> Path:
    """As `locate`, for a model to quantize or to measure against. A name with no quant means the original."""
    is_name = isinstance(model, str) and is_hub_name(model)
    return fetch_unquantized(str(model), progress) if is_name else Path(model)


def fetch_unquantized(spec: str, progress: Progress | None = None) -> Path:
    request = ModelRequest.parse(spec)
    if request.quant or request.file:
        return fetch_model(spec, progress)
    return _fetch_original(request, progress)


def _fetch_original(request: ModelRequest, progress: Progress | None) -> Path:
    """Return a repository's checkpoint in its own type, or else its GGUF of floats."""
    original = request._replace(quant=_ORIGINAL)
    if not (path := original.earlier_answer()):
        repository = _latest(request.repository, lambda each: _has_checkpoint(each) or bool(_floats_of(each)))
        if _has_checkpoint(repository):
            from ggrt.converting import exact_type

            exact = exact_type(_fetch_checkpoint(repository, progress))
            path = request._replace(quant=exact.name).converted
            if path.exists() and not _describes_itself(path):
                # That one stays as it is, since stored work may know it by its bytes.
                path = path.with_name(path.name.removesuffix(f"-{exact.name}.gguf") + f".{exact.name}.gguf")
            _check_writable(path.parent)
            _convert(repository, exact.name, path, progress)
        elif quant := _floats_of(repository):
            path = fetch_model(f"{repository.name}:{quant}", progress)
        else:
            raise ModelError(
                f"{repository.name} has no safetensors, and no GGUF in F16, BF16 or F32",
                "name the original model's repository, or a quant after a colon",
            )
        original.remember(path)
    request.note_use(path)
    return path


def _describes_itself(conversion: Path) -> bool:
    """Tell whether a conversion has its model card's keys, which those of ggrt 0.1.0 lack."""
    from ggrt.formats.gguf_file import read_gguf

    return "general.source.repo_url" in read_gguf(conversion).metadata


def fetch_checkpoint(name: str, progress: Progress | None = None) -> Path:
    """Return a folder that has the safetensors model, or the PEFT adapter, of `OWNER/NAME`."""
    from ggrt.converting import adapter

    def has_adapter(repository: Repository) -> bool:
        return adapter.CONFIG in repository.files and adapter.WEIGHTS in repository.files

    if (request := ModelRequest.parse(name)).quant or request.file:
        raise InputError(f"{name} names a GGUF, and not a checkpoint", f"give {request.repository} alone")
    repository = _latest(request.repository, lambda each: _has_checkpoint(each) or has_adapter(each))
    if _has_checkpoint(repository):
        return _fetch_checkpoint(repository, progress)
    if not has_adapter(repository):
        raise ModelError(f"{repository.name} has no safetensors model", "name a repository that has one")
    repository.fetch(adapter.CONFIG)
    return repository.fetch_weights(adapter.WEIGHTS, progress).parent


def _latest(name: str, will_do: Callable[[Repository], bool]) -> Repository:
    return Repository.latest(name, next(filter(will_do, Repository.cached(name)), None))


def _floats_of(repository: Repository) -> str | None:
    return next((quant for quant in ("F32", "BF16", "F16") if choose_gguf(repository.files, quant)), None)


def fetch_model(spec: str, progress: Progress | None = None, *, update: bool = False) -> Path:
    """Return the GGUF that `spec` names, or its first shard. The first call downloads or converts it.

    `progress` is given bytes done and their total. It starts again for each large file and for a conversion.
    With `update`, a download is made again if the hub has a newer one.
    """
    request = ModelRequest.parse(spec)
    found = find(request, partial(_conversions_of, request), progress, update=update)
    path = found if isinstance(found, Path) else _converted(request, found, progress)
    request.note_use(path)
    return path


def _converted(request: ModelRequest, checkpoint: Repository, progress: Progress | None) -> Path:
    from ggrt.converting import is_encoder

    _check_writable(request.converted.parent)
    # An encoder is small, and its vectors are compared with those that the original has made.
    exact = not request.quant and is_encoder(checkpoint.fetch("config.json").parent)
    chosen = request._replace(quant="F16") if exact else request
    _convert(checkpoint, chosen.conversion, chosen.converted, progress)
    if exact:
        request.remember(chosen.converted)
    return chosen.converted


def fetch_config(name: str) -> Path:
    """Return a folder that has the config.json of `OWNER/NAME`. A copy in the hub's cache will do."""
    name = ModelRequest.parse(name).repository
    cached = (each for each in Repository.cached(name) if "config.json" in each.files)
    repository = next(cached, None) or Repository.look_up(name, patient=True)
    if "config.json" not in repository.files:
        raise ModelError(f"{name} has no config.json", "name a repository that has a safetensors model")
    return repository.fetch("config.json").parent


def _conversions_of(request: ModelRequest, repository: Repository) -> set[str]:
    """Return the named types that a repository can be converted to, which are none without a checkpoint.

    One that needs calibration counts only if it is asked for, so that it is refused with its reason.
    """
    names = {
        name for name, mix in Mix.__members__.items() if name == request.quant or not mix.needs_importance
    }
    return names if _has_checkpoint(repository) else set()


def _has_checkpoint(repository: Repository) -> bool:
    files = repository.files
    is_checkpoint = "config.json" in files and (_WEIGHTS in files or _INDEX in files)
    return is_checkpoint and (not repository.is_cached or _has_all_weights(repository))


def _has_all_weights(snapshot: Repository) -> bool:
    """Tell whether a checkpoint in the hub's cache has every shard that its index names."""
    from ggrt.converting import shard_names

    try:
        return all(shard in snapshot.files for shard in shard_names(snapshot.folder))
    except ModelError:
        return False


def _fetch_checkpoint(repository: Repository, progress: Progress | None) -> Path:
    """Fetch a checkpoint. What can be refused is refused before the weights are fetched."""
    from ggrt.converting import check_folder, shard_names

    folder = repository.folder
    for file in repository.files:
        if any(fnmatchcase(file, pattern) for pattern in _SMALL_FILES):
            repository.fetch(file)
    check_folder(folder)
    for shard in [_WEIGHTS] if _WEIGHTS in repository.files else shard_names(folder):
        repository.fetch_weights(shard, progress)
    return folder


def _convert(repository: Repository, type_name: str, destination: Path, progress: Progress | None) -> None:
    from ggrt.converting import OUTPUT_TYPES, convert_folder, exact_type

    folder, mix = _fetch_checkpoint(repository, progress), Mix[type_name]
    if mix.needs_importance:
        raise InputError(
            f"{repository.name} has no {type_name}, and making {type_name} needs calibration",
            "choose :IQ3_S or :Q2_K, or make it with `ggrt convert` and `ggrt quantize -f TEXT`",
        )
    # Runs that start together take turns, and all but the first find the work done.
    with Output(destination, ANY_FILE, wait=-1) as output:
        if output.replaces_a_file:
            return
        logging.getLogger("ggrt").info(
            "converting %s to %s, once, as %s", repository.name, type_name, destination
        )
        scratch = output.scratch_path()
        scratch.mkdir()
        try:
            converted, is_direct = scratch / "model.gguf", mix.base in OUTPUT_TYPES
            convert_folder(folder, converted, mix.base if is_direct else exact_type(folder), progress)
            if is_direct:
                output.adopt(converted.rename(output.scratch_path()))  # from beside it, this is no copy
            else:
                _quantize(converted, output, mix, progress)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def _quantize(source: Path, output: Output, mix: Mix, progress: Progress | None) -> None:
    from ggrt.converting.encoding import keeps_f16
    from ggrt.quantizing.choosing import types_of_mix
    from ggrt.quantizing.importance import UNIFORM
    from ggrt.quantizing.matrices import matrices_of
    from ggrt.quantizing.recipe import Recipe
    from ggrt.quantizing.slabs import Quant
    from ggrt.quantizing.writing import write_quants
    from ggrt.runtime.header import Header

    model = Header.read(source, any_kind=True)
    # gpt-oss comes with its experts quantized, and they stay as they are.
    matrices = [matrix for matrix in matrices_of(model) if not matrix.type.quantized]
    types = types_of_mix(mix, model.hyperparameters, matrices, calibrated=False)
    for matrix in matrices:
        if keeps_f16(model.hyperparameters.architecture, matrix.name, makes_logits=matrix.makes_logits):
            types[matrix] = TensorType.F16
    write_quants([Quant(Recipe(model.file, types, mix.file_type, UNIFORM), [output])], progress=progress)


def _check_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(
            f"cannot write to {folder}: {error.strerror}",
            "free some space or set GGRT_CACHE to another folder",
        ) from None
