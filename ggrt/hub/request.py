"""Read a request for a model, and remember which file answered it."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self
from urllib.parse import quote

from ggrt.errors import InputError
from ggrt.formats.shards import sibling_names
from ggrt.hub.choosing import Role, role_of
from ggrt.storage import cache_folder, write_cached

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_DEFAULT_CONVERSION = "Q8_0"
_NAME = r"\w(?:[\w.-]{0,94}\w)?"
_SITE = re.compile(r"hf://|(?:https?://)?(?:hf|huggingface)\.co/")
_REPOSITORY = rf"(?![^:]*--)(?!.*\.\.)({_NAME}/{_NAME})(?<!\.git)"
_FILE = r"((?:[\w+ .-]{1,120}/){0,4}[\w+ .-]{1,200}\.gguf)"
_SPEC = re.compile(rf"{_REPOSITORY}(?::{_FILE}|:({_NAME}))?", re.ASCII)
# What follows the site in the address of a repository's page, or of a file's.
_PAGE = re.compile(
    rf"{_REPOSITORY}(?:/|/tree/main|/(?:(?:blob|resolve)/main/)?(?!blob/|resolve/){_FILE})(?:\?.*)?()",
    re.ASCII,
)
# A note is this mark and then a path. One of version 1 is the path alone.
_NOTE_VERSION = b"2\0"


class ModelRequest(NamedTuple):
    repository: str  # OWNER/NAME
    quant: str  # in upper case, or empty for the default
    file: str = ""  # a GGUF's path in the repository, in place of a quant

    @classmethod
    def parse(cls, spec: str) -> Self:
        name = spec[site.end() :] if (site := _SITE.match(spec)) else spec
        if not (match := _SPEC.fullmatch(name) or (site and _PAGE.fullmatch(name))):
            raise InputError(f"{spec!r:.120} is not OWNER/NAME or OWNER/NAME:QUANT", f"try {DEFAULT_MODEL}")
        quant = (match[3] or "").upper()
        is_default = quant == "LATEST"  # Ollama's word
        return cls(match[1], "" if is_default else quant, match[2] or "")

    @property
    def conversion(self) -> str:
        """The named type that safetensors are converted to."""
        return self.quant or _DEFAULT_CONVERSION

    @property
    def converted(self) -> Path:
        """Where a conversion is kept."""
        return self._folder / (Path(self.file).name or f"{self._folder.name}-{self.conversion}.gguf")

    def remember(self, download: Path) -> None:
        write_cached(self._note, _NOTE_VERSION + os.fsencode(download.absolute()))

    def note_use(self, answer: Path) -> None:
        mark = _use_mark(self.repository, answer.name)
        with suppress(OSError):
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()

    def earlier_answer(self) -> Path | None:
        """Return the download or conversion that answered this before, if all of it is still there."""
        for path in filter(None, (self._noted(), self.converted)):
            if all(os.path.isfile(path.parent / name) for name in sibling_names(path.name)):  # noqa: PTH113  (it never raises)
                return path
        return None

    def _noted(self) -> Path | None:
        try:
            note = self._note.read_bytes()
        except OSError:
            return None
        path = Path(os.fsdecode(note.removeprefix(_NOTE_VERSION)))
        # The choices that version 1 noted could fall on a draft model.
        in_repository = re.sub(r".*/snapshots/\w+/", "", path.as_posix())
        return path if note.startswith(_NOTE_VERSION) or role_of(in_repository) is Role.MODEL else None

    @property
    def _folder(self) -> Path:
        return own_folder(self.repository)

    @property
    def _note(self) -> Path:
        return self._folder / f"{quote(self.file, safe='') or self.quant or 'default'}.path"


def is_hub_name(name: str, folder: Path = Path()) -> bool:
    """Tell a name on the hub from a path. What is on the disk is a path, and so is a likely typo of one."""
    if os.path.lexists(folder / name):
        return False
    if _SITE.match(name):
        return True
    is_like_path = name.lower().endswith((".gguf", ".bin")) or os.path.lexists(folder / name.split("/")[0])
    return bool(_SPEC.fullmatch(name)) and (":" in name or not is_like_path)


def own_folder(repository: str) -> Path:
    """Return the folder of ggrt's cache that has a repository's conversions and notes."""
    return cache_folder("models") / repository


def last_use(repository: str, file: str) -> float:
    """Return the time at which a file last answered a request, or 0."""
    with suppress(OSError):
        return _use_mark(repository, file).stat().st_mtime
    return 0


def _use_mark(repository: str, file: str) -> Path:
    return cache_folder("last-used") / repository / Path(file).name
