"""`ggrt compare`."""

import os
from dataclasses import dataclass
from pathlib import Path

import click

from ggrt.cli import terminal
from ggrt.cli.commands.perplexity import (
    assistant_option,
    chunks_option,
    for_whole_chats,
    multiple_choice_options,
)
from ggrt.cli.options.jobs import corpus_options, job_options
from ggrt.cli.options.model import locate, offline_option, token_option
from ggrt.cli.options.parsing import Command, at_most_one, option_group
from ggrt.cli.options.shared import value_option
from ggrt.datasets.corpus import Corpus
from ggrt.runtime.settings import Settings


@dataclass(frozen=True)
class Mode:
    """What to score. Flags that it would not use are refused."""

    chunks: int | None
    assistant_only: bool
    multiple_choice: bool
    multiple_choice_tasks: int | None

    def __post_init__(self) -> None:
        tasks = {"--multiple-choice": self.multiple_choice or None}
        at_most_one({**tasks, "--assistant-only": self.assistant_only or None})
        at_most_one({**tasks, "--chunks": self.chunks})
        if self.multiple_choice_tasks is not None and not self.multiple_choice:
            raise click.UsageError(
                "--multiple-choice-tasks counts the tasks of --multiple-choice; give that too"
            )


@click.command("compare", cls=Command)
@click.argument("base", metavar="BASE|FOLDER")
@click.argument("quants", nargs=-1)
@corpus_options
@option_group("mode", Mode, chunks_option, assistant_option, *multiple_choice_options)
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
    mode: Mode,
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
    at_most_one({"--multiple-choice": mode.multiple_choice or None, "--column": corpus.column})
    from ggrt.cli.actions.scoring import Scoring
    from ggrt.cli.reports.compare import write_as_json
    from ggrt.comparing import reports
    from ggrt.comparing.folders import find_models
    from ggrt.comparing.run import scope_of
    from ggrt.comparing.table import table_of
    from ggrt.fetching import locate_unquantized

    for path in filter(None, (plot, markdown)):
        terminal.keep_clear(path)
    with reports.claimed(markdown, plot, corpus) as write_reports:
        with terminal.progress() as progress:
            first = locate_unquantized(base, progress)
        base_path, quant_paths = find_models([first, *map(locate, quants)])
        scoring = Scoring(base_path, for_whole_chats(settings) if mode.assistant_only else settings, as_json)
        most, scope = (
            mode.chunks or mode.multiple_choice_tasks,
            scope_of(mode.assistant_only, mode.multiple_choice),
        )
        comparison = scoring.compare(quant_paths, corpus, most, scope)
        if as_json:
            write_as_json(comparison)
        else:
            terminal.write(table_of(comparison))
        write_reports(comparison)
