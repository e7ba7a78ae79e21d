"""List the files of one commit of a repository, as the hub has them or as its cache does."""

import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ggrt.errors import ModelError
from ggrt.formats.shards import sibling_names
from ggrt.hub.download import Progress, cache_of, download
from ggrt.hub.failures import HubUnavailableError, Retries, explaining
from ggrt.hub.llama_cache import cache_roots

_PATIENT_SECONDS = 30
_IMPATIENT_SECONDS = 5
# A name from the hub becomes a path here, and must stay inside its snapshot on every system.
_UNSAFE_NAME = re.compile(r"[\\:]|(^|/)\.{0,2}(/|$)")

_log = logging.getLogger("ggrt")


@dataclass(frozen=True)
class Repository:
    name: str
    commit: str
    files: Mapping[str, str | None]  # each with its SHA-256, where the hub gives one
    snapshot: Path | None = None  # if only the files in this folder of a cache are listed

    @classmethod
    def look_up(cls, name: str, *, patient: bool) -> Self:
        """Ask the hub for the latest commit. Only if `patient` is a busy hub waited for."""
        from huggingface_hub import HfApi

        _log.info("looking up %s on the Hugging Face hub", name)
        timeout = _PATIENT_SECONDS if patient else _IMPATIENT_SECONDS
        with explaining(name):
            info = Retries(patient=patient).call(
                lambda: HfApi().model_info(name, files_metadata=True, timeout=timeout)
            )
        if not info.sha or not info.sha.isalnum():
            raise HubUnavailableError(f"the hub named no commit of {name}", "check HF_ENDPOINT and any proxy")
        files = {
            file.rfilename: file.lfs.sha256 if file.lfs else None
            for file in info.siblings or ()
            if file.rfilename.isprintable() and not _UNSAFE_NAME.search(file.rfilename)
        }
        return cls(name, info.sha, files)

    @classmethod
    def latest(cls, name: str, cached: Self | None) -> Self:
        """Ask the hub for the latest commit. If that fails, a `cached` one will do."""
        try:
            return cls.look_up(name, patient=cached is None)
        except ModelError as error:
            if cached is None:
                raise
            _log.info("%s, so the copy in the Hugging Face cache is used", error.cause)
            return cached

    @classmethod
    def cached(cls, name: str) -> list[Self]:
        """List the commits in the caches, whichever program put them there, from the last one used.

        Each has only the files that are here, and a model in shards only if all of them are.
        """
        found = []
        with suppress(OSError):
            snapshots = (each for root in cache_roots() for each in cache_of(name, root).glob("snapshots/*"))
            for folder in sorted(snapshots, key=lambda folder: folder.stat().st_mtime, reverse=True):
                here = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
                whole = (file for file in here if file.isprintable() and here.issuperset(sibling_names(file)))
                found.append(cls(name, folder.name, dict.fromkeys(whole), folder))
        return found

    @property
    def is_cached(self) -> bool:
        return self.snapshot is not None

    @property
    def folder(self) -> Path:
        """The commit's snapshot in the hub's cache."""
        return self.snapshot or cache_of(self.name) / "snapshots" / self.commit

    def fetch(self, file: str, progress: Progress | None = None) -> Path:
        """Return a file's path in the snapshot, after downloading it if it is not there."""
        with explaining(self.name):
            if not (path := self.folder / file).is_file():
                download(self.name, self.commit, file, self.files.get(file), progress)
        return path

    def fetch_weights(self, file: str, progress: Progress | None) -> Path:
        """Fetch a file that is large enough for the user to be told."""
        with explaining(self.name):
            if not (self.folder / file).is_file():
                _log.info("downloading %s from %s", file, self.name)
        return self.fetch(file, progress)
