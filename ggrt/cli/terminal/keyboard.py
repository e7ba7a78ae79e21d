"""Read what the user sends, from a terminal or a pipe, with llama.cpp's line endings."""

import io
import re
import select
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple, Self, cast

from ggrt.cli import terminal
from ggrt.cli.terminal.echo import unechoed
from ggrt.cli.terminal.interrupts import Interrupts
from ggrt.datasets.text import read_lines

STDIN = "standard input"

_QUOTES = '"""'
# Quotes open a message, or a command's text. Those that close again within their line are ordinary text.
_OPENING = re.compile(f"(?:/[a-z]+ (?:system )?)?{_QUOTES}(?![^\\n]*{_QUOTES})")


class Endings(NamedTuple):
    multiline: bool  # swaps the meanings of a final backslash and of none
    slash: bool  # whether a final slash sends the text without a newline, or is text
    quotes: bool = False  # whether lines between triple quotes make one text

    def opens_quotes(self, text: str) -> bool:
        return self.quotes and _OPENING.match(text) is not None

    def read(self, line: str, *, quoted: bool = False) -> tuple[str, bool]:
        """Return the text that a line stands for, and whether it is the last."""
        if quoted:
            return line + "\n", line.rstrip().endswith(_QUOTES)
        if line.endswith("\\"):
            return line[:-1] + "\n", self.multiline
        if line.endswith("/") and self.slash:
            return line[:-1], True
        return line + "\n", not self.multiline


def unquoted(text: str) -> str:
    """Take off the triple quotes around a text, with the line ends just inside them."""
    inner = text.rstrip()
    if inner.startswith(_QUOTES) and inner[3:].endswith(_QUOTES):
        return inner[3:-3].removeprefix("\n").removesuffix("\n")
    return text


class Keyboard:
    """Reads the user's texts. Inside its block, Ctrl-C at a terminal ends only what `interrupted` runs."""

    def __init__(
        self,
        endings: Endings,
        *,
        simple: bool,
        coloured: bool,
        commands: Collection[str] = (),
        history: Path | None = None,
    ) -> None:
        """Set up the input. A line that is one of the `commands` is sent at once, whatever the endings."""
        self.attended = sys.stdin.isatty()
        self._endings, self._commands = endings, commands
        self._edit: Callable[[str, str], str] | None = None
        self._piped: Iterator[str] | None = None
        self._interrupts, self._cleanup = Interrupts(), ExitStack()
        on_screen = sys.stdout.isatty() or sys.stderr.isatty()
        if self.attended and on_screen and not simple and terminal.understands_escapes():
            from ggrt.cli.terminal.line_editor import LineEditor

            self._edit = LineEditor(self._read_ending, coloured, self._commands, history).read

    def read(self, prompt: str = "") -> str | None:
        """Read one text, with the newline that ended it if there was one. Return None at the end of input."""
        while True:
            line = terminal.take_line() if self.attended else ""  # such as a reverse prompt
            try:
                return self._edit(line, prompt) if self._edit else self._read_lines(prompt)
            except EOFError:
                return None
            except KeyboardInterrupt:
                if not self.attended:
                    raise
                if not self._edit:
                    terminal.tell("")
                terminal.tell("Ctrl-D exits.")
                terminal.write(line)

    def interrupted(self, action: Callable[[], None]) -> bool:
        """Run an action, and tell whether Ctrl-C stopped it.

        With piped input, Ctrl-C ends the program as usual.
        """
        try:
            with unechoed():
                self._interrupts.allowing(action)
        except KeyboardInterrupt:
            if not self.attended:
                raise
            return True
        return False

    def __enter__(self) -> Self:
        if self.attended:
            self._cleanup.enter_context(self._interrupts)
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def _read_ending(self, line: str) -> tuple[str, bool]:
        """Read the first line of a text, or all that the editor holds."""
        if self._endings.opens_quotes(line):
            return line + "\n", self._endings.read(line.partition("\n")[2], quoted=True)[1]
        text, last = self._endings.read(line)
        is_command = line.partition(" ")[0] in self._commands and "\n" not in line
        return text, last or (is_command and not line.endswith("\\"))

    def _read_lines(self, prompt: str) -> str:
        text, last = self._read_ending(self._read_line(prompt))
        quoted = self._endings.opens_quotes(text)
        while not last:
            try:
                more, last = self._endings.read(self._read_line(" " * len(prompt)), quoted=quoted)
            except EOFError:
                break
            text += more
        return text

    def _read_line(self, prompt: str) -> str:
        if self.attended:
            return self._interrupts.allowing(lambda: _typed_line(prompt))
        self._piped = self._piped or read_lines(cast(io.BufferedReader, sys.stdin.buffer), STDIN)
        if (line := next(self._piped, None)) is None:
            raise EOFError
        return line


def _typed_line(prompt: str) -> str:
    print(prompt, end="", file=sys.stderr, flush=True)  # input() would put it among the results
    # Python would sleep through a Ctrl-C that came just before a read, so the wait is in short spells.
    while sys.platform != "win32" and not select.select([sys.stdin], [], [], 0.2)[0]:
        pass
    try:
        return input()
    except EOFError:
        terminal.tell("")
        raise
