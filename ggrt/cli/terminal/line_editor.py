"""The prompt on a terminal: editing, history, pasted lines and wide characters."""

import gc
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.history import FileHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle
from prompt_toolkit.styles import Style
from prompt_toolkit.utils import get_cwidth

_TAB_STOP = 8
_TAKING_PATHS = "/read", "/save", "/load", "/model"


class LineEditor:
    """Edits lines with prompt_toolkit. The history is stored only if it is given a file."""

    def __init__(
        self,
        read_ending: Callable[[str], tuple[str, bool]],
        coloured: bool,
        commands: Collection[str],
        history: Path | None,
    ) -> None:
        self._read_ending = read_ending
        self._output = create_output(sys.stdout if sys.stdout.isatty() else sys.stderr)
        # The cursor's row only matters to menus, and a terminal that never tells it would cost a wait.
        setattr(self._output, "enable_cpr", False)  # noqa: B010  (Windows's consoles have no such field)
        keys = KeyBindings()
        keys.add("enter")(self._on_enter)
        keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
        self._session: PromptSession[str] = PromptSession(
            multiline=True,
            history=_History(history) if history else None,
            key_bindings=keys,
            completer=_Commands(commands),
            complete_style=CompleteStyle.READLINE_LIKE,
            style=Style.from_dict({"": "ansigreen bold", "prompt": "ansidefault nobold"} if coloured else {}),
            enable_suspend=True,
            output=self._output,
        )

    def read(self, written: str, prompt: str) -> str:
        # The editor paints from the left edge, so it takes over whatever the model has written on this row.
        row = last_row(written, self._output.get_size().columns)
        self._output.write_raw("\r" if row is not None else "\r\n")
        indent = " " * len(prompt)
        line = self._session.prompt(
            (row or "") + prompt,
            prompt_continuation=lambda width, number, wrapped: "" if wrapped else indent,
            handle_sigint=False,  # Ctrl-C is a key here, and the signal has its handler
        )
        gc.collect(1)  # each prompt leaves cycles, and the command line otherwise collects rarely
        return self._read_ending(line)[0]

    def _on_enter(self, event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        text, last = self._read_ending(buffer.text)
        if last:
            buffer.validate_and_handle()
        elif buffer.document.is_cursor_at_the_end:
            buffer.document = Document(text)
        else:
            buffer.insert_text("\n")


class _History(FileHistory):
    def store_string(self, string: str) -> None:
        with suppress(OSError, UnicodeError):  # a full disk must not cost the message
            super().store_string(string)


class _Commands(Completer):
    def __init__(self, commands: Collection[str]) -> None:
        self._commands = commands

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        typed = document.text_before_cursor
        command, space, paths = typed.partition(" ")
        if space and command in _TAKING_PATHS and command in self._commands:
            last = Document(paths.rpartition(" ")[2])
            yield from PathCompleter(expanduser=True).get_completions(last, complete_event)
        for name in self._commands if typed else ():
            if name.startswith(typed):
                yield Completion(name, -len(typed))


def last_row(line: str, columns: int) -> str | None:
    """Return what a terminal that wraps this line shows on its last row, or None if that row is full."""
    row, used = "", 0
    for character in line:
        if character == "\t":
            character = " " * max(0, min(_TAB_STOP - used % _TAB_STOP, columns - 1 - used))
        width = get_cwidth(character)
        if used + width > columns:
            row, used = "", 0
        row, used = row + character, used + width
    return row if used < columns - 1 else None
