"""All that ggrt prints: results on stdout, the rest on stderr.

Text from models and files is untrusted, so no control character in it gets through as one.
"""

import io
import logging
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import ClassVar

from ggrt.cli.options.remedies import as_flag
from ggrt.errors import GgrtError, Notice
from ggrt.formatting import size as size
from ggrt.printable import one_line as one_line
from ggrt.printable import spelled
from ggrt.storage import WriteError, is_stdout

_CONTROL = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff]")
_ERASE_LINE, _ERASE_BELOW = "\r\x1b[K", "\r\x1b[J"
_LONGEST_LINE = 1 << 16


class _Line:
    """What stands on the terminal's last line, which a message must not run into."""

    output: ClassVar[bool] = False
    progress: ClassVar[bool] = False
    text: ClassVar[str] = ""  # of the output
    drafts: ClassVar[str] = ""  # the rows that `redraw` will replace


class _Log:
    silenced: ClassVar[bool] = False


def write(text: str, style: str = "") -> None:
    """Print part of a result, now. Tabs and line ends stay, and other control characters are spelled out.

    A `style` is the parameters of an SGR sequence. It ends with the text, so that Ctrl-C cannot leave it on.
    """
    text = escaped(text)
    if sys.stdout.isatty():
        if _Line.progress:
            _start_line()
        text = text.replace("\r", "")  # it would let later text hide earlier text
        _Line.text = (_Line.text + text).rpartition("\n")[2][-_LONGEST_LINE:]
        _Line.output = bool(_Line.text)
    with _to_stdout():
        sys.stdout.write(f"\x1b[{style}m{text}\x1b[0m" if style and text else text)


def escaped(text: str) -> str:
    return _CONTROL.sub(lambda match: spelled(match[0]), text)


def redraw(finished: Sequence[str], drafts: Sequence[str]) -> None:
    """Print rows in place of the last call's `drafts`, each of which must fit in a row of the terminal.

    The rows may hold escape codes, so any text of a model's in them must have been `escaped`.
    """
    if _Line.progress or _Line.output:
        _start_line()
    old, new = _Line.drafts, "\n".join(drafts)
    text = "".join(f"{row}\n" for row in finished) + new
    if text.startswith(old):
        text = text[len(old) :]
    else:
        rows_above = old.count("\n")
        text = (f"\x1b[{rows_above}A" if rows_above else "") + _ERASE_BELOW + text
    _Line.drafts = new
    with _to_stdout():
        sys.stdout.write(text)


def keep_clear(output: Path) -> None:
    """If a command's output file is stdout, send all that it prints to stderr."""
    if is_stdout(output):
        sys.stdout = sys.stderr


def take_line() -> str:
    """Return and forget the output on the cursor's line, for a keyboard reader that will end that line."""
    text, _Line.text, _Line.output = _Line.text, "", False
    return text


def understands_escapes() -> bool:
    if sys.platform == "win32":
        import ctypes

        # A console must be asked to, and one that is too old refuses.
        kernel, mode, virtual_terminal = ctypes.windll.kernel32, ctypes.c_ulong(), 4
        handle = kernel.GetStdHandle(-11)
        return bool(
            kernel.GetConsoleMode(handle, ctypes.byref(mode))
            and kernel.SetConsoleMode(handle, mode.value | virtual_terminal)
        )
    return os.environ.get("TERM") != "dumb"


def write_bytes(data: bytes) -> None:
    """Print bytes: as they are to a file or a pipe, and as safe text to a terminal."""
    if sys.stdout.isatty():
        write(data.decode("utf-8", "backslashreplace").replace("\r", "\\r"))
    else:
        with _to_stdout():
            sys.stdout.buffer.write(data)


def tell(message: str) -> None:
    """Print a line on stderr, even with the log off."""
    _start_line()
    print(one_line(message), file=sys.stderr, flush=True)


def note(message: str) -> None:
    if not _Log.silenced:
        tell(message)


def silence() -> None:
    """Show no notes or warnings for the rest of this command."""
    _Log.silenced = True


def warning(message: str) -> None:
    note(f"warning: {message}")


def error(message: str | GgrtError) -> None:
    tell(f"error: {message if isinstance(message, str) else message.worded(as_flag)}")


def status(message: str) -> None:
    """Show a line on a terminal until anything else is printed."""
    _start_line()
    _Line.progress = True
    sys.stderr.write(one_line(message))
    sys.stderr.flush()


@contextmanager
def progress() -> Iterator[Callable[[int, int], None]]:
    """Yield a callback for bytes done and their total. Only a terminal shows it."""

    def show(done: int, total: int) -> None:
        if sys.stderr.isatty() and total:
            _Line.progress = True
            sys.stderr.write(f"{_ERASE_LINE}{done / total:4.0%} of {size(total)}")
            sys.stderr.flush()

    try:
        yield show
    finally:
        _start_line()


@contextmanager
def attached() -> Iterator[None]:
    """Make the standard streams safe for any text, and show the library's log."""
    with ExitStack() as cleanup:
        for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
            stream = getattr(sys, name)
            if stream is None:  # the shell closed it
                setattr(sys, name, open(os.devnull, mode))  # noqa: PTH123, SIM115
            elif isinstance(stream, io.TextIOWrapper):
                errors = "surrogateescape" if name == "stdin" else "backslashreplace"
                stream.reconfigure(encoding=stream.encoding if stream.isatty() else "utf-8", errors=errors)
        cleanup.callback(setattr, sys, "stdout", sys.stdout)
        if isinstance(raw := getattr(sys.stdout, "buffer", None), io.FileIO) and not raw.isatty():
            # Under PYTHONUNBUFFERED, a write that the system takes only a part of would lose the rest.
            sys.stdout = open(raw.fileno(), "w", -1, "utf-8", "backslashreplace", closefd=False)  # noqa: SIM115
        logger, handler = logging.getLogger("ggrt"), _LogHandler()
        cleanup.callback(logger.setLevel, logger.level)
        cleanup.callback(logger.removeHandler, handler)
        _Log.silenced = False
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
        progress = logger.getChild("progress")
        cleanup.callback(progress.setLevel, progress.level)
        progress.setLevel(logging.DEBUG if sys.stderr.isatty() else logging.INFO)
        yield


@contextmanager
def _to_stdout() -> Iterator[None]:
    """Flush what the block writes, and blame stdout for a failure, not a file that is open meanwhile."""
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        raise
    except OSError as failure:
        raise WriteError(f"cannot write to stdout: {failure.strerror}", "send it somewhere else") from None


class _LogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        text = record.msg.worded(as_flag) if isinstance(record.msg, Notice) else record.getMessage()
        if record.levelno >= logging.INFO:
            (warning if record.levelno >= logging.WARNING else note)(text)
        elif not _Log.silenced and understands_escapes():  # progress, which ends with an empty line
            status(text)


def _start_line() -> None:
    if _Line.drafts:  # they come back below the message
        redraw([], [])
    if _Line.progress:
        sys.stderr.write(_ERASE_LINE)
    elif _Line.output and sys.stderr.isatty():
        sys.stderr.write("\n")
    sys.stderr.flush()
    _Line.progress = _Line.output = False
    _Line.text = ""
