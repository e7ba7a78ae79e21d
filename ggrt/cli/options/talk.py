"""All the options of `main` and `chat`, as one value."""

import functools
from dataclasses import dataclass, replace
from typing import Any, Self

import click

from ggrt.cli.options.chats import Keeping, keeping_options
from ggrt.cli.options.defaults import source_of
from ggrt.cli.options.drafting import DraftFlags, drafting_options
from ggrt.cli.options.model import ModelSource, model_options
from ggrt.cli.options.parsing import Callback, Decorator
from ggrt.cli.options.prompt import (
    Chatting,
    Interaction,
    Prompting,
    Showing,
    chatting_options,
    interaction_options,
    prompting_options,
    showing_options,
)
from ggrt.cli.options.sampling import sampling_options
from ggrt.cli.options.shared import checkpoints_option, settings_options
from ggrt.runtime.settings import Corrections, Drafting, DraftSource, Settings
from ggrt.sampling.settings import Sampling


@dataclass(frozen=True)
class Talk:
    source: ModelSource
    prompting: Prompting
    conversation: bool | None  # None leaves it to the model's file
    chatting: Chatting
    keeping: Keeping
    interaction: Interaction
    showing: Showing
    settings: Settings
    sampling: Sampling

    def checked(self) -> Self:
        """Refuse flags that contradict each other, and settle whether the flags ask for a conversation."""
        chatting, interaction = self.chatting, self.interaction
        untemplated = ["-no-cnv"] if self.conversation is False else interaction.framing_flags
        needy = [flag for flag in chatting.flags if flag != "-st"]  # a completion is a single turn too
        needy += [] if self.keeping.session is None else ["--session"]
        if untemplated and needy:
            raise click.UsageError(
                f"{needy[0]} needs a conversation; leave out either it or {untemplated[0]}"
            )
        if chatting.single_turn and interaction.wanted:
            raise click.UsageError(f"-st leaves no turn for {interaction.flags[0]}; give one of them")
        if untemplated or needy or chatting.single_turn:
            return replace(self, conversation=not untemplated)
        return self

    def with_template_read(self) -> Self:
        """Put the template's text in place of its file, which may be a pipe that can be read only once."""
        template = self.chatting.read_template()
        return replace(self, chatting=replace(self.chatting, chat_template=template, chat_template_file=None))

    def for_another_model(self) -> Self:
        """Leave out the flags that were written for one model's weights, metadata or tokens."""
        drafting = self.settings.drafting
        if drafting.model_path or DraftSource.MTP in drafting.sources:
            drafting = Drafting()
        return replace(
            self,
            prompting=replace(
                self.prompting, prompt_cache=None, prompt_cache_all=False, prompt_cache_ro=False
            ),
            chatting=replace(self.chatting, chat_template=None),
            settings=replace(self.settings, corrections=Corrections(), drafting=drafting),
            sampling=replace(self.sampling, logit_bias={}),
        )


def was_typed(*parameters: str) -> bool:
    """Tell whether the command line gave any of these, by a flag or by the preset that it names."""
    sources = filter(None, map(source_of, parameters))
    return any(source == "flag" or "[presets." in source for source in sources)


def talk_options(*, conversation: bool | None, help: str) -> Decorator:
    """Declare the flags, with a default and help for -cnv. They reach a command as one argument, `talk`."""
    options = (
        model_options,
        prompting_options,
        click.option("-cnv/-no-cnv", "--conversation/--no-conversation", default=conversation, help=help),
        chatting_options,
        keeping_options,
        interaction_options,
        showing_options,
        settings_options(
            0, "Tokens of context; 0 for the trained length, or as much of it as fits.", checkpoints_option
        ),
        drafting_options,
        sampling_options,
    )

    def decorate(callback: Callback) -> Callback:
        @functools.wraps(callback)
        def gather(settings: Settings, drafts: DraftFlags, **groups: Any) -> Any:
            return callback(talk=Talk(settings=drafts.applied(settings), **groups))

        decorated: Callback = gather
        for option in reversed(options):
            decorated = option(decorated)
        return decorated

    return decorate
