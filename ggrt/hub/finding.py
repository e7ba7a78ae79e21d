"""Answer a request for a model: from what answered it before, from the hub, or from the hub's cache."""

import difflib
import logging
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from ggrt.errors import GgrtError, InputError, ModelError
from ggrt.formats.shards import sibling_names
from ggrt.hub.choosing import choose_gguf, has_model, passed_over, quants_of
from ggrt.hub.download import Progress
from ggrt.hub.llama_cache import downloaded
from ggrt.hub.repository import Repository
from ggrt.hub.request import ModelRequest


def find(
    request: ModelRequest,
    conversions: Callable[[Repository], set[str]],
    progress: Progress | None,
    *,
    update: bool,
) -> Path | Repository:
    """Fetch the GGUF that a request names, or else return the repository that it can be made from.

    `conversions` gives the named types that the caller can make from a repository's other files. With
    `update`, the hub is asked again about a download.
    """

    def can_answer(snapshot: Repository) -> bool:
        return bool(_chosen(request, snapshot)) or (
            not request.file and request.conversion in conversions(snapshot)
        )

    if (path := request.earlier_answer()) and (not update or path.parent == request.converted.parent):
        return path
    cached = next(filter(can_answer, Repository.cached(request.repository)), None)
    repository = Repository.latest(request.repository, cached)

    if files := _chosen(request, repository):
        if missing := [file for file in files if file not in repository.files]:
            raise ModelError(
                f"{repository.name} lacks the shard {missing[0]}", "choose another quant or repository"
            )
        digests = {file: repository.files[file] for file in files}
        if path := downloaded(repository.name, repository.commit, digests):
            logging.getLogger("ggrt").info("using llama.cpp's download, %s", path)
        else:
            path, *_ = [repository.fetch_weights(file, progress) for file in files]
        if not repository.is_cached:  # a copy in the cache may lack the file that is to be preferred
            request.remember(path)
        return path
    if request.file:
        near = difflib.get_close_matches(request.file, repository.files, n=1)
        raise InputError(
            f"{repository.name} has no file {request.file}",
            f"did you mean {near[0]}?" if near else "check the name",
        )
    if not can_answer(repository):
        raise _nothing_to_fetch(repository, request.quant, conversions(repository))
    return repository


def _chosen(request: ModelRequest, repository: Repository) -> list[str]:
    if not request.file:
        return choose_gguf(repository.files, request.quant)
    return sibling_names(request.file) if request.file in repository.files else []


def _nothing_to_fetch(repository: Repository, quant: str, conversions: set[str]) -> GgrtError:
    if not has_model(repository.files) and not conversions:
        found = [file for file in repository.files if file.endswith(".gguf")]
        lack = f"only files that go with a model, such as {min(found)}" if found else "no GGUF"
        return ModelError(
            f"{repository.name} has {lack} and no safetensors model", "name a repository that has a model"
        )
    tags = quants_of(repository.files) | conversions
    remedy = f"choose one of {', '.join(sorted(tags))}" if tags else f"leave out :{quant}"
    possible, companions = passed_over(repository.files, quant)
    if possible:
        return InputError(
            f"{repository.name} has several {quant} files that may not be models: {', '.join(possible):.300}",
            f"name one, as in :{PurePosixPath(possible[0]).stem}",
        )
    if companions:
        return InputError(
            f"{repository.name} has {quant} only in files that go with a model, such as {companions[0]}",
            remedy,
        )
    return InputError(f"{repository.name} has no {quant}", remedy)
