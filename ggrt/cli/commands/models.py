"""`ggrt pull`, `ggrt list` and `ggrt rm`."""

from datetime import datetime

import click

from ggrt.cli import terminal
from ggrt.cli.options.model import offline_option, token_option
from ggrt.cli.options.parsing import Command
from ggrt.formatting import table


@click.command("pull", cls=Command)
@click.argument("names", metavar="OWNER/NAME[:QUANT]...", nargs=-1, required=True)
@token_option
@offline_option
def pull(names: tuple[str, ...]) -> None:
    """Download models from the Hugging Face hub, or bring them up to date, and print their files."""
    from ggrt.fetching import fetch_model
    from ggrt.hub import ModelRequest

    for name in names:  # a mistake should not wait for the downloads before it
        ModelRequest.parse(name)
    for name in names:
        with terminal.progress() as progress:
            path = fetch_model(name, progress, update=True)
        terminal.write(f"{terminal.one_line(str(path))}\n")


@click.command("list", cls=Command)
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with each model's files.")
def list_(as_json: bool) -> None:
    """List the models that have been downloaded or converted, with their size and last use."""
    from ggrt.cli.reports.jobs import write_json
    from ggrt.hub import DEFAULT_MODEL
    from ggrt.hub.choosing import quant_of
    from ggrt.hub.stored import Store

    store, rows, records = Store(), [], []
    for item in store.items:
        name, quant, size = store.name_of(item), quant_of(item.file), item.size
        used = datetime.fromtimestamp(int(item.last_used)).astimezone()
        rows.append(
            [terminal.one_line(name), quant, item.kind.value, f"{used:%Y-%m-%d %H:%M}", terminal.size(size)]
        )
        fields = {"name": name, "type": quant or None, "kind": item.kind.value, "bytes": size}
        records.append(fields | {"last_used": used.isoformat(), "files": list(map(str, item.paths))})
    if as_json:
        write_json({"models": records})
    elif rows:
        for line in table(("name", "type", "kind", "last used", "size"), rows, text_columns=4):
            terminal.write(f"{line}\n")
    else:
        terminal.note(f"there are no models yet; try `ggrt pull {DEFAULT_MODEL}`")


@click.command("rm", cls=Command)
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
@click.option(
    "--all", "every", is_flag=True, help="Delete every quant of a repository that has several here."
)
@click.option("--dry-run", is_flag=True, help="Show what would be deleted.")
def rm(names: tuple[str, ...], every: bool, dry_run: bool) -> None:
    """Delete models, by the names that `ggrt list` shows.

    OWNER/NAME:QUANT is that quant alone. OWNER/NAME also takes the safetensors that it was converted from.
    """
    from ggrt.hub.stored import Store

    store = Store()
    items = list(dict.fromkeys(item for name in names for item in store.named(name, every=every)))
    lines = [f"{terminal.one_line(store.name_of(item))} ({terminal.size(item.size)})\n" for item in items]
    if dry_run:
        terminal.write("".join(f"would delete {line}" for line in lines))
    else:
        freed = store.remove(items)
        terminal.write("".join(f"deleted {line}" for line in lines) + f"freed {terminal.size(freed)}\n")
