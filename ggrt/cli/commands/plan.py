"""`ggrt plan`."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import click

from ggrt.cli import terminal
from ggrt.cli.commands.perplexity import chunks_option
from ggrt.cli.options import values
from ggrt.cli.options.defaults import source_of
from ggrt.cli.options.drafting import DraftFlags, drafting_options
from ggrt.cli.options.flags import commands_of
from ggrt.cli.options.jobs import CHUNK_TOKENS, memory_option
from ggrt.cli.options.model import ModelSource, locate, model_options
from ggrt.cli.options.parsing import Command, option_group
from ggrt.cli.options.remedies import as_flag
from ggrt.cli.options.sampling import sampling_options
from ggrt.cli.options.serving import slot_options
from ggrt.cli.options.shared import checkpoints_option, repeated_option, settings_options, value_option
from ggrt.errors import Use
from ggrt.runtime.settings import Settings
from ggrt.sampling.settings import Sampling

if TYPE_CHECKING:
    from ggrt.graph.graph import Graph
    from ggrt.runtime.header import Header
    from ggrt.scheduler.memory import Fit
    from ggrt.scheduler.work import Work

MAX_GPUS = 64
_JOBS = "perplexity", "imatrix", "compare"
_PURPOSES = "chat", "main", "serve", "embed", *_JOBS


class _Plan(Command):
    def configured_as(self, ctx: click.Context, typed: Mapping[Any, object]) -> click.Command:
        """Plan with the defaults that the command itself would run with."""
        purpose = str(typed.get("purpose")).lower()
        return commands_of(ctx)[purpose if purpose in _PURPOSES else "chat"]


@dataclass(frozen=True)
class _Slots:
    parallel: int
    cache_ram: int


@click.command("plan", cls=_Plan)
@model_options
@repeated_option(
    "--vram",
    read=values.listed(values.size),
    metavar="SIZE,...",
    help="Plan for empty GPUs of these sizes, such as 12GiB, in place of this machine's.",
)
@value_option("--ram", read=values.size, metavar="SIZE", help="Plan for this much free RAM.")
@value_option(
    *("--for", "purpose"),
    read=values.choice(*_PURPOSES),
    metavar="COMMAND",
    help="Whose plan to show: chat, main, serve, embed, perplexity, imatrix or compare. "
    "By default chat, or embed for a model that cannot.",
)
@repeated_option(
    "--quants", read=values.listed(str), metavar="FILE,...", help="The other models of --for compare."
)
@chunks_option
@click.option("--process-output", is_flag=True, help="With --for imatrix, collect for the output layer too.")
@click.option("--explain", is_flag=True, help="Show each op's device, and the reason.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with sizes in bytes.")
@settings_options(
    0,
    f"Tokens of context; 0 for as much of the trained length as fits. For a job, a chunk: {CHUNK_TOKENS}.",
    checkpoints_option,
    memory_option,
)
@option_group("slots", _Slots, *slot_options)
@drafting_options
@sampling_options
def command(
    source: ModelSource,
    vram: tuple[int, ...],
    ram: int | None,
    purpose: str | None,
    quants: tuple[str, ...],
    chunks: int | None,
    process_output: bool,
    explain: bool,
    as_json: bool,
    settings: Settings,
    slots: _Slots,
    drafts: DraftFlags,
    sampling: Sampling,
) -> None:
    """Show where a model would go and the memory it would take, without loading it."""
    if len(vram) > MAX_GPUS:
        raise click.UsageError(f"--vram describes {len(vram)} GPUs; give at most {MAX_GPUS}")
    if bool(quants) != (purpose == "compare"):
        raise click.UsageError("--for compare and --quants go together; give both, or neither")
    if settings.memory is not None and purpose not in _JOBS:
        raise click.UsageError("--memory is for jobs; add --for perplexity, imatrix or compare, or use --ram")
    if chunks is not None and purpose not in _JOBS:
        raise click.UsageError("--chunks is for jobs; add --for perplexity, imatrix or compare")
    if process_output and purpose != "imatrix":
        raise click.UsageError("--process-output is for an imatrix; add --for imatrix")
    if slots.parallel > 1 and purpose != "serve":
        raise click.UsageError("-np is for a server; add --for serve")
    from ggrt.cli.actions.loading import generation_work, read_model
    from ggrt.embedding.embedder import embedding_work, prepare
    from ggrt.runtime.drafting import with_drafter
    from ggrt.runtime.loader import checked_fit
    from ggrt.runtime.machine import survey
    from ggrt.runtime.refusal import DoesNotFitError
    from ggrt.server.generation_engine import default_slots, serving_work

    if purpose in _JOBS and not source_of("context"):
        settings = replace(settings, context=CHUNK_TOKENS)
    any_kind = purpose in (None, "serve", "embed")
    paths = source.locate(original=purpose == "compare"), *map(locate, quants)
    model, *others = (read_model(path, settings, any_kind=any_kind) for path in paths)
    if drafts != DraftFlags() and not (model.writes_text and purpose in (None, "chat", "main", "serve")):
        raise click.UsageError(
            f"this is a plan for {purpose or 'embed'}, which has no drafts; leave out their flags"
        )
    model.note_context(settings.context)
    if purpose and purpose in _JOBS:
        graphs, work = _describe_job(purpose, model, others, settings, chunks, with_head=process_output)
    elif purpose == "embed" or not model.writes_text:
        model, _ = prepare(model)
        context = settings.context or model.hyperparameters.trained_context
        graphs, work = [model.graph], embedding_work(model, settings, context)
    else:
        settings = drafts.applied(settings)
        model = with_drafter(model.switchable() if purpose == "serve" else model, settings.drafting)
        graphs, work = [model.graph], generation_work(model, settings)
        if purpose == "serve":
            count = slots.parallel if slots.parallel > 0 else default_slots(model)
            work = serving_work(model, settings, count, slots.cache_ram)
    sampled = sampling if model.writes_text and purpose not in ("embed", *_JOBS) else None
    machine = survey(model.graph, settings, job=purpose in _JOBS, vram=vram, ram=ram)
    here = ram is None  # whether the plan is for this machine's CPU

    def show(fit: "Fit", remedies: Sequence[str | Use]) -> None:
        if as_json:
            flags = [
                remedy.worded(as_flag)
                for remedy in remedies
                if isinstance(remedy, Use) and not remedy.adjective
            ]
            record = _record(model, fit, settings, sampled, flags, explain, here)
            terminal.write(json.dumps(record, indent=2) + "\n")
        else:
            lines = _lines(model, fit, settings, sampled, explain, here)
            terminal.write("".join(f"{terminal.one_line(line)}\n" for line in lines))

    try:
        show(checked_fit(graphs, machine, work, settings), [])
    except DoesNotFitError as refusal:
        show(refusal.fit, refusal.remedies)
        raise


def _describe_job(
    name: str,
    model: "Header",
    quants: list["Header"],
    settings: Settings,
    chunks: int | None,
    *,
    with_head: bool,
) -> tuple[list["Graph"], "Work"]:
    """Describe a job over `chunks` or a long text. Its plan depends on the number of tokens alone."""
    import numpy as np

    from ggrt.calibration.collecting import ImatrixJob
    from ggrt.evaluate.comparison import LiveBaseJob
    from ggrt.evaluate.perplexity import PerplexityJob
    from ggrt.evaluate.windows import Windows
    from ggrt.jobs.engine import describe
    from ggrt.scheduler.parts import GPU_ROUND_TOKENS
    from ggrt.scheduler.work import check_context

    if settings.memory is not None:
        _ = model.tokenizer  # which the job will hold, and the limit counts
    context = settings.context or model.hyperparameters.trained_context
    check_context(context)
    # Enough to fill the longest round. A chunk runs a token fewer than it has, so this leaves room for that.
    text = np.broadcast_to(np.int32(0), 2 * max(GPU_ROUND_TOKENS, context, min(settings.batch, 1 << 20)))
    windows = Windows.halves(text, context, None, chunks)
    if name == "imatrix":
        return describe(ImatrixJob(model, windows, settings.batch, with_head=with_head), settings)
    if name == "compare":
        return describe(LiveBaseJob(model, quants, windows, settings.batch, settings.threads), settings)
    return describe(PerplexityJob([model], windows, settings.batch), settings)


def _record(
    model: "Header",
    fit: "Fit",
    asked: Settings,
    sampling: Sampling | None,
    remedies: list[str | None],
    explain: bool,
    here: bool,
) -> dict[str, Any]:
    from ggrt.cli.reports import plan as plan_report
    from ggrt.cli.reports.settings import sampling_in_effect, settings_in_effect
    from ggrt.sampling.defaults import model_defaults

    def listed(settings: Mapping[str, tuple[object, str]]) -> dict[str, object]:
        return {name: {"value": value, "source": source} for name, (value, source) in settings.items()}

    sampled = {}
    if sampling:
        from_file = model_defaults(sampling, model.metadata)
        sampled = sampling_in_effect(model, replace(sampling, **from_file), from_file)
    return {
        "model": str(model.file.path),
        "fits": not fit.overfull,
        "remedies": remedies,
        "settings": listed(settings_in_effect(model, fit, asked)),
        "sampling": listed(sampled) or None,
        "host": plan_report.host(fit) if here else None,
        "devices": list(plan_report.devices(fit)),
        "layers": list(plan_report.layers(model.graph, fit)),
        "parts": list(plan_report.parts(fit)),
        "round_batches": fit.round_batches,
        "context_checkpoints": plan_report.checkpoints(fit),
        "drafts": plan_report.drafts(model, fit),
        "graph_splits": plan_report.splits(fit),
        "largest_context": None if fit.plan.work.batches else fit.largest_context(),
        **({"ops": list(plan_report.explanations(model.graph, fit))} if explain else {}),
    }


def _lines(
    model: "Header", fit: "Fit", asked: Settings, sampling: Sampling | None, explain: bool, here: bool
) -> Iterator[str]:
    from ggrt.cli.reports import plan as plan_report
    from ggrt.cli.reports.settings import sampling_line, settings_in_effect, settings_lines
    from ggrt.sampling.defaults import model_defaults

    yield from settings_lines(settings_in_effect(model, fit, asked))
    if sampling:
        from_file = model_defaults(sampling, model.metadata)
        yield sampling_line(model, replace(sampling, **from_file), from_file)
    yield ""
    yield from plan_report.memory_table(fit)
    yield ""
    yield from plan_report.layer_table(model.graph, fit)
    yield ""
    if here:
        yield from plan_report.host_lines(fit)
    if fit.machine.pageable:
        yield f"read from the file as needed: {terminal.size(fit.file_bytes)}"
    yield from plan_report.parts_lines(fit)
    yield from plan_report.checkpoint_lines(fit)
    yield from plan_report.draft_lines(model, fit)
    yield plan_report.splits_line(fit)
    if not fit.plan.work.batches:  # a job's parts and batches change with its context
        yield f"largest context with this placement: {fit.largest_context() or 'none'}"
    yield from plan_report.expert_cache_advice(fit)
    if explain:
        yield ""
        yield from plan_report.explanation_table(model.graph, fit)
