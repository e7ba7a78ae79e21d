"""What `main` and `chat` do: find the model and the prompt, and run a conversation or a completion."""

import sys
from collections.abc import Collection
from pathlib import Path

import click

from ggrt.chat.kept import Kept
from ggrt.chat.template import has_template
from ggrt.cli import terminal
from ggrt.cli.actions import slash_commands
from ggrt.cli.actions.chatting import Chat
from ggrt.cli.actions.completing import Turns, complete
from ggrt.cli.actions.keeping import Keeper
from ggrt.cli.actions.speaker import Speaker
from ggrt.cli.options.model import ModelSource, locate
from ggrt.cli.options.talk import Talk, was_typed
from ggrt.cli.terminal.display import uses_colour
from ggrt.cli.terminal.echo import unechoed
from ggrt.cli.terminal.keyboard import Endings, Keyboard, unquoted
from ggrt.cli.terminal.piped import note_unread, read_piped
from ggrt.errors import InputError
from ggrt.generate.completion import Completion
from ggrt.generate.loop import check_prompt


def run(talk: Talk, default_model: str | None = None) -> None:
    """Load the model, and chat or complete. If the flags leave it open, a file with a template chats."""
    prompting = talk.prompting
    texts, system = prompting.read_prompt(), talk.chatting.read_system_prompt(prompting)
    talk = talk.with_template_read()
    with Keeper(talk.keeping) as keeper:
        speaker = Speaker(*_model(talk.source, keeper.stored, default_model), talk)
        conversation = (
            has_template(speaker.header.metadata) if talk.conversation is None else talk.conversation
        )
        if prompting.multiline and not (conversation or talk.interaction.wanted):
            raise click.UsageError("-mli is for typing to the model; add -i, or leave it out")
        prompt = _whole_prompt(talk, texts, conversation)
        if prompting.prompt_cache and not (conversation or prompt):
            raise click.UsageError("--prompt-cache spares the work on a prompt; give it with -p or -f")
        if conversation:
            with Chat(speaker, keeper, system, prompt) as chat:
                all_taken = _converse(talk, chat, prompt, keeper.history())
        else:
            with speaker:
                speaker.load(conversation=False)
                all_taken = _complete(talk, speaker, prompt)
    if not all_taken:
        raise click.exceptions.Exit(1)


def _model(source: ModelSource, resumed: Kept | None, default: str | None) -> tuple[str, Path]:
    """Return the model's name and its file. A resumed chat keeps its own, unless a flag names another."""
    if resumed and resumed.model and not was_typed(*vars(source)):
        if Path(resumed.file).exists():
            return resumed.model, Path(resumed.file)
        if Path(resumed.model).is_absolute():
            raise InputError(f"this chat's model, {resumed.model}, is gone", "name another with -m")
        return resumed.model, locate(resumed.model)
    if source.name is None and default:
        terminal.note(f"using {default}; name another model with -m FILE or -hf OWNER/NAME")
        source = ModelSource(hub_name=default)
    return source.name_anywhere, source.locate()


def _whole_prompt(talk: Talk, texts: list[str], conversation: bool) -> str:
    """Join the texts from flags to what was piped, if standard input is meant for the prompt.

    It may hold the user's turns instead, or the lines of a script's loop around a completion.
    """
    prompting, single_turn = talk.prompting, talk.chatting.single_turn
    if single_turn or not (conversation or talk.interaction.wanted):
        files = filter(None, [*prompting.prompt_files, talk.chatting.system_prompt_file])
        if single_turn or (prompting.prompt is None and not prompting.prompt_files):
            texts = [read_piped(files), *texts]
        else:
            note_unread(files)
    # A completion's texts join as `cat` would join them, since each file has lost its last newline.
    return ("\n\n" if conversation else "\n").join(filter(None, texts))


def _converse(talk: Talk, chat: Chat, first: str, history: Path | None) -> bool:
    multiline = talk.prompting.multiline
    # A final slash is the end of a URL far more often than a wish to send no newline, which no turn has.
    endings = Endings(multiline, slash=multiline, quotes=True)
    if not talk.chatting.single_turn and sys.stdin.isatty():
        sends = "a final \\ sends a message, " if multiline else ""
        terminal.note(f"/help lists the commands, {sends}Ctrl-C stops a reply, and Ctrl-D exits.")
    if talk.showing.display_prompt:
        for line in first.splitlines():
            terminal.note(f"> {line}")
    if talk.chatting.single_turn:
        question = first or _only_question(talk, endings, history)
        with unechoed():
            chat.answer_once(question)
        return True
    with _keyboard(talk, endings, slash_commands.NAMES, history) as keyboard:
        return chat.run(keyboard, wait=talk.interaction.interactive_first)


def _only_question(talk: Talk, endings: Endings, history: Path | None) -> str:
    question = ""
    if sys.stdin.isatty():
        with _keyboard(talk, endings, (), history) as keyboard:
            question = unquoted((keyboard.read("> ") or "").removesuffix("\n"))
    if not question.strip():
        raise InputError("there is no message to answer", "give one with -p, -f or standard input")
    return question


def _complete(talk: Talk, speaker: Speaker, prompt: str) -> bool:
    prompting, interactive = talk.prompting, talk.interaction.wanted
    generator, display = speaker.generator, speaker.display
    generator.check_length(prompt, "the prompt")
    tokens = generator.encode([(prompt, True)])
    if tokens or not interactive:
        check_prompt(tokens, generator.context)
    text = Completion(generator, tokens, stops=prompting.stops, keep=prompting.kept_tokens(interactive))
    if interactive and sys.stdin.isatty():
        sends = "A final \\" if prompting.multiline else "Enter"
        terminal.note(f"{sends} sends your text, or lets the model go on. Ctrl-C stops it, Ctrl-D exits.")
    if talk.showing.display_prompt:
        display.prompt(tokens)
    if not interactive:
        complete(text, generator, display, prompting)
        return True
    waits = talk.interaction.interactive_first or not prompt
    with _keyboard(talk, Endings(prompting.multiline, slash=True)) as keyboard:
        return Turns(text, generator, display, keyboard, prompting, talk.interaction).run(wait=waits)


def _keyboard(
    talk: Talk, endings: Endings, commands: Collection[str] = (), history: Path | None = None
) -> Keyboard:
    simple, coloured = talk.showing.simple_io, uses_colour(talk.showing.color)
    return Keyboard(endings, simple=simple, coloured=coloured, commands=commands, history=history)
