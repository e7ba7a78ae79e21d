"""`ggrt main`."""

import click

from ggrt.cli.options.parsing import Command
from ggrt.cli.options.talk import Talk, talk_options


@click.command("main", cls=Command)
@talk_options(
    conversation=None,
    help="Chat, or continue the prompt as it is. By default, chat if the model has a template.",
)
def command(talk: Talk) -> None:
    """Continue a prompt or chat, as llama.cpp's main does."""
    talk = talk.checked()
    from ggrt.cli.actions.talking import run

    run(talk)
