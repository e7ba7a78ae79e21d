"""`ggrt imatrix`."""

from pathlib import Path

import click
from click.core import ParameterSource

from ggrt.calibration.request import DEFAULT_OUTPUT, ImatrixRequest
from ggrt.cli import terminal
from ggrt.cli.commands.perplexity import chunks_option
from ggrt.cli.options import values
from ggrt.cli.options.jobs import corpus_options, job_options
from ggrt.cli.options.model import ModelSource, model_options
from ggrt.cli.options.parsing import Command, option_group
from ggrt.cli.options.shared import repeated_option, value_option
from ggrt.datasets.corpus import Corpus
from ggrt.runtime.settings import Settings

# The parameters that matter when there is no text to run.
_FOR_READING = {
    "inputs",
    "show_statistics",
    "model_path",
    "hub_name",
    "hub_file",
    "model",
    "context",
    "as_json",
}
_FOR_MERGING = {*_FOR_READING, "named_output", "output_format"}


request_options = option_group(
    "request",
    ImatrixRequest,
    value_option(
        *("-o", "--output", "--output-file", "named_output"),
        read=Path,
        metavar="FILE",
        help=f"The imatrix to write. By default, {DEFAULT_OUTPUT}, if there is no such file.",
    ),
    value_option(
        "--output-format",
        read=values.choice("gguf", "dat"),
        metavar="gguf|dat",
        help="By default, dat for a name that ends in .dat, and gguf for any other.",
    ),
    value_option(
        *("-ofreq", "--output-frequency"),
        read=values.integer(1),
        help="Save every N chunks. By default, every 10, or after each round if layers take turns.",
    ),
    value_option(
        "--save-frequency",
        read=values.integer(0),
        default=0,
        help="Keep a copy, OUTPUT.at_CHUNKS, every N chunks; 0 for none.",
    ),
    chunks_option,
    value_option(
        "--chunk",
        "--from-chunk",
        "skipped",
        read=values.integer(0),
        default=0,
        help="Skip the first N chunks.",
    ),
    repeated_option(
        *("--in-file", "inputs"),
        read=values.listed(Path),
        metavar="FILE,...",
        help="Imatrix files to add in. Without -f, they are only merged or converted.",
    ),
    click.option("--process-output", is_flag=True, help="Collect for the output layer too, tied or not."),
    click.option(
        "--parse-special", is_flag=True, help="Read the spellings of control tokens as those tokens."
    ),
    click.option("--ppl/--no-ppl", default=True, help="Measure perplexity on the way. On by default."),
)


@click.command("imatrix", cls=Command)
@model_options
@corpus_options
@request_options
@click.option("--show-statistics", is_flag=True, help="Describe the --in-file, and write nothing.")
@job_options
def command(
    source: ModelSource,
    corpus: Corpus,
    request: ImatrixRequest,
    show_statistics: bool,
    settings: Settings,
    as_json: bool,
) -> None:
    """Collect an importance matrix for quantizing, or merge, convert or describe such files."""
    if show_statistics and (corpus.paths or not request.inputs):
        raise click.UsageError(
            "--show-statistics describes a finished imatrix; give --in-file FILE, and no -f"
        )
    if not (corpus.paths or request.inputs):
        raise click.UsageError("there is nothing to do; give a text with -f FILE, or --in-file FILE to merge")
    from ggrt.cli.actions import calibration

    if not show_statistics:
        terminal.keep_clear(request.output)
    if corpus.paths:
        _ = corpus.documents  # a bad file is reported before a model is fetched
        calibration.collect(source.locate(), corpus, request, settings, as_json)
        return
    _warn_of_idle_flags(_FOR_READING if show_statistics else _FOR_MERGING)
    model = source.locate() if source.name else None
    chose_context = click.get_current_context().get_parameter_source("context") != ParameterSource.DEFAULT
    chunk_size = settings.context if chose_context else None
    calibration.rework(model, request, chunk_size or None, as_json, describe=show_statistics)


def _warn_of_idle_flags(used: set[str]) -> None:
    """Warn of flags that have no effect. They are no error, since scripts give the same to every run."""
    context = click.get_current_context()
    idle = [
        option.opts[0]
        for option in context.command.params
        if option.name not in used
        and context.get_parameter_source(option.name or "") is ParameterSource.COMMANDLINE
    ]
    if idle:
        terminal.warning(f"{' and '.join(idle)} can have no effect: without -f, no model runs")
