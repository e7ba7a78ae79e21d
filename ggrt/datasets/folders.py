"""Find the files that a user means by a folder or a glob, and leave out those that they would not send."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import TypeAlias

from pathspec import GitIgnoreSpec

from ggrt.datasets.text import decode_blocks, read_blocks
from ggrt.errors import InputError

MAX_ENTRIES = 20_000  # files and folders that one search looks at

_Pattern: TypeAlias = tuple[str, ...]  # the parts of a glob that are yet to match
_Rules: TypeAlias = list[tuple[Path, GitIgnoreSpec]]  # each with its absolute folder, the innermost first

_EVERYTHING = ("**",)
_WILDCARD = re.compile(r"[*?[]")
_INSTALLED = "node_modules", "__pycache__", "site-packages"
_SECRET_NAME = re.compile(
    r".*\.(env|pem|key|tfstate|tfvars)|id_(rsa|dsa|ecdsa|ed25519)"
    r"|(.*[._-])?(secrets?|credentials?|passwords?)(\.(json|ya?ml|toml|ini|cfg|conf|csv|txt))?",
    re.IGNORECASE,
)
_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY")


class Search:
    """Reads the text files under folders and globs. `left_out` has the others, by the reason."""

    def __init__(self) -> None:
        self.left_out: dict[str, list[Path]] = defaultdict(list)
        self._entries = 0

    def texts(self, pattern: Path) -> Iterator[tuple[Path, str]]:
        """Yield each file with its text, by name. A folder stands for all that it holds."""
        parts = pattern.parts
        fixed = len(parts) if pattern.exists() else _fixed_parts(parts)
        if not (folder := Path(*parts[:fixed])).is_dir():
            return
        for path in self._files(folder, {parts[fixed:] or _EVERYTHING}, _rules_above(folder)):
            try:
                text = "".join(decode_blocks(read_blocks(path, decompress=False), str(path)))
            except InputError:
                self.left_out["not readable as text"].append(path)
                continue
            if _PRIVATE_KEY.search(text):
                self.left_out["may hold secrets"].append(path)
            else:
                yield path, text

    def _files(self, folder: Path, patterns: set[_Pattern], rules: _Rules) -> Iterator[Path]:
        try:
            paths = sorted(folder.iterdir())
        except OSError:
            self.left_out["not readable as text"].append(folder)
            return
        self._entries += len(paths)
        if self._entries > MAX_ENTRIES:
            raise InputError(f"there are over {MAX_ENTRIES:,} files to look through", "name a smaller folder")
        rules = _rules_in(folder.resolve()) + rules
        for path in paths:
            rests = {rest for pattern in patterns for rest in _after(path.name, pattern)}
            if not (() in rests or (rests and os.path.isdir(path))):  # noqa: PTH112
                continue
            if reason := _reason_to_leave_out(path, rules):
                self.left_out[reason].append(path)
            elif path.is_dir():
                yield from self._files(path, {rest or _EVERYTHING for rest in rests}, rules)
            else:
                yield path


def _fixed_parts(parts: Sequence[str]) -> int:
    return next((index for index, part in enumerate(parts) if _WILDCARD.search(part)), len(parts))


def _after(name: str, pattern: _Pattern) -> Iterator[_Pattern]:
    """Yield what may be left of a pattern once it has matched a name."""
    if pattern[:1] == _EVERYTHING:
        yield pattern
        yield from _after(name, pattern[1:]) if pattern[1:] else [()]
    elif fnmatch(name, pattern[0]):
        yield pattern[1:]


def _reason_to_leave_out(path: Path, rules: _Rules) -> str | None:
    if path.name.startswith("."):
        return "hidden"
    if path.is_symlink() or not (path.is_dir() or path.is_file()):  # a link may lead anywhere
        return "links and devices"
    if _is_ignored(path, rules):
        return "ignored by Git"
    if path.name in _INSTALLED or os.path.exists(path / "pyvenv.cfg"):  # noqa: PTH110
        return "installed packages"
    return "may hold secrets" if _SECRET_NAME.fullmatch(path.name) else None


def _is_ignored(path: Path, rules: _Rules) -> bool:
    absolute, slash = path.resolve(), "/" if path.is_dir() else ""
    verdicts = (
        spec.check_file(absolute.relative_to(folder).as_posix() + slash).include for folder, spec in rules
    )
    return next((verdict for verdict in verdicts if verdict is not None), False)


def _rules_above(folder: Path) -> _Rules:
    """Return the rules of a folder's repository, unless they ignore it: the user has named it."""
    rules: _Rules = []
    for above in [folder := folder.resolve(), *folder.parents]:
        rules += _rules_in(above) if above != folder else []
        if (above / ".git").exists():
            return [] if _is_ignored(folder, rules) else rules
    return []


def _rules_in(folder: Path) -> _Rules:
    rules = []
    for path in folder / ".gitignore", folder / ".git" / "info" / "exclude":
        with suppress(OSError):
            lines = path.read_text("utf-8-sig", "replace").splitlines() if path.is_file() else []
            rules += [(folder, GitIgnoreSpec.from_lines(filter(_is_a_rule, lines)))] if lines else []
    return rules


def _is_a_rule(line: str) -> bool:
    """Git passes over a faulty line, where pathspec would refuse the whole file."""
    try:
        GitIgnoreSpec.from_lines([line])
    except (ValueError, re.error):
        return False
    return True
