"""`ggrt tokenize`."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ggrt.cli import terminal
from ggrt.cli.options import values
from ggrt.cli.options.model import ModelSource, model_options
from ggrt.cli.options.parsing import Command, at_most_one
from ggrt.cli.options.shared import override_option, value_option
from ggrt.datasets.text import read_bytes, read_stream
from ggrt.runtime.settings import Scalar

if TYPE_CHECKING:
    from ggrt.tokenizer import Tokenizer


@click.command("tokenize", cls=Command)
@model_options
@click.option("-p", "--prompt", metavar="TEXT", help="The text to tokenize.")
@value_option("-f", "--file", read=Path, metavar="FILE", help="Tokenize the bytes of a file, decompressed.")
@click.option("--stdin", is_flag=True, help="Tokenize standard input.")
@click.option("--ids", is_flag=True, help="Print only the ids, as [1, 2, 3].")
@click.option("--no-bos", is_flag=True, help="Add no BOS token, even if the model wants one.")
@click.option(
    "-e",
    "--escape/--no-escape",
    default=None,
    help=r"Read \n, \t, \xHH and the like. On by default for -p, and off for -f and --stdin.",
)
@click.option("--no-parse-special", is_flag=True, help="Read the spellings of control tokens as text.")
@click.option("--show-count", is_flag=True, help="End with the number of tokens.")
@click.option("--log-disable", is_flag=True, help="Show no notes or warnings.")
@override_option
def command(
    source: ModelSource,
    prompt: str | None,
    file: Path | None,
    stdin: bool,
    ids: bool,
    no_bos: bool,
    escape: bool | None,
    no_parse_special: bool,
    show_count: bool,
    overrides: tuple[tuple[str, Scalar], ...],
) -> None:
    """Show a text's tokens, as llama-tokenize does."""
    at_most_one({"-p": prompt, "-f": file, "--stdin": stdin or None})
    if prompt is None and file is None and not stdin:
        raise click.UsageError("there is no text to tokenize; give -p TEXT, -f FILE or --stdin")
    tokenizer = _load(source.locate(), dict(overrides))
    text = _read(prompt, file)
    if escape is None:
        escape = prompt is not None
    tokens = tokenizer.encode(
        values.unescape(text) if escape else text,
        add_special=tokenizer.add_bos and not no_bos,
        parse_special=not no_parse_special,
    )
    if ids:
        terminal.write(f"{tokens}\n")
    else:
        lines = {
            token: b"%6d -> '%s'\n" % (token, tokenizer.piece(token, special=True)) for token in set(tokens)
        }
        terminal.write_bytes(b"".join(lines[token] for token in tokens))
    if show_count:
        terminal.write(f"Total number of tokens: {len(tokens)}\n")


def _load(path: Path, overrides: dict[str, Scalar]) -> "Tokenizer":
    from ggrt.formats.mistakes import refuse_accessory
    from ggrt.formats.model_file import read_model_file
    from ggrt.runtime.overrides import CorrectedMetadata, warn_of_unread
    from ggrt.tokenizer import load_tokenizer

    stated = read_model_file(path, with_tensors=False).metadata
    refuse_accessory(stated)
    metadata = CorrectedMetadata(stated, overrides)
    tokenizer = load_tokenizer(metadata)
    for key in overrides:
        if key not in metadata.used:
            warn_of_unread(key, metadata, "the tokenizer")
    return tokenizer


def _read(prompt: str | None, file: Path | None) -> bytes:
    if prompt is not None:
        return os.fsencode(prompt)
    if file is None:
        return read_stream(sys.stdin.buffer, "standard input")
    return read_bytes(file, decompress=True)
