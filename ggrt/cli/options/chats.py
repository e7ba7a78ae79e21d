"""The options that keep chats on the disk."""

from dataclasses import dataclass

import click

from ggrt.cli.options.parsing import option_group


@dataclass(frozen=True)
class Keeping:
    session: str | None
    keep_chats: bool


keeping_options = option_group(
    "keeping",
    Keeping,
    click.option(
        "--session", metavar="NAME", help="Go on with the chat of this name, or start it. Each turn is saved."
    ),
    click.option(
        "--keep-chats/--no-keep-chats",
        help="Save every chat, and the history of the lines that you type. By default nothing is stored.",
    ),
)
