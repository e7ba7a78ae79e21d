"""`ggrt serve`."""

import click

from ggrt.cli.options.drafting import DraftFlags, drafting_options
from ggrt.cli.options.model import ModelSource, model_options
from ggrt.cli.options.parsing import Command
from ggrt.cli.options.sampling import sampling_options
from ggrt.cli.options.serving import Listening, Replying, listening_options, names, replying_options
from ggrt.cli.options.shared import checkpoints_option, repeated_option, settings_options
from ggrt.cli.options.texts import norm_option, pooling_option
from ggrt.runtime.settings import Settings
from ggrt.sampling.settings import Sampling


@click.command("serve", cls=Command)
@model_options
@repeated_option(
    *("-a", "--alias", "aliases"),
    read=names,
    metavar="NAME,...",
    help="What clients are told the model is called. By default, its name on the hub or its file's.",
)
@listening_options
@replying_options
@click.option(
    "--embedding", "--embeddings", is_flag=True, help="Make embeddings, and no text. An encoder always does."
)
@click.option("--rerank", "--reranking", is_flag=True, help="Rank documents. A reranker does by default.")
@pooling_option
@norm_option
@click.option("--log-disable", is_flag=True, help="Show no notes, warnings or requests.")
@settings_options(
    0, "The most tokens in any one request; 0 for the trained length, or as much as fits.", checkpoints_option
)
@drafting_options
@sampling_options
def command(
    source: ModelSource,
    aliases: tuple[str, ...],
    listening: Listening,
    replying: Replying,
    embedding: bool,
    rerank: bool,
    pooling: str | None,
    order: int | None,
    settings: Settings,
    drafts: DraftFlags,
    sampling: Sampling,
) -> None:
    """Serve a model over HTTP, with the APIs of OpenAI, Anthropic and llama-server."""
    if rerank and pooling not in (None, "rank"):
        raise click.UsageError(f"--rerank rules out --pooling {pooling}; give one of them")
    from ggrt.cli.actions.serving import Serving

    pooling = "rank" if rerank else pooling
    embedding = embedding or pooling is not None or order is not None
    Serving(source, aliases, replying, embedding, pooling, order, settings, drafts, sampling).run(listening)
