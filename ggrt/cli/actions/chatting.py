"""A chat at the terminal or through a pipe: messages, replies and the commands that start with a slash."""

import re
import shlex
import sys
from collections import abc
from collections.abc import Callable, Iterable
from contextlib import closing
from typing import Any, Self

from ggrt.chat.attachments import without_files
from ggrt.chat.conversation import Conversation, Turn
from ggrt.chat.kept import Kept
from ggrt.chat.prompt import ChatRequest
from ggrt.chat.reasoning import mark_reasoning
from ggrt.chat.saved import SavedChat, parse_chat, save_chat
from ggrt.cli import terminal
from ggrt.cli.actions.attaching import Attachments, typed_path
from ggrt.cli.actions.completing import warn_if_full
from ggrt.cli.actions.keeping import Keeper
from ggrt.cli.actions.slash_commands import COMMANDS, help_lines, parse_line
from ggrt.cli.actions.speaker import Speaker
from ggrt.cli.actions.tuning import parse_setting, setting_phrases, tuned
from ggrt.cli.options.model import ModelSource
from ggrt.cli.options.talk import was_typed
from ggrt.cli.terminal.keyboard import Keyboard, unquoted
from ggrt.datasets.text import read_text
from ggrt.errors import ContextFullError, DeviceError, GgrtError, InputError
from ggrt.generate.bursts import in_bursts, joined
from ggrt.generate.stops import Piece
from ggrt.printable import counted, excerpt


class Chat:
    """Inside its block a model is loaded, except between a /model that failed and the next line."""

    def __init__(self, speaker: Speaker, keeper: Keeper, system: str | None, first: str) -> None:
        """Load the model, and resume the keeper's chat if it has one. `first` is the text of -p and -f."""
        self._speaker, self._keeper, self._first = speaker, keeper, first
        self._first_model = speaker.path, speaker.talk
        self._files = Attachments()
        self._opening = ""  # of the next message
        self._own_system = system  # the one that the user set, not one that came with a file
        self._stored: list[SavedChat] = []  # each state in which this conversation was loaded or saved
        self._settings: dict[str, str] = {}  # from /set
        self._left = False

    def __enter__(self) -> Self:
        try:
            self._begin()
        except BaseException as error:
            self._speaker.__exit__(type(error), error, error.__traceback__)
            raise
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: Any) -> None:
        try:
            # Closing the terminal, which is how many people leave, ends it with one of several errors.
            if not (kind and issubclass(kind, KeyboardInterrupt | DeviceError)):
                self._keeper.save_cache(self._speaker)
        finally:
            self._speaker.__exit__(kind, *details)

    def answer_once(self, question: str) -> None:
        try:
            self._answer(question)
        finally:
            self._keeper.save(self._kept(), self._speaker)

    def run(self, keyboard: Keyboard, *, wait: bool) -> bool:
        """Chat until the input ends. Return False if a piped line was refused.

        With `wait`, the first text is not sent alone, but starts the first message.
        """
        all_taken = True
        if self._first and wait:
            self._opening = f"{self._first}\n\n"
        elif self._first:
            all_taken = self._survived(keyboard, self._answer, self._first)
        elif keyboard.attended and self._conversation.turns:
            keyboard.interrupted(self._recall)
        while not self._left:
            if keyboard.attended:
                terminal.tell("")
            if (typed := keyboard.read("> ")) is None:
                break
            if typed.strip():
                all_taken &= self._survived(keyboard, self._take, typed.removesuffix("\n"))
        return all_taken or keyboard.attended

    def _begin(self) -> None:
        stored = self._keeper.stored or Kept(SavedChat(self._own_system, []))
        self._settings = {name: value for name, value in stored.settings.items() if not was_typed(name)}
        system, turns = stored.chat
        if was_typed("system_prompt", "system_prompt_file"):
            system = self._own_system
        self._start(self._speaker, system, turns)
        generator = self._speaker.generator
        generator.check_length(self._conversation.system or "", "the system message")
        generator.check_length(self._first, "the first message")
        if self._keeper.stored:
            if (
                generator.context <= stored.context
                and self._speaker.talk.prompting.kept_tokens(True) is not None
            ):
                self._conversation.dropped = stored.dropped
            self._keeper.load_cache(self._speaker, self._conversation.prompt_for(""))
            terminal.note(f"Resumed {self._keeper.name}, after {counted(len(turns), 'turn')}.")

    def _start(self, speaker: Speaker, system: str | None, turns: Iterable[Turn]) -> None:
        """Load a model, and give it the conversation so far."""
        speaker.load(conversation=True)
        self._speaker, prompting = speaker, speaker.talk.prompting
        keep = prompting.kept_tokens(shifts_by_default=True)
        if keep == -1 and not self._first:
            keep = 0  # the prompt is the system message, which always stays
        self._conversation = Conversation(
            speaker.generator, speaker.template, system, stops=prompting.stops, keep=keep
        )
        self._conversation.restart(turns)
        self._tune(self._settings)

    def _tune(self, settings: dict[str, str]) -> None:
        talk, speaker = tuned(self._speaker.talk, settings), self._speaker
        if settings:
            speaker.sample_with(talk.sampling)
        chatting = talk.chatting
        reasoning = speaker.template.reasoning_switch(chatting.reasons, talk.sampling.constrained)
        self._conversation.request = ChatRequest(
            [], reasoning=reasoning, variables=chatting.template_variables, budget=chatting.budget
        )
        self._talk, self._settings = talk, settings

    def _survived(self, keyboard: Keyboard, action: Callable[[str], None], text: str) -> bool:
        try:
            if keyboard.interrupted(lambda: action(text)):
                terminal.write("\n")
        except DeviceError:
            raise
        except GgrtError as error:
            terminal.error(error)
            return False
        except OSError as error:
            if not error.filename:  # the terminal or the pipe has gone
                raise
            terminal.error(f"{error.filename!s:.200}: {error.strerror}")
            return False
        finally:
            self._keeper.save(self._kept(), self._speaker)
        return True

    def _take(self, typed: str) -> None:
        command, text = parse_line(typed)
        if not (self._speaker.is_loaded or command in ("/model", "/exit", "/save", "/keep")):
            self._start(self._speaker, *self._chat())
        if command is None:
            self._answer(text)
        else:
            getattr(self, f"_{command[1:]}")(*([text] if COMMANDS[command][0] else []))

    def _answer(self, question: str) -> None:
        """Send a message. Whatever was to go before it still waits if it gets no reply."""
        turns, whole = len(self._conversation.turns), self._files.before(self._opening + question)
        try:
            self._stream(self._conversation.reply(whole, self._talk.prompting.max_tokens))
        except KeyboardInterrupt:
            if len(self._conversation.turns) == turns:
                terminal.tell("The reply had not begun, so the message is left out.")
            raise
        except ContextFullError:
            self._opening = ""  # no command can take it back
            raise
        finally:
            if len(self._conversation.turns) > turns:
                self._files.clear()
                self._opening = ""

    def _stream(self, reply: abc.Generator[Piece, None, None]) -> None:
        generator = self._speaker.generator
        with closing(reply):
            shown = self._speaker.display.reply(
                piece for burst in in_bursts(reply) for piece in joined(burst)
            )
        warn_if_full(generator, "use a larger -c")
        if self._talk.prompting.max_tokens != 0:
            generator.check_whole(shown)

    def _recall(self) -> None:
        """Show where a resumed chat had got to."""
        question, reply = self._conversation.turns[-1]
        if sys.stdout.isatty():
            terminal.tell("")
            terminal.tell(f"> {excerpt(without_files(question)[0], 200)}")
            self._speaker.display.reply(mark_reasoning([Piece(reply)], ""))

    def _trim_cache(self) -> None:
        if self._keeper.name and self._speaker.is_loaded:
            self._keeper.trim_cache(self._speaker, self._conversation.prompt_for(self._files.before("")))

    def _chat(self) -> SavedChat:
        return SavedChat(self._conversation.system, list(self._conversation.turns))

    def _kept(self) -> Kept:
        speaker = self._speaker
        model = speaker.name, str(speaker.path)
        return Kept(
            self._chat(), *model, self._settings, speaker.generator.context, self._conversation.dropped
        )

    # The commands

    def _help(self) -> None:
        for line in help_lines():
            terminal.tell(line)

    def _exit(self) -> None:
        self._left = True

    def _read(self, names: str) -> None:
        generator = self._speaker.generator
        self._files.read(names, generator, generator.context - self._conversation.least_tokens(self._opening))

    def _undo(self) -> None:
        if not self._files.take_back():
            question, files = without_files(self._conversation.undo().question)
            terminal.tell(f"Taken back: {excerpt(question)}")
            self._files.restore(files)
        self._trim_cache()

    def _regen(self) -> None:
        self._stream(self._conversation.reply_again(self._talk.prompting.max_tokens))

    def _clear(self) -> None:
        self._keeper.move_on(self._speaker)
        self._conversation.restart()
        self._files.clear()
        self._opening, self._stored = "", []
        terminal.tell("The conversation starts again.")

    def _system(self, text: str) -> None:
        if text:
            self._speaker.generator.check_length(text, "the system message")
            self._conversation.system = self._own_system = text
            terminal.tell("The system message is set.")
        else:
            for line in (self._conversation.system or "None is set, so the template decides.").splitlines():
                terminal.tell(line)

    def _set(self, text: str) -> None:
        # Ollama spells these `/set parameter temperature 0.2` and `/set system TEXT`.
        if not (match := re.fullmatch(r"(?:parameter +)?([\w-]+)[ =]+(.+)", text, re.DOTALL)):
            raise InputError("/set takes a flag and its value", "write it as in /set temp 0.2")
        name, value = match.groups()
        if name == "system":
            self._system(unquoted(value))
        else:
            self._tune(self._settings | {parse_setting(name, value): value})
            self._show_settings()

    def _model(self, name: str) -> None:
        if name:
            source = ModelSource(str(typed_path(name)) if name[0] in "~'\"" else name)
            path, (first_path, talk) = source.locate(), self._first_model
            if path.absolute() != first_path and (plain := talk.for_another_model()) != talk:
                terminal.tell("The flags that were for the first model, such as adapters, are left out.")
                talk = plain
            speaker = Speaker(source.name_anywhere, path, talk)
            self._speaker.unload()  # both may not fit
            self._keeper.forget_cache()
            try:
                self._start(speaker, *self._chat())
            except DeviceError as error:
                raise InputError(error.cause, *error.remedies) from None
        terminal.tell(f"model: {self._speaker.name}")

    def _show(self) -> None:
        speaker, system = self._speaker, self._conversation.system
        terminal.tell(f"model: {speaker.name}, with a context of {speaker.generator.context} tokens")
        self._show_settings()
        terminal.tell(f"system: {excerpt(system) if system else 'none, so the template decides'}")
        if self._files.files:
            terminal.tell(f"waiting: {', '.join(self._files.files)}")
        later = "from the first reply on" if self._keeper.keeps_all else "no; /keep starts that"
        terminal.tell(f"kept: as {self._keeper.name}" if self._keeper.name else f"kept: {later}")

    def _show_settings(self) -> None:
        terminal.tell(f"settings: {', '.join(setting_phrases(self._talk, self._speaker.generator.sampling))}")

    def _stats(self) -> None:
        conversation, generator = self._conversation, self._speaker.generator
        used, context = len(conversation.prompt_for(self._files.before(""))), generator.context
        share = f"{used / context:.0%}" if used <= context else "too many for the next reply to see them all"
        terminal.tell(f"context: {used} of {context} tokens ({share})")
        terminal.tell(
            f"history: {counted(len(conversation.turns), 'turn')}, {len(conversation.dropped)} dropped"
        )
        for name, watch in (("prompts", generator.timings.prompt), ("replies", generator.timings.generation)):
            if watch.seconds:
                terminal.tell(f"{name}: {watch.tokens} tokens, {watch.tokens / watch.seconds:.1f} a second")
        terminal.tell(f"seed: {generator.sampler.seed}")

    def _keep(self, name: str) -> None:
        self._keeper.rename(name.strip("'\""), self._kept())
        self._trim_cache()
        terminal.tell(
            f"Each turn is saved. To go on later: ggrt chat --session {shlex.quote(self._keeper.name or '')}"
        )

    def _save(self, name: str) -> None:
        save_chat(typed_path(name), chat := self._chat(), self._stored)
        self._stored.append(chat)
        terminal.tell(f"Saved {counted(len(chat.turns), 'turn')}.")

    def _load(self, name: str) -> None:
        system, turns = chat = parse_chat(read_text(typed_path(name)), name)
        self._keeper.move_on(self._speaker)
        self._conversation.system = system if self._own_system is None else self._own_system
        self._conversation.restart(turns)
        self._stored = [chat]
        self._trim_cache()
        if system not in (None, self._conversation.system):
            terminal.tell("Your system message stays, in place of the file's.")
        last = f", ending with: {excerpt(turns[-1].reply)}" if turns else "."
        terminal.tell(f"Loaded {counted(len(turns), 'turn')}{last}")
