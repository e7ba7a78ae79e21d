"""Chats that are kept by name in the user's data folder, where only that user can read them.

NAME.json is a saved chat, with what else it takes to go on. NAME.cache is its prompt cache.
"""

import itertools
import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

from ggrt.chat.saved import SavedChat, chat_bytes, parse_chat
from ggrt.errors import InputError
from ggrt.storage import ANY_FILE, ClaimedError, Output

CACHE_BYTES = 4 << 30  # of all the chats' caches together, not counting the newest

_NAME = re.compile(r"\w[\w .+-]{0,59}")


class Kept(NamedTuple):
    chat: SavedChat
    model: str = ""  # as the user named it
    file: str = ""  # the absolute path that this led to
    settings: Mapping[str, str] = {}  # as they were typed after /set
    context: int = 0
    dropped: range = range(0)  # the turns that did not fit in that context


class InUseError(InputError):
    """Another process has the chat."""


class KeptChat:
    """This process's claim on a name. The system ends it if the process is killed."""

    def __init__(self, name: str) -> None:
        self.name, self._path = name, _path_of(name)
        self.cache = self._path.with_suffix(".cache")
        private_folder()
        try:
            self._output = Output(self._path, ANY_FILE).__enter__()
        except ClaimedError:
            raise InUseError(f"the chat {name} is open elsewhere", "leave it there first") from None

    @classmethod
    def fresh(cls, stem: str) -> Self:
        """Claim the first unused name of `stem`, `stem`-2, and so on."""
        for number in itertools.count(1):
            with suppress(InUseError):
                kept = cls(stem if number == 1 else f"{stem[:50]}-{number}")
                if not kept.exists:
                    return kept
                kept.close()
        raise AssertionError

    @property
    def exists(self) -> bool:
        return self._output.replaces_a_file

    def write(self, kept: Kept) -> None:
        """Replace the file in one step, once the new one is on the disk."""
        fields = kept._asdict() | {"dropped": [kept.dropped.start, kept.dropped.stop]}
        del fields["chat"]
        make_private(self._path)
        with self._output.open() as file:
            file.write(chat_bytes(kept.chat, resume=fields))

    def delete(self) -> int:
        """Delete the chat, its cache and what a kill left of a new one. Return the bytes that this frees."""
        paths = [path for path in (self._path, self.cache) if path.exists()]
        freed = sum(path.stat().st_size for path in paths)
        with Output(self.cache, ANY_FILE):
            for path in paths:
                path.unlink()
        return freed

    def close(self) -> None:
        self._output.__exit__()


def private_folder() -> Path:
    """Make the folder of chats if need be, and return it."""
    (folder := chats_folder()).mkdir(0o700, parents=True, exist_ok=True)
    with suppress(OSError):  # FAT has no modes
        folder.chmod(0o700)
    return folder


def chats_folder() -> Path:
    import platformdirs

    return Path(os.environ.get("GGRT_DATA") or platformdirs.user_data_dir("ggrt", appauthor=False)) / "chats"


def history_path() -> Path:
    """Return the place of the line editor's history."""
    return chats_folder() / "history"


def make_private(path: Path) -> None:
    """Create a file for this user alone, unless it exists. An `Output` that replaces it takes its mode."""
    if not path.exists():
        path.touch(0o600)


def kept_files() -> list[Path]:
    """Return the file of each chat, the latest first. Its stem is the chat's name."""
    return [path for path, status in _latest_first("*.json") if status.st_size]


def read_kept(name: str) -> Kept:
    path = _path_of(name)
    text = path.read_text("utf-8-sig", "replace")
    try:
        chat = parse_chat(text, str(path))
    except InputError as error:
        raise InputError(error.cause, "mend or delete it", "use another name") from None
    match json.loads(text):
        case {
            "resume": {
                "model": str(model),
                "file": str(file),
                "settings": dict(settings),
                "context": int(context),
                "dropped": [int(start), int(stop)],
            }
        } if 0 <= start <= stop <= len(chat.turns):
            typed = {name: str(value) for name, value in settings.items()}
            return Kept(chat, model, file, typed, context, range(start, stop))
    return Kept(chat)  # as /save writes it


def prune_caches() -> None:
    """Delete the caches that were written longest ago, until the rest are within the limit."""
    total = 0
    for path, status in _latest_first("*.cache")[1:]:
        if (total := total + status.st_size) > CACHE_BYTES:
            with suppress(OSError):
                path.unlink()


def _latest_first(pattern: str) -> list[tuple[Path, os.stat_result]]:
    found = []
    for path in chats_folder().glob(pattern):
        with suppress(FileNotFoundError):  # another process has just deleted it
            found.append((path, path.stat()))
    return sorted(found, key=lambda each: -each[1].st_mtime_ns)


def _path_of(name: str) -> Path:
    if not _NAME.fullmatch(name):
        raise InputError(
            f"a chat cannot be named {name!r:.70}", "use up to 60 letters, digits, spaces and _ . + -"
        )
    return chats_folder() / f"{name}.json"
