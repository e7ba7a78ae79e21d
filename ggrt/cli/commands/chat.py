"""`ggrt chat`."""

import click

from ggrt.cli import terminal
from ggrt.cli.options.drafting import DraftFlags, drafting_options
from ggrt.cli.options.model import ModelSource, model_options
from ggrt.cli.options.parsing import Command
from ggrt.cli.options.prompt import (
    Chatting,
    Interaction,
    Prompting,
    Showing,
    chatting_options,
    prompting_options,
    showing_options,
)
from ggrt.cli.options.sampling import sampling_options
from ggrt.cli.options.shared import checkpoints_option, settings_options
from ggrt.runtime.settings import Settings
from ggrt.sampling.settings import Sampling


@click.command("chat", cls=Command)
@model_options
@prompting_options
@chatting_options
@click.option(
    *("-cnv", "--conversation", "-i", "--interactive"),
    is_flag=True,
    expose_value=False,
    help="Chat, which is always so here.",
)
@showing_options
@settings_options(
    0, "Tokens of context; 0 for the trained length, or as much of it as fits.", checkpoints_option
)
@drafting_options
@sampling_options
def command(
    source: ModelSource,
    prompting: Prompting,
    chatting: Chatting,
    showing: Showing,
    settings: Settings,
    drafts: DraftFlags,
    sampling: Sampling,
) -> None:
    """Chat with a model. If none is named, a small one comes from the hub."""
    if source == ModelSource():
        from ggrt.hub import DEFAULT_MODEL

        terminal.note(f"using {DEFAULT_MODEL}; name another model with -m FILE or -hf OWNER/NAME")
        source = ModelSource(hub_name=DEFAULT_MODEL)
    from ggrt.cli.actions.talking import Talk

    Talk(prompting, chatting, Interaction(), showing, sampling).run(
        source, drafts.applied(settings), conversation=True
    )
