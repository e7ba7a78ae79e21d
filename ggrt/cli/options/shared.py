"""The groups of options that commands share. Each reaches its command as one value."""

import functools
import itertools
import sys
from collections.abc import Sequence

import click

from ggrt.cli import terminal
from ggrt.cli.options import values
from ggrt.cli.options.flags import remark
from ggrt.cli.options.parsing import Callback, Decorator, OptionalValue, option_group
from ggrt.cli.options.remedies import as_flag
from ggrt.errors import DeviceError
from ggrt.runtime.devices import GpuSettings, find_gpus
from ggrt.runtime.settings import Corrections, Settings


def value_option(*names: str, read: values.Reader[object], metavar: str = "N", **more: object) -> Decorator:
    return click.option(*names, type=read, metavar=metavar, show_default=True, **more)  # type: ignore[arg-type]


def repeated_option(*names: str, read: values.Reader[object], metavar: str, help: str) -> Decorator:
    """Declare a flag that can come many times, each with several items. They all make one tuple."""
    return value_option(
        *names,
        read=read,
        metavar=metavar,
        multiple=True,
        callback=lambda ctx, option, groups: tuple(itertools.chain(*groups)),
        help=help,
    )


def optional_value_option(
    *names: str, choices: Sequence[str], bare: str, default: str | None, help: str, **more: object
) -> Decorator:
    """Declare a flag that takes one of `choices`, and means `bare` when it stands alone as in old guides."""
    return value_option(
        *names,
        read=values.choice(*choices),
        metavar=f"[{'|'.join(choices)}]",
        default=default,
        help=help,
        cls=OptionalValue,
        bare=bare,
        **more,
    )


override_option = repeated_option(
    *("--override-kv", "overrides"),
    read=values.overrides,
    metavar="KEY=TYPE:VALUE,...",
    help="Replace or add metadata. TYPE is int, float, bool or str.",
)
lora_options = (
    repeated_option("--lora", "loras", read=values.loras, metavar="FILE,...", help="Apply LoRA adapters."),
    repeated_option(
        *("--lora-scaled", "scaled_loras"),
        read=values.scaled_loras,
        metavar="FILE:SCALE,...",
        help="Apply LoRA adapters, each times its scale.",
    ),
)
_factor = values.number(1e-9, 1e9)
_correction_options = option_group(
    "corrections",
    Corrections,
    *lora_options,
    override_option,
    value_option(
        "--rope-scaling",
        read=values.choice("none", "linear", "yarn"),
        metavar="none|linear|yarn",
        help="How RoPE is scaled. The --rope flags replace the model's metadata.",
    ),
    value_option("--rope-scale", read=_factor, help="Stretch the context N times."),
    value_option("--rope-freq-scale", read=_factor, help="Stretch the context 1/N times."),
    value_option("--rope-freq-base", read=values.number(0, 1e30), help="RoPE's base; 0 for the model's."),
    value_option(
        *("--yarn-orig-ctx", "yarn_context"),
        read=values.integer(0),
        help="The context before YaRN stretched it; 0 for the model's.",
    ),
)


def _cache_option(*names: str, of: str) -> Decorator:
    text = f"The type of the cache's {of}: {', '.join(values.CACHE_TYPE_NAMES)}."
    return value_option(*names, read=values.cache_type, metavar="TYPE", default="f16", help=text)


def _list_devices(ctx: click.Context, _: click.Parameter, wanted: bool) -> None:
    if not wanted or ctx.resilient_parsing:
        return
    terminal.write("Available devices:\n")
    try:
        for gpu in find_gpus():
            memory = f"{gpu.total_bytes >> 20} MiB, {gpu.free_bytes() >> 20} MiB free"
            terminal.write(f"  {gpu.name}: {gpu.description} ({memory})\n")
    except DeviceError as error:
        terminal.note(f"no GPU can be used: {error.worded(as_flag)}")
    ctx.exit()


list_devices_option: Decorator = click.option(
    "--list-devices",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_list_devices,
    help="List the GPUs and exit.",
)


def split_mode(text: str) -> str:
    """Read -sm. The modes that cut each matrix among GPUs give the same results as the one that does not."""
    mode = values.choice("none", "layer", "row", "tensor")(text)
    if mode in ("none", "layer"):
        return mode
    remark(f"-sm {mode} runs as -sm layer: each GPU holds whole layers, in the shares of -ts")
    return "layer"


def _margin(text: str) -> int:
    """Read MiB as bytes. llama.cpp takes a number for each GPU, and the largest is enough for all."""
    return max(values.listed(values.integer(0))(text)) << 20


def _set_priority(ctx: click.Context, _: click.Parameter, level: int) -> None:
    """Set the process's priority. Threads take it as they start, and none has started yet."""
    if not level or ctx.resilient_parsing:
        return
    import psutil

    if sys.platform == "win32":
        classes = {-1: "BELOW_NORMAL", 1: "ABOVE_NORMAL", 2: "HIGH", 3: "HIGH"}
        priority = getattr(psutil, f"{classes[level]}_PRIORITY_CLASS")
    else:
        priority = {-1: 5, 1: -5, 2: -10, 3: -20}[level]
    try:
        psutil.Process().nice(priority)
    except psutil.AccessDenied:
        remark(f"--prio {level} changes nothing here: this user may not raise a priority")


priority_option = value_option(
    "--prio",
    read=values.integer(-1, 3),
    default=0,
    expose_value=False,
    callback=_set_priority,
    help="The process's priority, from -1 (low) to 3. Above 0 it needs the right to raise it.",
)
preset_option = click.option(
    "--preset", metavar="NAME", expose_value=False, help="Take the defaults of [presets.NAME] in config.toml."
)

gpu_options = option_group(
    "gpus",
    GpuSettings,
    value_option(
        *("-ngl", "--gpu-layers", "--n-gpu-layers", "gpu_layers"),
        read=values.layers,
        metavar="N|auto|all",
        default="auto",
        help="Put the last N blocks on the GPU, and with one more the output layer. "
        "auto, or any larger N, takes as many as fit.",
    ),
    value_option(
        *("-fitt", "--fit-target", "margin"),
        read=_margin,
        metavar="MiB",
        help="Memory to leave free on each GPU. By default, a sixteenth of it, up to 1024.",
    ),
    repeated_option(
        *("-ot", "--override-tensor", "rules"),
        read=values.tensor_rules,
        metavar="PATTERN=DEVICE,...",
        help="Put the weights that a regular expression finds on CPU, CUDA0 or another GPU.",
    ),
    click.option("-cmoe", "--cpu-moe", is_flag=True, help="Keep all experts on the CPU."),
    value_option(
        *("-ncmoe", "--n-cpu-moe", "cpu_moe_blocks"),
        read=values.integer(0),
        default=0,
        help="Keep the experts of the first N blocks on the CPU.",
    ),
    value_option(
        "--moe-cache-mib",
        read=values.integer(0),
        help="GPU memory for the CPU's most used experts, or 0 for none. By default, what is left.",
    ),
    click.option(
        *("-kvo/-nkvo", "--kv-offload/--no-kv-offload"),
        default=True,
        help="Keep each block's cache on its GPU. On by default.",
    ),
    value_option(
        *("-sm", "--split-mode"),
        read=split_mode,
        metavar="none|layer",
        help="Use the main GPU only, or share the layers among all (the default).",
    ),
    value_option(
        *("-ts", "--tensor-split", "shares"),
        read=values.shares,
        metavar="A,B,...",
        callback=lambda ctx, option, shares: shares or (),
        help="Each GPU's share of the layers. By default, its free memory.",
    ),
    value_option(
        *("-mg", "--main-gpu"),
        read=values.integer(0),
        help="The GPU for -sm none, and for streaming large batches. By default, 0.",
    ),
    value_option(
        *("-dev", "--device", "devices"),
        read=values.devices,
        metavar="NAME,...|none",
        help="The GPUs that may be used, such as CUDA0,CUDA1.",
    ),
    click.option(
        "--op-offload/--no-op-offload",
        default=True,
        help="Stream large batches through the GPU for layers on the CPU. On by default.",
    ),
    list_devices_option,
)


checkpoints_option = value_option(
    *("-ctxcp", "--ctx-checkpoints", "--swa-checkpoints", "context_checkpoints"),
    read=lambda text: max(0, values.integer(-1)(text)),
    default=Settings.context_checkpoints,
    help="The most copies of recurrent or sliding-window state to keep, so that a turn reruns few tokens.",
)


def settings_options(context: int, context_help: str, *more: Decorator) -> Decorator:
    """Declare the flags that say how a model runs, and any `more`. They reach a command as `settings`."""
    options = [
        value_option(
            "-c", "--ctx-size", "context", read=values.integer(0), default=context, help=context_help
        ),
        value_option(
            "-b",
            "--batch-size",
            "batch",
            read=values.integer(1),
            default=Settings.batch,
            help="Tokens in a batch.",
        ),
        value_option(
            *("-ub", "--ubatch-size", "micro_batch"),
            read=values.integer(1),
            default=Settings.micro_batch,
            help="The most tokens of a batch that run in one pass.",
        ),
        value_option(
            "-t",
            "--threads",
            read=values.threads,
            help="CPU threads; -1 or 0, the default, for one a performance core.",
        ),
        _cache_option("-ctk", "--cache-type-k", "key_type", of="keys"),
        _cache_option("-ctv", "--cache-type-v", "value_type", of="values"),
        click.option(
            "--mmap/--no-mmap", default=True, help="Let the running model read from its file. On by default."
        ),
        click.option("--mlock", is_flag=True, help="Keep the system from paging out the weights in RAM."),
        value_option(
            *("-fitc", "--fit-ctx", "useful_context"),
            read=values.integer(0),
            help="With no -c, move layers off the GPU rather than fit a context under N; by default, 4096.",
        ),
        priority_option,
        preset_option,
        *more,
        _correction_options,
        gpu_options,
    ]

    def decorate(callback: Callback) -> Callback:
        # Innermost, so that the two groups have become values by the time that it gathers its fields.
        return functools.reduce(
            lambda inner, option: option(inner),
            reversed(options),
            option_group("settings", Settings)(callback),
        )

    return decorate
