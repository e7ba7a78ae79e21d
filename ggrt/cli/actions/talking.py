"""What `main` and `chat` do: load a model, run a conversation or a completion, and give the timings."""

import sys
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial

import click

from ggrt.chat.conversation import Conversation
from ggrt.chat.template import ChatTemplate, Message, has_template
from ggrt.cli import terminal
from ggrt.cli.actions.chatting import COMMANDS, Chat
from ggrt.cli.actions.completing import Turns, complete
from ggrt.cli.actions.loading import open_runner, read_model
from ggrt.cli.options.model import ModelSource
from ggrt.cli.options.prompt import Chatting, Interaction, Prompting, Showing
from ggrt.cli.options.sampling import flag_for
from ggrt.cli.reports.settings import sampling_line
from ggrt.cli.terminal.display import Display, uses_colour
from ggrt.cli.terminal.keyboard import Endings, Keyboard
from ggrt.cli.terminal.piped import note_unread, read_piped
from ggrt.errors import InputError
from ggrt.generate.completion import Completion
from ggrt.generate.generator import Generator
from ggrt.generate.loop import check_prompt
from ggrt.generate.prompt_cache import PromptCache
from ggrt.generate.request import Timings
from ggrt.runtime.drafting import with_drafter
from ggrt.runtime.runner import Runner
from ggrt.runtime.settings import Settings
from ggrt.sampling.defaults import model_defaults, warn_of_unused
from ggrt.sampling.settings import Sampling
from ggrt.tokenizer import Tokenizer
from ggrt.tokenizer.utf8 import to_text


@dataclass(frozen=True)
class Talk:
    prompting: Prompting
    chatting: Chatting
    interaction: Interaction
    showing: Showing
    sampling: Sampling

    def run(self, source: ModelSource, settings: Settings, conversation: bool | None) -> None:
        """Load the model, and chat or complete.

        By default it chats if the file has a template or a flag asks for one.
        """
        prompting, chatting, showing = self.prompting, self.chatting, self.showing
        texts, system = prompting.read_prompt(), chatting.read_system_prompt(prompting)
        given = chatting.read_template()
        path, started = source.locate(), time.perf_counter()
        model = with_drafter(read_model(path, settings), settings.drafting)
        if conversation is None:
            conversation = bool(chatting.flags) or has_template(model.metadata)
        if prompting.multiline and not (conversation or self.interaction.wanted):
            raise click.UsageError("-mli is for typing to the model; add -i, or leave it out")
        prompt = self._whole_prompt(texts, conversation)
        if prompting.prompt_cache and not (conversation or prompt):
            raise click.UsageError("--prompt-cache spares the work on a prompt; give it with -p or -f")
        takes_turns = not chatting.single_turn if conversation else self.interaction.wanted
        if not (takes_turns or prompting.prompt_cache):  # nothing will go back to a checkpoint
            settings = replace(settings, context_checkpoints=0)
        defaults = model_defaults(self.sampling, model.metadata)
        sampling = replace(self.sampling, **defaults)
        warn_of_unused(sampling, self.sampling.given, flag_for)
        with ExitStack() as cleanup:
            template = cache = None
            if conversation:
                template = cleanup.enter_context(ChatTemplate(model.metadata, given))
            if template and given:  # a mistake in it shows before the weights load
                template.render([Message("user", "?")], model.tokenizer)
            if prompting.prompt_cache:
                types = settings.key_type, settings.value_type
                cache = PromptCache(
                    prompting.prompt_cache, model, *types, read_only=prompting.prompt_cache_ro
                )
                cleanup.enter_context(cache)
            runner = cleanup.enter_context(open_runner(model, settings))
            generator = Generator(
                runner,
                sampling,
                tokenizer=template.reply_tokenizer(model.tokenizer) if template else None,
                cache=cache,
                probabilities=showing.show_probs and uses_colour(showing.color),
                watch=partial(_list_tokens, model.tokenizer) if showing.verbose_prompt else None,
            )
            terminal.note(sampling_line(model, sampling, defaults))
            terminal.note(f"sampler seed: {generator.sampler.seed}")
            with _timed(generator.timings, runner, started) if showing.perf else nullcontext():
                if template:
                    all_taken = self._converse(generator, template, system, prompt)
                else:
                    all_taken = self._complete(generator, prompt)
                if cache and prompting.prompt_cache_all:
                    generator.abandon()
                    cache.save(generator.sequence)
        if not all_taken:
            raise click.exceptions.Exit(1)

    def _whole_prompt(self, texts: list[str], conversation: bool) -> str:
        """Join the texts from flags to what was piped, if standard input is meant for the prompt.

        It may hold the user's turns instead, or the lines of a script's loop around a completion.
        """
        prompting, single_turn = self.prompting, self.chatting.single_turn
        if single_turn or not (conversation or self.interaction.wanted):
            files = filter(None, [*prompting.prompt_files, self.chatting.system_prompt_file])
            if single_turn or (prompting.prompt is None and not prompting.prompt_files):
                texts = [read_piped(files), *texts]
            else:
                note_unread(files)
        # A completion's texts join as `cat` would join them, since each file has lost its last newline.
        return ("\n\n" if conversation else "\n").join(filter(None, texts))

    def _converse(self, generator: Generator, template: ChatTemplate, system: str | None, first: str) -> bool:
        prompting, display = self.prompting, Display(generator, self.showing)
        generator.check_length(system or "", "the system message")
        generator.check_length(first, "the first message")
        keep = prompting.kept_tokens(shifts_by_default=True)
        if keep == -1 and not first:
            keep = 0  # the prompt is the system message, which always stays
        reasoning = template.reasoning_switch(self.chatting.reasons, self.sampling.constrained)
        conversation = Conversation(
            generator, template, system, stops=prompting.stops, keep=keep, reasoning=reasoning
        )
        chat = Chat(conversation, generator, display, prompting.max_tokens)
        # A final slash is the end of a URL far more often than a wish to send no newline, which no turn has.
        endings = Endings(prompting.multiline, slash=prompting.multiline)
        if not self.chatting.single_turn and sys.stdin.isatty():
            sends = "a final \\ sends a message, " if prompting.multiline else ""
            terminal.note(f"/help lists the commands, {sends}Ctrl-C stops a reply, and Ctrl-D exits.")
        if self.showing.display_prompt:
            for line in first.splitlines():
                terminal.note(f"> {line}")
        if self.chatting.single_turn:
            chat.answer(first or self._only_question(endings, display))
            return True
        with self._keyboard(endings, display, COMMANDS) as keyboard:
            return chat.run(keyboard, first, wait=self.interaction.interactive_first)

    def _only_question(self, endings: Endings, display: Display) -> str:
        question = ""
        if sys.stdin.isatty():
            with self._keyboard(endings, display) as keyboard:
                question = (keyboard.read("> ") or "").removesuffix("\n")
        if not question.strip():
            raise InputError("there is no message to answer", "give one with -p, -f or standard input")
        return question

    def _complete(self, generator: Generator, prompt: str) -> bool:
        prompting, interactive = self.prompting, self.interaction.wanted
        generator.check_length(prompt, "the prompt")
        tokens = generator.encode([(prompt, True)])
        if tokens or not interactive:
            check_prompt(tokens, generator.context)
        text = Completion(generator, tokens, stops=prompting.stops, keep=prompting.kept_tokens(interactive))
        display = Display(generator, self.showing)
        if interactive and sys.stdin.isatty():
            sends = "A final \\" if prompting.multiline else "Enter"
            terminal.note(f"{sends} sends your text, or lets the model go on. Ctrl-C stops it, Ctrl-D exits.")
        if self.showing.display_prompt:
            display.prompt(tokens)
        if not interactive:
            complete(text, generator, display, prompting)
            return True
        waits = self.interaction.interactive_first or not prompt
        with self._keyboard(Endings(prompting.multiline, slash=True), display) as keyboard:
            return Turns(text, generator, display, keyboard, prompting, self.interaction).run(wait=waits)

    def _keyboard(self, endings: Endings, display: Display, commands: Collection[str] = ()) -> Keyboard:
        return Keyboard(endings, simple=self.showing.simple_io, coloured=display.coloured, commands=commands)


def _list_tokens(tokenizer: Tokenizer, tokens: Sequence[int]) -> None:
    for token in tokens:
        terminal.tell(f"{token:6d} -> '{to_text(tokenizer.piece(token, special=True))}'")


@contextmanager
def _timed(timings: Timings, runner: Runner, started: float) -> Iterator[None]:
    """End with the timings, also after Ctrl-C, which is how a text with no limit ends."""
    loaded = time.perf_counter()
    try:
        yield
    except KeyboardInterrupt:
        _report(timings, runner, loaded - started, time.perf_counter() - loaded)
        raise
    _report(timings, runner, loaded - started, time.perf_counter() - loaded)


def _report(timings: Timings, runner: Runner, loading: float, total: float) -> None:
    """Print the timings in llama.cpp's format, which scripts search for."""
    terminal.note(f"{'load':>11} time = {1000 * loading:10.2f} ms")
    for name, watch, unit in (
        ("sampling", timings.sampling, "runs"),
        ("prompt eval", timings.prompt, "tokens"),
        ("eval", timings.generation, "runs"),
    ):
        if watch.tokens and watch.seconds:
            milliseconds = 1000 * watch.seconds
            terminal.note(
                f"{name:>11} time = {milliseconds:10.2f} ms / {watch.tokens:5d} {unit:6} "
                f"({milliseconds / watch.tokens:8.2f} ms per token, "
                f"{watch.tokens / watch.seconds:8.2f} tokens per second)"
            )
    tokens = timings.prompt.tokens + timings.generation.tokens
    terminal.note(f"{'total':>11} time = {1000 * total:10.2f} ms / {tokens:5d} tokens")
    if drafted := timings.drafts.drafted:
        kept = timings.drafts.kept
        terminal.note(
            f"draft acceptance = {kept / drafted:10.5f}    ({kept:5d} accepted / {drafted:5d} generated)"
        )
    choices, hits, uploads = runner.programs.expert_tally()
    if choices:
        terminal.note(
            f"expert cache hit = {100 * hits / choices:10.2f} %  / {choices:5d} choices ({uploads} uploads)"
        )
