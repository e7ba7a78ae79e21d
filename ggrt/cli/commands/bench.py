"""`ggrt bench`."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import click

from ggrt.cli.options import values
from ggrt.cli.options.model import ModelSource, offline_option, token_option
from ggrt.cli.options.parsing import Command, Decorator, option_group
from ggrt.cli.options.remedies import as_bench_flag
from ggrt.cli.options.shared import (
    list_devices_option,
    lora_options,
    preset_option,
    priority_option,
    split_mode,
    value_option,
)
from ggrt.errors import DeviceError
from ggrt.formats.blocks import TensorType
from ggrt.runtime.devices import GpuSettings, TensorRule
from ggrt.runtime.settings import Corrections, Settings

if TYPE_CHECKING:
    from ggrt.evaluate.bench import Workload
    from ggrt.runtime.header import Header

T = TypeVar("T")

MAX_COMBINATIONS = 10_000  # of settings, and of token counts


@dataclass(frozen=True)
class Grid:
    """The values given for each setting. Every combination of them is a test."""

    prompts: Sequence[int]
    generations: Sequence[int]
    depths: Sequence[int]
    batches: Sequence[int]
    micro_batches: Sequence[int]
    threads: Sequence[int]
    key_types: Sequence[TensorType]
    value_types: Sequence[TensorType]
    mmaps: Sequence[int]
    gpu_layers: Sequence[int | None]
    split_modes: Sequence[Literal["none", "layer"] | None]
    main_gpus: Sequence[int | None]
    devices: Sequence[tuple[str, ...] | None]
    shares: Sequence[tuple[float, ...]]
    no_op_offload: Sequence[int]
    cpu_moe_blocks: Sequence[int]
    moe_cache_mib: Sequence[int | None]
    no_kv_offload: Sequence[int]
    rules: Sequence[tuple[TensorRule, ...]]
    margins: Sequence[int | None]  # MiB

    def placements(self) -> Iterator[GpuSettings]:
        for settings in _combinations(
            gpu_layers=self.gpu_layers,
            cpu_moe_blocks=self.cpu_moe_blocks,
            moe_cache_mib=self.moe_cache_mib,
            margin=[margin and margin << 20 for margin in self.margins],
            split_mode=self.split_modes,
            main_gpu=self.main_gpus,
            devices=self.devices,
            shares=self.shares,
            rules=self.rules,
            op_offload=[not off for off in self.no_op_offload],
            kv_offload=[not off for off in self.no_kv_offload],
        ):
            yield GpuSettings(**settings)

    def settings(self, context: int, profiled: bool) -> Iterator[Settings]:
        for settings in _combinations(
            gpus=_at_most(self.placements()),
            mmap=[bool(on) for on in self.mmaps],
            threads=[count if count > 0 else None for count in self.threads],
            batch=self.batches,
            micro_batch=self.micro_batches,
            key_type=self.key_types,
            value_type=self.value_types,
        ):
            yield Settings(context, **settings, profiled=profiled)

    def columns(self) -> list[str]:
        """List the settings that a table shows: those with several values, or another than the default."""
        settings: dict[str, tuple[Sequence[object], object]] = {
            "n_batch": (self.batches, Settings.batch),
            "n_ubatch": (self.micro_batches, Settings.micro_batch),
            "type_k": (self.key_types, TensorType.F16),
            "type_v": (self.value_types, TensorType.F16),
            "n_gpu_layers": (self.gpu_layers, None),
            "n_cpu_moe": (self.cpu_moe_blocks, 0),
            "moe_cache_mib": (self.moe_cache_mib, None),
            "split_mode": (self.split_modes, None),
            "main_gpu": (self.main_gpus, None),
            "devices": (self.devices, None),
            "tensor_split": (self.shares, ()),
            "no_op_offload": (self.no_op_offload, 0),
            "no_kv_offload": (self.no_kv_offload, 0),
            "tensor_buft_overrides": (self.rules, ()),
            "use_mmap": (self.mmaps, 1),
            "fit_target": (self.margins, None),
        }
        return [field for field, (given, default) in settings.items() if list(given) != [default]]


def _combinations(**lists: Sequence[Any]) -> Iterator[dict[str, Any]]:
    return (dict(zip(lists, chosen, strict=True)) for chosen in itertools.product(*lists.values()))


def _list_option(
    *names: str, read: values.Reader[Any], default: Sequence[object], help: str, metavar: str = "N"
) -> Decorator:
    """Declare a flag that can be repeated, each time with a list. Whole numbers can be ranges."""
    return value_option(
        *names,
        read=values.listed(read, ranges=metavar == "N"),
        metavar=metavar,
        multiple=True,
        callback=lambda ctx, option, lists: list(itertools.chain(*lists)) or default,
        help=help,
    )


def _switch_option(*names: str, default: int, help: str) -> Decorator:
    text = f"{help}: {default}."
    return _list_option(*names, read=values.choice(0, 1), default=[default], metavar="0|1", help=text)


def _cache_option(*names: str, of: str) -> Decorator:
    text = f"The type of the cache's {of}: f16."
    return _list_option(*names, read=values.cache_type, default=[TensorType.F16], metavar="TYPE", help=text)


_size, _count = values.integer(0), values.integer(1)
_grid_options = option_group(
    "grid",
    Grid,
    _list_option("-p", "--n-prompt", "prompts", read=_size, default=[512], help="Prompt tokens: 512."),
    _list_option("-n", "--n-gen", "generations", read=_size, default=[128], help="Tokens one by one: 128."),
    _list_option("-d", "--n-depth", "depths", read=_size, default=[0], help="Tokens already cached: 0."),
    _list_option(
        "-b",
        "--batch-size",
        "batches",
        read=_count,
        default=[Settings.batch],
        help=f"Batch: {Settings.batch}.",
    ),
    _list_option(
        *("-ub", "--ubatch-size", "micro_batches"),
        read=_count,
        default=[Settings.micro_batch],
        help=f"The most tokens in one pass: {Settings.micro_batch}.",
    ),
    _list_option("-t", "--threads", read=values.integer(-1), default=[-1], help="CPU threads: one a core."),
    _cache_option("-ctk", "--cache-type-k", "key_types", of="keys"),
    _cache_option("-ctv", "--cache-type-v", "value_types", of="values"),
    _switch_option(
        "-mmp", "--mmap", "mmaps", default=1, help="0 keeps the running model from reading its file"
    ),
    _list_option(
        "-ngl", "--n-gpu-layers", "gpu_layers", read=values.layers, default=[None], help="GPU layers: auto."
    ),
    _list_option(
        *("-fitt", "--fit-target", "margins"),
        read=_size,
        default=[None],
        help="MiB to leave free on each GPU: a sixteenth, up to 1024.",
    ),
    _list_option(
        *("-ncmoe", "--n-cpu-moe", "cpu_moe_blocks"),
        read=_size,
        default=[0],
        help="The first blocks, whose experts stay on the CPU: 0.",
    ),
    _list_option(
        "--moe-cache-mib",
        read=_size,
        default=[None],
        help="GPU memory for a cache of the CPU's experts: what is left.",
    ),
    _list_option(
        *("-ot", "--override-tensor", "rules"),
        read=values.tensor_rules,
        default=[()],
        metavar="PATTERN=DEVICE;...",
        help="Where the weights that a regular expression finds go.",
    ),
    _switch_option("-nkvo", "--no-kv-offload", default=0, help="1 keeps the cache on the CPU"),
    _list_option(
        *("-sm", "--split-mode", "split_modes"),
        read=split_mode,
        default=[None],
        metavar="none|layer",
        help="Use the main GPU only, or share the layers: layer.",
    ),
    _list_option("-mg", "--main-gpu", "main_gpus", read=_size, default=[None], help="The main GPU: 0."),
    _list_option(
        *("-dev", "--device", "devices"),
        read=values.devices,
        default=[None],
        metavar="A/B|none",
        help="The GPUs that may be used: auto.",
    ),
    _list_option(
        *("-ts", "--tensor-split", "shares"),
        read=values.shares,
        default=[()],
        metavar="A/B",
        help="Each GPU's share of the layers: its free memory.",
    ),
    _switch_option(
        "-nopo", "--no-op-offload", default=0, help="1 keeps large batches over CPU layers off the GPU"
    ),
)


@click.command("bench", cls=Command)
@click.argument("unflagged", metavar="[MODEL]...", nargs=-1)
@_list_option(
    "-m",
    "--model",
    "paths",
    read=str,
    default=[],
    metavar="FILE|NAME",
    help="GGUF files, or names on the hub.",
)
@_list_option(
    "-hf",
    "-hfr",
    "--hf-repo",
    "names",
    read=str,
    default=[],
    metavar="REPO[:QUANT]",
    help="Models on the hub.",
)
@_list_option(
    "-hff", "--hf-file", "hub_files", read=str, default=[], metavar="NAME", help="Files of each -hf."
)
@token_option
@offline_option
@option_group("corrections", Corrections, *lora_options)
@_grid_options
@value_option("-r", "--repetitions", read=_count, default=5, help="Timed runs of each test.")
@value_option(
    "-o", "--output", read=values.choice("md", "json"), metavar="md|json", default="md", help="The format."
)
@click.option("--profile", is_flag=True, help="Time each op, and compare it with the machine's ceilings.")
@priority_option
@preset_option
@list_devices_option
def command(
    unflagged: tuple[str, ...],
    paths: list[str],
    names: Sequence[str | None],
    hub_files: Sequence[str | None],
    corrections: Corrections,
    grid: Grid,
    repetitions: int,
    output: str,
    profile: bool,
) -> None:
    """Measure tokens a second, as llama-bench does.

    A setting takes a list (1,2,4), a range (1-4, 0-512+128, 1-16*2) or repeats of its flag, and every
    combination runs. Its default follows the colon.
    """
    if not any([*grid.prompts, *grid.generations]):
        raise click.UsageError("-p 0 and -n 0 leave nothing to measure; raise one of them")
    sources = [ModelSource(model_path=path) for path in (*unflagged, *paths)] + [
        ModelSource(hub_name=name, hub_file=file)
        for name, file in itertools.product(names or [None], hub_files or [None])
        if name or file
    ]
    files = [source.locate() for source in sources or [ModelSource()]]
    from ggrt.cli.reports.bench import write_json, write_markdown
    from ggrt.runtime.header import Header

    # A bad file should not wait for the models before it.
    models = [Header.read(file, corrections) for file in files]
    results = _measure(models, grid, repetitions, profile)
    if output == "json":
        write_json(results)
    else:
        write_markdown(results, grid.columns())


def _measure(
    models: Sequence["Header"], grid: Grid, repetitions: int, profiled: bool
) -> Iterator[dict[str, Any]]:
    from ggrt.cli.actions.loading import refusals_shown
    from ggrt.evaluate.bench import Workload
    from ggrt.runtime.loader import checked_fit, work_of
    from ggrt.runtime.machine import survey

    kinds = [(size, 0) for size in grid.prompts if size] + [(0, size) for size in grid.generations if size]
    workloads = _at_most(Workload(*kind, depth) for depth in grid.depths for kind in kinds)
    context = max(workload.context for workload in workloads)
    setups = _at_most(itertools.product(models, _at_most(grid.settings(context, profiled))))
    try:
        with refusals_shown():
            for model, settings in setups:  # a bad one should not wait for those before it
                checked_fit(
                    [model.graph], survey(model.graph, settings), work_of(settings, context), settings
                )
            for model, settings in setups:
                yield from _measure_setup(model, settings, workloads, repetitions)
    except DeviceError as error:
        raise DeviceError(error.worded(as_bench_flag)) from None


def _measure_setup(
    model: "Header", settings: Settings, workloads: Sequence["Workload"], repetitions: int
) -> Iterator[dict[str, Any]]:
    from ggrt.cli.reports.bench import describe
    from ggrt.cli.reports.plan import host_of
    from ggrt.cli.reports.profile import profile_fields
    from ggrt.cpu.ceilings import measure_ceilings
    from ggrt.evaluate.bench import time_workload
    from ggrt.runtime.loader import open_fitted, work_of

    with open_fitted(model, work_of(settings, settings.context), settings) as (fit, runner):
        host = host_of(fit)
        for workload in workloads:
            on_start = host.profile.reset if host.profile else None
            samples = time_workload(runner, workload, settings.batch, repetitions, on_start)
            result = describe(model.file, fit, settings, workload, samples)
            if model.adapters:
                result["lora"] = ",".join(map(str, model.adapters))
            if host.profile:
                ceilings = measure_ceilings(host.isa, host.threads)
                result["profile"] = profile_fields(host.profile, ceilings, host.threads, samples)
            yield result


def _at_most(combinations: Iterator[T]) -> list[T]:
    taken = list(itertools.islice(combinations, MAX_COMBINATIONS + 1))
    if len(taken) > MAX_COMBINATIONS:
        raise click.UsageError(f"the lists make more than {MAX_COMBINATIONS} combinations; shorten them")
    return taken
