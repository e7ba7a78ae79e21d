"""A chat at the terminal or through a pipe: messages, replies and the commands that start with a slash."""

import re
from collections import abc
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from ggrt.chat.conversation import Conversation
from ggrt.chat.saved import SavedChat, parse_chat, save_chat
from ggrt.cli import terminal
from ggrt.cli.actions.completing import warn_if_full
from ggrt.cli.terminal.display import Display
from ggrt.cli.terminal.keyboard import Keyboard
from ggrt.datasets.text import read_text
from ggrt.errors import DeviceError, GgrtError, InputError
from ggrt.generate.bursts import in_bursts, joined
from ggrt.generate.generator import Generator
from ggrt.generate.stops import Piece

# By name: the argument, in brackets if it can be left out, and the help.
COMMANDS = {
    "/help": ("", "Show this."),
    "/clear": ("", "Forget the conversation, and keep the system message."),
    "/regen": ("", "Have the last reply written again."),
    "/undo": ("", "Take back the last message and its reply."),
    "/system": ("[TEXT]", "Show the system message, or set it."),
    "/read": ("FILE", "Put a text file before your next message."),
    "/save": ("FILE", "Save the conversation as JSON."),
    "/load": ("FILE", "Go on with a saved conversation."),
    "/stats": ("", "Show how full the context is, and the speed."),
    "/exit": ("", "Leave, as Ctrl-D does."),
}
_KEYS = (
    "Ctrl-C stops a reply. A final \\ or Alt-Enter starts a new line, and pasted lines stay together.",
    "To send a message that looks like a command, start it with a space.",
)
_COMMAND = re.compile(r"(/[a-z]+)(?: \s*(.*))?", re.DOTALL)


class Chat:
    def __init__(
        self, conversation: Conversation, generator: Generator, display: Display, max_tokens: int | None
    ) -> None:
        self._conversation, self._generator, self._display = conversation, generator, display
        self._max_tokens = max_tokens
        self._attached: list[str] = []  # to the next message
        self._own_system = conversation.system  # the one that the user set, not one that came with a file
        self._stored: list[SavedChat] = []  # each state in which this conversation was loaded or saved

    def answer(self, question: str) -> None:
        whole = "\n\n".join([*self._attached, question])
        self._attached.clear()
        turns = len(self._conversation.turns)
        try:
            self._show(self._conversation.reply(whole, self._max_tokens))
        except KeyboardInterrupt:
            if len(self._conversation.turns) == turns:
                terminal.tell("The reply had not begun, so the message is left out.")
            raise

    def run(self, keyboard: Keyboard, first: str, *, wait: bool) -> bool:
        """Chat until the input ends. Return False if a piped line was refused.

        With `wait`, the `first` text is not sent alone, but starts the first message.
        """
        all_taken = True
        if first and wait:
            self._attached.append(first)
        elif first:
            all_taken = self._survived(keyboard, self.answer, first)
        while True:
            if keyboard.attended:
                terminal.tell("")
            typed = keyboard.read("> ")
            if typed is None or typed.rstrip() == "/exit":
                return all_taken or keyboard.attended
            if typed.strip():
                all_taken &= self._survived(keyboard, self._take, typed.removesuffix("\n"))

    def _survived(self, keyboard: Keyboard, action: Callable[[str], None], text: str) -> bool:
        try:
            if keyboard.interrupted(lambda: action(text)):
                terminal.write("\n")
        except DeviceError:
            raise
        except GgrtError as error:
            terminal.error(error)
            return False
        return True

    def _take(self, typed: str) -> None:
        if not (match := _COMMAND.fullmatch(typed.rstrip())):
            self.answer(typed.removeprefix(" ") if _COMMAND.fullmatch(typed.strip()) else typed)
            return
        name, argument = match[1], match[2] or ""
        if name not in COMMANDS:
            raise InputError(f"there is no command {name:.40}", "see /help, or start with a space to send it")
        wanted = COMMANDS[name][0]
        if not wanted.startswith("[") and bool(wanted) != bool(argument):
            raise InputError(f"{name} takes {'a file' if wanted else 'nothing after it'}", "see /help")
        getattr(self, f"_{name[1:]}")(*([argument] if wanted else []))

    def _show(self, reply: abc.Generator[Piece, None, None]) -> None:
        with closing(reply):
            shown = self._display.reply(piece for burst in in_bursts(reply) for piece in joined(burst))
        warn_if_full(self._generator, "use a larger -c")
        if self._max_tokens != 0:
            self._generator.check_whole(shown)

    # The commands

    def _help(self) -> None:
        for name, (argument, meaning) in COMMANDS.items():
            terminal.tell(f"  {f'{name} {argument}':16}{meaning}")
        for line in _KEYS:
            terminal.tell(line)

    def _clear(self) -> None:
        self._conversation.restart()
        self._attached.clear()
        self._stored.clear()
        terminal.tell("The conversation starts again.")

    def _regen(self) -> None:
        self._show(self._conversation.reply_again(self._max_tokens))

    def _undo(self) -> None:
        terminal.tell(f"Taken back: {_excerpt(self._conversation.undo().question)}")

    def _system(self, text: str) -> None:
        if text:
            self._generator.check_length(text, "the system message")
            self._conversation.system = self._own_system = text
            terminal.tell("The system message is set.")
        else:
            for line in (self._conversation.system or "None is set, so the template decides.").splitlines():
                terminal.tell(line)

    def _read(self, name: str) -> None:
        text = read_text(_path(name))
        self._generator.check_length(text, name)
        self._attached.append(text)
        terminal.tell(f"{len(text):,} characters will go before your next message.")

    def _save(self, name: str) -> None:
        chat = SavedChat(self._conversation.system, list(self._conversation.turns))
        save_chat(_path(name), chat, self._stored)
        self._stored.append(chat)
        terminal.tell(f"Saved {_turns(len(chat.turns))}.")

    def _load(self, name: str) -> None:
        system, turns = chat = parse_chat(read_text(_path(name)), name)
        self._conversation.system = system if self._own_system is None else self._own_system
        self._conversation.restart(turns)
        self._stored = [chat]
        if system not in (None, self._conversation.system):
            terminal.tell("Your system message stays, in place of the file's.")
        last = f", ending with: {_excerpt(turns[-1].reply)}" if turns else "."
        terminal.tell(f"Loaded {_turns(len(turns))}{last}")

    def _stats(self) -> None:
        conversation, generator = self._conversation, self._generator
        used, context = len(conversation.prompt_for("")), generator.context
        share = f"{used / context:.0%}" if used <= context else "too many for the next reply to see them all"
        terminal.tell(f"context: {used} of {context} tokens ({share})")
        terminal.tell(f"history: {_turns(len(conversation.turns))}, {len(conversation.dropped)} dropped")
        for name, watch in (("prompts", generator.timings.prompt), ("replies", generator.timings.generation)):
            if watch.seconds:
                terminal.tell(f"{name}: {watch.tokens} tokens, {watch.tokens / watch.seconds:.1f} a second")
        terminal.tell(f"seed: {generator.sampler.seed}")


def _path(name: str) -> Path:
    """Turn a typed name into a path. A file that is dragged onto a terminal comes in quotes."""
    if len(name) > 2 and name[0] == name[-1] in "'\"":
        name = name[1:-1]
    if "\0" in name:
        raise InputError("a file's name cannot hold a zero byte", "type it again")
    try:
        return Path(name).expanduser()
    except RuntimeError:  # no such user
        return Path(name)


def _turns(count: int) -> str:
    return "1 turn" if count == 1 else f"{count} turns"


def _excerpt(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= 60 else f"{line[:59]}…"
