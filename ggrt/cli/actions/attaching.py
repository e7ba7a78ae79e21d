"""`/read`: files that wait to go before the next message of a chat."""

import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from ggrt.chat.attachments import fenced
from ggrt.cli import terminal
from ggrt.datasets.folders import Search
from ggrt.datasets.text import read_text
from ggrt.errors import ContextFullError, InputError, larger
from ggrt.generate.generator import Generator
from ggrt.printable import counted, one_line

_LISTED, _NAMED = 12, 4  # the most files that get a line each, and that one line names


class Attachments:
    def __init__(self) -> None:
        self._reads: list[dict[str, str]] = []  # each /read's files by name, as the model will see them

    @property
    def files(self) -> dict[str, str]:
        """The files that are waiting. One that was read twice goes once, with its newer text."""
        return {name: text for read in self._reads for name, text in read.items()}

    def before(self, question: str) -> str:
        return "".join(self.files.values()) + question

    def clear(self) -> None:
        self._reads.clear()

    def read(self, typed: str, generator: Generator, room: int) -> None:
        """Add all the files that were named, or none if those that wait would be over `room` tokens."""

        def cost(name: str, text: str) -> int:
            generator.check_length(text, name)
            return len(generator.tokenizer.encode(text, add_special=False, parse_special=False))

        search, read = Search(), dict[str, str]()
        costs = {name: cost(name, text) for name, text in self.files.items()}
        try:
            for path, text in _texts(typed, search):
                name = _shown_name(path)
                read[name] = fenced(name, text)
                costs[name] = cost(name, read[name])
                if sum(costs.values()) > room:
                    raise _too_many(costs, room)
        finally:
            for reason, paths in search.left_out.items():
                terminal.tell(f"Left out ({reason}): {_some(list(map(_shown_name, paths)))}")
        self._reads.append(read)
        for name in list(read)[:_LISTED]:
            terminal.tell(f"{costs[name]:6,} tokens  {name}")
        if others := list(read)[_LISTED:]:
            terminal.tell(
                f"{sum(costs[name] for name in others):6,} tokens  {counted(len(others), 'other file')}"
            )
        total = sum(costs.values())
        terminal.tell(
            f"{counted(len(costs), 'file')} will go before your next message: {counted(total, 'token')} "
            f"of a context of {generator.context:,}."
        )

    def take_back(self) -> bool:
        """Forget the last /read. Return False if no file was waiting."""
        if not self._reads:
            return False
        terminal.tell(f"Taken back: /read {_some(list(self._reads.pop()))}")
        return True

    def restore(self, files: dict[str, str]) -> None:
        """Have the files of a message that was taken back wait again."""
        if files:
            self._reads.append(files)
            terminal.tell(f"Waiting for your next message, unless you /undo again: {_some(list(files))}")


def typed_path(name: str) -> Path:
    """Turn a typed name into a path. A file that is dragged onto a terminal comes in quotes."""
    if len(name) > 2 and name[0] == name[-1] in "'\"":
        name = name[1:-1]
    if "\0" in name:
        raise InputError("a file's name cannot hold a zero byte", "type it again")
    return Path(os.path.expanduser(name))  # noqa: PTH111  (which leaves the name of an unknown user alone)


def _texts(typed: str, search: Search) -> Iterator[tuple[Path, str]]:
    """Read one name, which may have spaces, or several as a shell would split them."""
    names = [typed]
    if not os.path.exists(typed_path(typed)):  # noqa: PTH110
        with suppress(ValueError):  # a lone quote is part of a name
            names = shlex.split(typed, posix=os.name == "posix")
    if "" in names:  # as a Path, it would be the working folder
        raise InputError("a name is empty", "name a file, a folder or a glob such as *.md")
    for path in map(typed_path, names):
        if path.exists() and not path.is_dir():  # a file that is named is read, whatever it is
            yield path, read_text(path)
            continue
        found = None
        for found in search.texts(path):
            yield found
        if found is None:
            raise InputError(
                f"{path}: no text file was found", "name a file, a folder or a glob such as *.md"
            )


def _shown_name(path: Path) -> str:
    absolute = Path(os.path.abspath(path))  # noqa: PTH100  (links keep their names)
    return one_line(str(absolute.relative_to(Path.cwd()) if absolute.is_relative_to(Path.cwd()) else path))


def _too_many(costs: dict[str, int], room: int) -> ContextFullError:
    largest = max(costs, key=costs.__getitem__)
    return ContextFullError(
        f"nothing was read, since these files have at least {sum(costs.values()):,} tokens "
        f"({costs[largest]:,} in {largest}), and there is room for {room:,}",
        "name fewer",
        larger("context"),
    )


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED} more" if names[_NAMED:] else "")
