"""`ggrt chats`."""

from contextlib import ExitStack, closing
from datetime import datetime
from pathlib import Path

import click

from ggrt.cli import terminal
from ggrt.cli.options.parsing import Command
from ggrt.errors import InputError
from ggrt.formatting import table
from ggrt.printable import excerpt, one_line


@click.command("chats", cls=Command)
@click.option("--delete", metavar="NAME", multiple=True, help="Delete a chat. It can be repeated.")
@click.option("--delete-history", is_flag=True, help="Delete the typed lines that --keep-chats has stored.")
def command(delete: tuple[str, ...], delete_history: bool) -> None:
    """List the chats that are kept, or delete some."""
    from ggrt.chat.kept import KeptChat, chats_folder, history_path, kept_files

    with ExitStack() as claims:  # all of them first, so that one mistake deletes nothing
        chats = [claims.enter_context(closing(KeptChat(name))) for name in dict.fromkeys(delete)]
        if missing := [chat.name for chat in chats if not chat.exists]:
            raise InputError(f"there is no chat named {missing[0]}", "see `ggrt chats`")
        for chat in chats:
            terminal.tell(f"Deleted {chat.name}, which freed {terminal.size(chat.delete())}.")
    if delete_history:
        history_path().unlink(missing_ok=True)
        terminal.tell("Deleted the history of typed lines.")
    if delete or delete_history:
        return
    if not (rows := [_row(path) for path in kept_files()]):
        terminal.tell("No chat is kept. Start one with `ggrt chat --session NAME`.")
        return
    for line in table(["Name", "Last turn", "Model", "Starts with", "Turns"], rows, text_columns=4):
        terminal.write(f"{line}\n")
    terminal.tell(f"They are in {chats_folder()}. To go on with one: ggrt chat --session NAME")


def _row(path: Path) -> list[str]:
    from ggrt.chat.attachments import without_files
    from ggrt.chat.kept import read_kept

    name, time = one_line(path.stem), f"{datetime.fromtimestamp(path.stat().st_mtime):%Y-%m-%d %H:%M}"
    try:
        kept = read_kept(path.stem)
    except (InputError, OSError):
        return [name, time, "", "(cannot be read)", ""]
    turns = kept.chat.turns
    start = excerpt(without_files(turns[0].question)[0], 30) if turns else ""
    return [name, time, one_line(Path(kept.model).name), one_line(start), str(len(turns))]
