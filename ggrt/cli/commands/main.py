"""`ggrt main`."""

import click

from ggrt.cli.options.drafting import DraftFlags, drafting_options
from ggrt.cli.options.model import ModelSource, model_options
from ggrt.cli.options.parsing import Command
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
from ggrt.runtime.settings import Settings
from ggrt.sampling.settings import Sampling


@click.command("main", cls=Command)
@model_options
@prompting_options
@click.option(
    *("-cnv/-no-cnv", "--conversation/--no-conversation"),
    default=None,
    help="Chat, or continue the prompt as it is. By default, chat if the model has a template.",
)
@chatting_options
@interaction_options
@showing_options
@settings_options(
    0, "Tokens of context; 0 for the trained length, or as much of it as fits.", checkpoints_option
)
@drafting_options
@sampling_options
def command(
    source: ModelSource,
    prompting: Prompting,
    conversation: bool | None,
    chatting: Chatting,
    interaction: Interaction,
    showing: Showing,
    settings: Settings,
    drafts: DraftFlags,
    sampling: Sampling,
) -> None:
    """Continue a prompt or chat, as llama.cpp's main does."""
    untemplated = ["-no-cnv"] if conversation is False else interaction.framing_flags
    needy = [flag for flag in chatting.flags if flag != "-st"]  # a completion is a single turn too
    if untemplated and needy:
        raise click.UsageError(f"{needy[0]} needs a conversation; leave out either it or {untemplated[0]}")
    if chatting.single_turn and interaction.wanted:
        raise click.UsageError(f"-st leaves no turn for {interaction.flags[0]}; give one of them")
    from ggrt.cli.actions.talking import Talk

    talk = Talk(prompting, chatting, interaction, showing, sampling)
    talk.run(source, drafts.applied(settings), False if untemplated else conversation)
