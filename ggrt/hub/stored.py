"""List and delete the models that are on this machine: downloads from the hub, and ggrt's conversions."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ggrt.errors import InputError
from ggrt.formats.shards import sibling_names
from ggrt.hub.choosing import Role, is_named_for, quant_of, role_of
from ggrt.hub.download import UNFINISHED
from ggrt.hub.llama_cache import cache_roots
from ggrt.hub.request import ModelRequest, last_use, own_folder
from ggrt.storage import cache_folder

if TYPE_CHECKING:
    from huggingface_hub import CachedRepoInfo, HFCacheInfo


class Kind(Enum):
    DOWNLOAD = "download"
    CONVERSION = "conversion"
    COMPANION = "companion"  # such as a projector that llama.cpp fetched
    SAFETENSORS = "safetensors"  # what conversions are made from
    UNFINISHED = "unfinished"


class Stored(NamedTuple):
    repository: str
    file: str  # a GGUF's path in the repository, or its first shard's; for the other kinds, their word
    kind: Kind
    paths: tuple[Path, ...]  # of every shard, in every snapshot

    @property
    def is_model(self) -> bool:
        return self.kind in (Kind.DOWNLOAD, Kind.CONVERSION)

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in set(map(Path.resolve, self.paths)))

    @property
    def last_used(self) -> float:
        """When ggrt last asked for it, or another program read it, as far as the file system tells."""
        return max(last_use(self.repository, self.file), *(path.stat().st_atime for path in self.paths))

    def answers(self, request: ModelRequest) -> bool:
        if request.repository.lower() != self.repository.lower():
            return False
        if request.file or self.kind is Kind.COMPANION:
            return request.file == self.file or not (request.file or request.quant)
        return request.quant in ("", self.file.upper()) or is_named_for(request.quant, self.file)


class Store:
    """What the caches held when this was made."""

    def __init__(self) -> None:
        from huggingface_hub import scan_cache_dir

        self._caches: list[HFCacheInfo] = [scan_cache_dir(root) for root in cache_roots() if root.is_dir()]
        found = defaultdict(list)
        repositories = [repo for cache in self._caches for repo in cache.repos if repo.repo_type == "model"]
        _warn_of_damaged({repo.repo_path.resolve() for repo in repositories})
        for files in (_conversions(), *map(_downloads, repositories)):
            for repository, file, kind, path in files:
                found[repository, file, kind].append(path)
        items = (Stored(*key, tuple(sorted(paths))) for key, paths in found.items())
        self.items = sorted(items, key=lambda item: (item.repository.lower(), not item.is_model, item.file))

    def name_of(self, item: Stored) -> str:
        """Return the shortest name that means this item alone."""
        request = ModelRequest(item.repository, quant_of(item.file))
        is_enough = request.quant and [each for each in self.items if each.answers(request)] == [item]
        return f"{item.repository}:{request.quant if is_enough else item.file}"

    def named(self, name: str, *, every: bool = False) -> list[Stored]:
        """Return what a name stands for. Unless `every` is given, that may include one model at most."""
        request = ModelRequest.parse(name)
        if not (items := [item for item in self.items if item.answers(request)]):
            raise InputError(f"{name} is not among the stored models", "`ggrt list` shows their names")
        if len(models := [self.name_of(item) for item in items if item.is_model]) > 1 and not every:
            raise InputError(f"{name} could be any of {', '.join(models):.400}", "name one, or give --all")
        return items

    def remove(self, items: Sequence[Stored]) -> int:
        """Delete items, and return the bytes freed. Content that is shared, or outside the cache, stays."""
        paths, freed = {path for item in items for path in item.paths}, 0
        for cache in self._caches:
            # The library deletes whatever a link leads to, which may be a file of the user's own.
            files = [
                file
                for repo in cache.repos
                for revision in repo.revisions
                for file in revision.files
                if file.file_path in paths and file.blob_path.parent.parent.samefile(repo.repo_path)
            ]
            paths -= {file.file_path for file in files}
            deletion = cache.delete_files(*files)
            deletion.execute()
            freed += deletion.expected_freed_size
        for path in paths:
            freed += path.lstat().st_size
            path.unlink()
        return freed


def _warn_of_damaged(sound: set[Path]) -> None:
    """Name the folders with GGUFs that the library has passed over, as it does for one broken link."""
    for folder in (folder for root in cache_roots() for folder in root.glob("models--*")):
        if folder.resolve() not in sound and any(folder.glob("snapshots/**/*.gguf")):
            logging.getLogger("ggrt").warning(
                "%s is damaged, so its models are left out; delete its broken links, or all of it", folder
            )


def _conversions() -> Iterator[tuple[str, str, Kind, Path]]:
    for path in cache_folder("models").glob("*/*/*.gguf"):
        if os.path.isfile(path):  # noqa: PTH113  (it never raises)
            yield "/".join(path.parts[-3:-1]), path.name, Kind.CONVERSION, path


def _downloads(repo: "CachedRepoInfo") -> Iterator[tuple[str, str, Kind, Path]]:
    """Yield a repository's files. Safetensors count only where ggrt has used the repository."""
    with suppress(InputError):  # a name with no owner is none that ggrt fetches
        name = ModelRequest.parse(repo.repo_id).repository
        for revision in repo.revisions:
            for path in (file.file_path for file in revision.files):
                file = path.relative_to(revision.snapshot_path).as_posix()
                if path.suffix == ".gguf":
                    kind = Kind.COMPANION if role_of(file) is Role.COMPANION else Kind.DOWNLOAD
                    yield name, sibling_names(file)[0], kind, path
                elif file.startswith("model") and path.suffix == ".safetensors" and own_folder(name).is_dir():
                    yield name, Kind.SAFETENSORS.value, Kind.SAFETENSORS, path
        for path in repo.repo_path.glob(f"blobs/*{UNFINISHED}"):
            yield name, Kind.UNFINISHED.value, Kind.UNFINISHED, path
