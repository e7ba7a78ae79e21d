"""The model that `main` or `chat` talks with: read it, load it as the flags ask, and give its timings."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Self

from ggrt.chat.template import ChatTemplate, Message
from ggrt.cli import terminal
from ggrt.cli.actions.loading import open_runner, read_model
from ggrt.cli.options.sampling import flag_for
from ggrt.cli.options.talk import Talk
from ggrt.cli.reports.settings import sampling_line
from ggrt.cli.reports.timings import timed
from ggrt.cli.terminal.display import Display, uses_colour
from ggrt.generate.generator import Generator
from ggrt.generate.prompt_cache import PromptCache
from ggrt.runtime.drafting import with_drafter
from ggrt.sampling.defaults import model_defaults, warn_of_unused
from ggrt.sampling.settings import Sampling
from ggrt.tokenizer import Tokenizer
from ggrt.tokenizer.utf8 import to_text


class Speaker:
    """A model's header and flags, and from `load` until `unload` its generator."""

    generator: Generator
    display: Display
    template: ChatTemplate  # only for a conversation

    def __init__(self, name: str, path: Path, talk: Talk) -> None:
        """Read the header. `name` is what the user called the model."""
        started = time.perf_counter()
        self.name, self.path, self.talk = name, path.absolute(), talk
        self.header = with_drafter(read_model(path, talk.settings), talk.settings.drafting)
        self.is_loaded = False
        self._cleanup, self._reading = ExitStack(), time.perf_counter() - started

    def load(self, *, conversation: bool) -> None:
        talk, model, started = self.talk, self.header, time.perf_counter() - self._reading
        prompting, showing, settings = talk.prompting, talk.showing, talk.settings
        takes_turns = not talk.chatting.single_turn if conversation else talk.interaction.wanted
        is_stored = prompting.prompt_cache or talk.keeping.session or talk.keeping.keep_chats
        if not (takes_turns or is_stored):  # nothing will go back to a checkpoint
            settings = replace(settings, context_checkpoints=0)
        defaults = model_defaults(talk.sampling, model.metadata)
        sampling = replace(talk.sampling, **defaults)
        warn_of_unused(sampling, talk.sampling.given, flag_for)
        with ExitStack() as cleanup:
            if conversation:
                given = talk.chatting.chat_template
                self.template = cleanup.enter_context(ChatTemplate(model.metadata, given))
                if given:  # a mistake in it shows before the weights load
                    self.template.render([Message("user", "?")], model.tokenizer)
            cache = None
            if path := prompting.prompt_cache:
                cache = cleanup.enter_context(self.prompt_cache(path, read_only=prompting.prompt_cache_ro))
            runner = cleanup.enter_context(open_runner(model, settings))
            self.generator = Generator(
                runner,
                sampling,
                tokenizer=self.template.reply_tokenizer(model.tokenizer) if conversation else None,
                cache=cache,
                probabilities=showing.show_probs and uses_colour(showing.color),
                watch=partial(_list_tokens, model.tokenizer) if showing.verbose_prompt else None,
            )
            terminal.note(sampling_line(model, sampling, defaults))
            terminal.note(f"sampler seed: {self.generator.sampler.seed}")
            self.display = Display(self.generator, showing, reasoning_apart=talk.chatting.reasoning_apart)
            if showing.perf:
                cleanup.enter_context(timed(self.generator.timings, runner, started))
            if cache and prompting.prompt_cache_all:
                cleanup.push(partial(self._save_all, cache))
            self._cleanup, self.is_loaded = cleanup.pop_all(), True

    def unload(self) -> None:
        self.__exit__(None, None, None)

    def prompt_cache(self, path: Path, *, read_only: bool) -> PromptCache:
        types = self.talk.settings.key_type, self.talk.settings.value_type
        return PromptCache(path, self.header, *types, read_only=read_only)

    def sample_with(self, asked: Sampling) -> None:
        """Go on with other settings. The model's file fills in those that are left open."""
        sampling = replace(asked, **model_defaults(asked, self.header.metadata))
        warn_of_unused(sampling, asked.given, flag_for)
        self.generator.sample_with(sampling)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.is_loaded = False
        self._cleanup.__exit__(kind, error, traceback)

    def _save_all(self, cache: PromptCache, failure: object, *_: object) -> None:
        if not failure:
            self.generator.abandon()
            cache.save(self.generator.sequence)


def _list_tokens(tokenizer: Tokenizer, tokens: Sequence[int]) -> None:
    for token in tokens:
        terminal.tell(f"{token:6d} -> '{to_text(tokenizer.piece(token, special=True))}'")
