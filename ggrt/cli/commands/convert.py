"""`ggrt convert`."""

import os
from pathlib import Path

import click

from ggrt.cli import terminal
from ggrt.cli.options import values
from ggrt.cli.options.parsing import Command, at_most_one
from ggrt.cli.options.shared import value_option
from ggrt.errors import InputError, ModelError
from ggrt.formats.blocks import TensorType

# The converter's own table cannot be read without NumPy. A test keeps the two in step.
TYPE_NAMES = ("f32", "f16", "bf16", "q8_0", "q4_0")


@click.command("convert", cls=Command)
@click.argument("folder", type=Path)
@value_option(
    "-o", "--outfile", read=Path, metavar="FILE", help="The file to write. By default, FOLDER-TYPE.gguf here."
)
@value_option(
    "--outtype",
    read=values.choice(*TYPE_NAMES),
    metavar="TYPE",
    help=f"The type of the weights: {', '.join(TYPE_NAMES)}. By default q8_0, and f32 for an adapter.",
)
@value_option("--base", read=Path, metavar="FOLDER", help="For an adapter: where its base's config.json is.")
@click.option(
    "--base-model-id",
    metavar="OWNER/NAME",
    help="For an adapter: its base on the hub. By default, the base that the adapter names.",
)
def command(
    folder: Path, outfile: Path | None, outtype: str | None, base: Path | None, base_model_id: str | None
) -> None:
    """Make a GGUF from a folder with a safetensors model, or with a PEFT LoRA adapter."""
    at_most_one({"--base": base, "--base-model-id": base_model_id})
    from ggrt.converting import adapter, convert_folder

    is_adapter = bool(base or base_model_id) or adapter.is_adapter(folder)
    tensor_type = TensorType[(outtype or ("f32" if is_adapter else "q8_0")).upper()]
    destination = outfile or Path(f"{Path(os.path.realpath(folder)).name}-{tensor_type.name}.gguf")
    terminal.keep_clear(destination)
    with terminal.progress() as progress:
        if is_adapter:
            base = base or _find_base(adapter.base_of(folder), base_model_id)
            adapter.convert_adapter(
                folder, base, destination, tensor_type, progress, replace=outfile is not None
            )
        else:
            convert_folder(folder, destination, tensor_type, progress, replace=outfile is not None)
    terminal.write(terminal.one_line(str(destination)) + "\n")


def _find_base(stated: str, given: str | None) -> Path:
    """Return the folder with the config.json of an adapter's base: a folder here, or a name on the hub."""
    from ggrt.fetching import fetch_config

    if given:
        return fetch_config(given)
    if stated and os.path.isdir(stated):  # noqa: PTH112  (it never raises)
        return Path(stated)
    try:
        return fetch_config(stated)
    except (InputError, ModelError) as error:
        raise InputError(
            f"the adapter's base cannot be found: {error.cause}",
            "give --base FOLDER or --base-model-id OWNER/NAME",
        ) from None
