"""`ggrt embed`."""

import sys
from pathlib import Path

import click

from ggrt.cli.options import values
from ggrt.cli.options.model import ModelSource, model_options
from ggrt.cli.options.parsing import Command
from ggrt.cli.options.shared import settings_options, value_option
from ggrt.cli.options.texts import Texts, norm_option, pooling_option, texts_options
from ggrt.runtime.settings import Settings

FORMATS = "json", "json+", "array", "raw", "npy"


@click.command("embed", cls=Command)
@model_options
@texts_options
@pooling_option
@norm_option
@value_option(
    *("--embd-output-format", "form"),
    read=values.choice(*FORMATS),
    metavar="|".join(FORMATS),
    help="json+ adds cosine similarities. By default npy if the name of -o ends so, and else json.",
)
@value_option("-o", "--output", read=Path, metavar="FILE", help="Write to this file, and not to stdout.")
@click.option("--log-disable", is_flag=True, help="Show no notes or warnings.")
@settings_options(0, "The most tokens in a text; 0 for what the model was trained on.")
def command(
    source: ModelSource,
    texts: Texts,
    pooling: str | None,
    order: int | None,
    form: str | None,
    output: Path | None,
    settings: Settings,
) -> None:
    """Turn texts into embeddings, or score them against a query."""
    named_npy = output is not None and output.suffix.lower() == ".npy"
    if named_npy and form not in (None, "npy"):
        raise click.UsageError(f"--embd-output-format {form} cannot go into a .npy file; give one of them")
    form = form or ("npy" if named_npy else "json")
    if form == "npy" and output is None and sys.stdout.isatty():
        raise click.UsageError("npy is not for a terminal; give -o FILE")
    from ggrt.cli.actions.embedding import embed

    embed(source, texts, pooling, order, form, output, settings)
