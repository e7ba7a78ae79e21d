"""`ggrt compare`."""

import os
from pathlib import Path

import click

from ggrt.cli import terminal
from ggrt.cli.commands.perplexity import chunks_option
from ggrt.cli.options.jobs import corpus_options, job_options
from ggrt.cli.options.model import locate, offline_option, token_option
from ggrt.cli.options.parsing import Command
from ggrt.cli.options.shared import value_option
from ggrt.datasets.corpus import Corpus
from ggrt.runtime.settings import Settings


@click.command("compare", cls=Command)
@click.argument("base", metavar="BASE|FOLDER")
@click.argument("quants", nargs=-1)
@corpus_options
@chunks_option
@value_option(
    "--plot", read=Path, metavar="FILE", help="Draw KL divergence against size, as .png, .svg or .pdf."
)
@value_option(
    "--markdown",
    read=Path,
    metavar="FILE",
    help="Put the table and the plot in a model card, such as README.md.",
)
@token_option
@offline_option
@job_options
def command(
    base: str,
    quants: tuple[str, ...],
    corpus: Corpus,
    chunks: int | None,
    plot: Path | None,
    markdown: Path | None,
    settings: Settings,
    as_json: bool,
) -> None:
    """Measure quants against their base: size, perplexity, KL divergence and top-token agreement.

    A folder stands for the models in it. If it comes first, its F16, BF16 or F32 model is the base.
    """
    if not quants and not os.path.isdir(base):  # noqa: PTH112  (it never raises)
        raise click.UsageError("no QUANTS are named; give them or their folder after the base")
    if not corpus.paths:
        raise click.UsageError("there is nothing to score; give -f FILE")
    from ggrt.cli.actions.scoring import Scoring
    from ggrt.cli.reports.compare import write_as_json
    from ggrt.comparing import reports
    from ggrt.comparing.folders import find_models
    from ggrt.comparing.table import table_of
    from ggrt.fetching import locate_unquantized

    for path in filter(None, (plot, markdown)):
        terminal.keep_clear(path)
    with reports.claimed(markdown, plot, corpus) as write_reports:
        with terminal.progress() as progress:
            first = locate_unquantized(base, progress)
        base_path, quant_paths = find_models([first, *map(locate, quants)])
        comparison = Scoring(base_path, settings, as_json).compare(quant_paths, corpus, chunks)
        if as_json:
            write_as_json(comparison)
        else:
            terminal.write(table_of(comparison))
        write_reports(comparison)
