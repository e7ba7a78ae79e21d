"""Look flags up among the commands, and collect what there is to say about them."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import click

from ggrt.cli.options import llama_flags

_REMARKS = "ggrt.remarks"  # in a context's `meta`


class Default(NamedTuple):
    """A flag that a variable or the configuration file stands for."""

    flag: str
    value: tuple[str, ...] | bool  # the texts that follow it, or for a switch, whether it is given
    name: str  # the variable or the key
    source: str  # as reports name it: the variable, or the file and its table


def options_of(command: click.Command) -> dict[str, click.Option]:
    """Return a command's options by each of their spellings."""
    return {
        flag: option
        for option in command.params
        if isinstance(option, click.Option)
        for flag in option.opts + option.secondary_opts
    }


def commands_of(ctx: click.Context) -> Mapping[str, click.Command]:
    program = ctx.find_root().command
    return program.commands if isinstance(program, click.Group) else {}


def owners(flag: str, commands: Mapping[str, click.Command]) -> list[str]:
    """List the commands that declare a flag, or else those that let it pass."""
    declaring = [name for name, command in commands.items() if flag in options_of(command)]
    found = declaring or [name for name in commands if llama_flags.inert(flag, name)]
    return [name for name in found if name != "plan"] or found  # which mostly mirrors the others


def nearest(word: str, known: Iterable[str]) -> str | None:
    """Return what a misspelt word was probably meant to be."""
    import difflib

    return next(iter(difflib.get_close_matches(word, known, n=1, cutoff=0.85)), None)


def remark(text: str) -> None:
    """Have a note shown, once, when the command starts. By then it is known whether the log is on."""
    remarks(click.get_current_context())[text] = None


def remark_inert(name: str, inert: llama_flags.Inert) -> None:
    remark(f"{name} changes nothing here: {inert.reason}")


def remarks(ctx: click.Context) -> dict[str, None]:
    found: dict[str, None] = ctx.meta.setdefault(_REMARKS, {})
    return found
