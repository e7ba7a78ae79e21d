"""Tell a chat's commands from its messages."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from ggrt.cli.terminal.keyboard import unquoted
from ggrt.errors import InputError

# By name: the argument, in brackets if it can be left out, and the help.
COMMANDS = {
    "/help": ("", "Show this, as /? does."),
    "/read": ("PATHS", "Put files, folders or globs before your next message."),
    "/undo": ("", "Take back the last /read, or the last message and its reply."),
    "/regen": ("", "Have the last reply written again."),
    "/clear": ("", "Start again, with the same system message."),
    "/system": ("[TEXT]", "Show the system message, or set it."),
    "/set": ("FLAG VALUE", "Change a setting, as in /set temp 0.2."),
    "/model": ("[NAME]", "Show the model's name, or go on with another model."),
    "/show": ("", "Show the model, the settings and where the chat is kept."),
    "/stats": ("", "Show how full the context is, and the speed."),
    "/keep": ("[NAME]", "Save the chat after every turn, for --session NAME."),
    "/save": ("FILE", "Save the conversation as JSON."),
    "/load": ("FILE", "Go on with a saved conversation."),
    "/exit": ("", "Leave, as /bye, /quit and Ctrl-D do."),
}
_ALIASES = {"/?": "/help", "/bye": "/exit", "/quit": "/exit"}
NAMES = [*COMMANDS, *_ALIASES]

_COMMAND = re.compile(r"(/[a-z]+|/\?)(?: \s*(.*))?", re.DOTALL)


class Line(NamedTuple):
    command: str | None  # None for a message
    text: str


def parse_line(typed: str) -> Line:
    if not (match := _COMMAND.fullmatch(typed.rstrip())):
        return Line(None, typed.removeprefix(" ") if _COMMAND.fullmatch(typed.strip()) else unquoted(typed))
    name, argument = _ALIASES.get(match[1], match[1]), unquoted(match[2] or "")
    if name not in COMMANDS:
        raise InputError(f"there is no command {name:.40}", "see /help, or start with a space to send it")
    wanted = COMMANDS[name][0]
    if not wanted.startswith("[") and bool(wanted) != bool(argument):
        raise InputError(f"{match[1]} takes {wanted or 'nothing after it'}", "see /help")
    return Line(name, argument)


def help_lines() -> Iterator[str]:
    for name, (argument, meaning) in COMMANDS.items():
        yield f"  {f'{name} {argument}':17}{meaning}"
    yield 'For several lines, paste them, put """ around them, or press Alt-Enter.'
    yield "To send a message that looks like a command, start it with a space."
