"""The options that the commands for long jobs share: their input, and where they run."""

from dataclasses import dataclass
from pathlib import Path

import click

from ggrt.cli.options import values
from ggrt.cli.options.parsing import at_most_one, option_group
from ggrt.cli.options.shared import settings_options, value_option
from ggrt.datasets.corpus import Corpus

CHUNK_TOKENS = 512


@dataclass(frozen=True)
class _Files(Corpus):
    def __post_init__(self) -> None:
        at_most_one({"-f": self.files or None, "-bf": self.binary_files or None})
        if self.column is not None and not self.files:
            raise click.UsageError("--column chooses within the files of -f; give one, or leave it out")


corpus_options = option_group(
    "corpus",
    _Files,
    value_option(
        *("-f", "--file", "files"),
        read=Path,
        metavar="FILE",
        multiple=True,
        help="Plain text, JSON Lines or Parquet. Repeat it for several files.",
    ),
    value_option(
        *("-bf", "--binary-file", "binary_files"),
        read=Path,
        metavar="FILE",
        multiple=True,
        help="A file to take byte for byte.",
    ),
    click.option("--column", metavar="NAME", help="The field of each record that holds its text or chat."),
)


memory_option = value_option(
    "--memory",
    read=values.size,
    metavar="SIZE",
    help="Stay within this much RAM, such as 8GiB, by holding a few layers at a time.",
)
job_options = settings_options(
    CHUNK_TOKENS,
    "Tokens in a chunk; 0 for what the model was trained on.",
    memory_option,
    click.option("--scheduler", metavar="ADDRESS", help="Spread the chunks over this Dask cluster."),
    click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object."),
    click.option("--log-disable", is_flag=True, help="Show no notes or warnings."),
)
