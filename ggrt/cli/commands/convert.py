"""`ggrt convert`."""

import json
from pathlib import Path
from typing import Any

import click

from ggrt.cli import terminal
from ggrt.cli.options import values
from ggrt.cli.options.model import offline_option, token_option
from ggrt.cli.options.parsing import Command, at_most_one
from ggrt.cli.options.shared import value_option
from ggrt.quantizing.request import Destination

# The converter's own table cannot be read without NumPy. A test keeps the two in step.
TYPE_NAMES = ("f32", "f16", "bf16", "q8_0", "q4_0")
_LARGEST_METADATA = 1 << 20


def _metadata(name: str) -> dict[str, Any]:
    try:
        with Path(name).open("rb") as file:
            keys = json.loads(file.read(_LARGEST_METADATA))
    except OSError as error:
        raise ValueError(f"{name}: {error.strerror}") from None
    except (ValueError, RecursionError):
        keys = None
    if not isinstance(keys, dict):
        raise ValueError(f'{name} is not a JSON object of up to 1 MiB, such as {{"general.author": "Ada"}}')
    return keys


@click.command("convert", cls=Command)
@click.argument("source", metavar="FOLDER|OWNER/NAME")
@click.option(
    *("-o", "--outfile"),
    metavar="FILE",
    help="The file to write, or a folder for it. By default, NAME-TYPE.gguf here.",
)
@value_option(
    "--outtype",
    read=values.choice(*TYPE_NAMES, "auto"),
    metavar="TYPE",
    help=f"The type of the weights: {', '.join(TYPE_NAMES)}, or auto for the checkpoint's own. "
    "By default q8_0, and f32 for an adapter.",
)
@value_option(
    "--metadata",
    read=_metadata,
    metavar="FILE",
    help="JSON with general.* keys, to correct the model card's.",
)
@click.option("--model-name", metavar="NAME", help="The same for general.name.")
@value_option("--base", read=Path, metavar="FOLDER", help="For an adapter: where its base's config.json is.")
@click.option(
    "--base-model-id",
    metavar="OWNER/NAME",
    help="For an adapter: its base on the hub. By default, the base that the adapter names.",
)
@token_option
@offline_option
def command(
    source: str,
    outfile: str | None,
    outtype: str | None,
    metadata: dict[str, Any] | None,
    model_name: str | None,
    base: Path | None,
    base_model_id: str | None,
) -> None:
    """Make a GGUF from a safetensors model or a PEFT LoRA adapter, in a folder or on the hub."""
    at_most_one({"--base": base, "--base-model-id": base_model_id})
    from ggrt.conversion import convert

    destination = Destination.of("." if outfile is None else outfile)
    stated = (metadata or {}) | ({"general.name": model_name} if model_name else {})
    terminal.keep_clear(destination.path)
    with terminal.progress() as progress:
        path = convert(
            source, destination, outtype, stated, base=base, base_name=base_model_id, progress=progress
        )
    terminal.write(terminal.one_line(str(path)) + "\n")
