"""`ggrt chat`."""

from dataclasses import replace

import click

from ggrt.cli.options.parsing import Command
from ggrt.cli.options.talk import Talk, talk_options


@click.command("chat", cls=Command)
@talk_options(conversation=True, help="Chat, which is the default, or continue the prompt as it is.")
def command(talk: Talk) -> None:
    """Chat with a model. If none is named, a small one comes from the hub."""
    if talk.conversation:  # a chat takes turns anyway
        talk = replace(talk, interaction=replace(talk.interaction, interactive=False))
    talk = talk.checked()
    from ggrt.cli.actions.talking import run
    from ggrt.hub import DEFAULT_MODEL

    run(talk, DEFAULT_MODEL)
