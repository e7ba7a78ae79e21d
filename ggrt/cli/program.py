"""The list of commands, and how each kind of failure ends the program."""

import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import click

from ggrt import __version__
from ggrt.cli import terminal
from ggrt.cli.commands import (
    bench,
    chat,
    chats,
    compare,
    convert,
    doctor,
    embed,
    imatrix,
    info,
    main,
    models,
    perplexity,
    plan,
    quantize,
    serve,
    tokenize,
)
from ggrt.cli.options.parsing import Group
from ggrt.errors import GgrtError

CLOSED_PIPE = 141  # what a shell reports for a program that SIGPIPE ended
_ENDING_SIGNALS = "SIGTERM", "SIGHUP", "SIGBREAK"  # Windows has the third in place of the second


class _Program(Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            ctx.exit(CLOSED_PIPE)


@click.group(
    "ggrt", cls=_Program, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.version_option(__version__, message="%(prog)s %(version)s")
def program() -> None:
    """Run GGUF models, with llama.cpp's files and flags. Start with `ggrt chat`."""


for module in (
    main,
    chat,
    chats,
    serve,
    embed,
    perplexity,
    compare,
    imatrix,
    quantize,
    bench,
    plan,
    tokenize,
    info,
    convert,
    doctor,
):
    program.add_command(module.command)
for command in (models.pull, models.list_, models.rm):
    program.add_command(command)


def execute(arguments: Sequence[str] | None) -> int:
    with terminal.attached(), _unwinding_on_signals():
        try:
            return int(program.main(arguments, "ggrt", standalone_mode=False, windows_expand_args=False) or 0)
        except click.exceptions.NoArgsIsHelpError as error:
            error.show()
            return error.exit_code
        except click.ClickException as error:
            terminal.error(error.format_message())
            return error.exit_code
        except click.Abort:
            raise KeyboardInterrupt from None
        except GgrtError as error:
            terminal.error(error)
        except MemoryError:
            terminal.error("out of memory; use a smaller -c or -ub, or a smaller model")
        except OSError as error:
            terminal.error(f"{error.filename or 'input or output failed'}: {error.strerror or error}")
        finally:
            _abandon_broken_streams()
    return 1


@contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """Make SIGTERM and the like act as Ctrl-C does: a job saves its progress, and no partial file stays."""
    with ExitStack() as cleanup:
        for number in signal.Signals:
            # Under nohup, SIGHUP is ignored.
            if number.name in _ENDING_SIGNALS and signal.getsignal(number) is signal.SIG_DFL:
                cleanup.callback(signal.signal, number, signal.SIG_DFL)
                signal.signal(number, lambda received, _: sys.exit(128 + received))
        yield


def _abandon_broken_streams() -> None:
    """Point broken output streams at the null device. Python flushes them as it exits, and would complain."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
