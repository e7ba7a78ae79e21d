"""llama.cpp's environment variables, and the flags that they stand for."""

import os
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import click

from ggrt.cli.options import llama_flags, values
from ggrt.cli.options.flags import Default, options_of, remark, remark_inert
from ggrt.cli.options.llama_flags import MEASURING, SERVING, TALKING
from ggrt.errors import InputError

PREFIX = "LLAMA_ARG_"

_ON, _OFF = ("1", "on", "true", "enabled"), ("0", "off", "false", "disabled")


class Variable(NamedTuple):
    flag: str
    is_switch: bool
    commands: tuple[str, ...]  # those whose program in llama.cpp reads it


def _table(commands: tuple[str, ...], *, valued: str = "", switches: str = "") -> dict[str, Variable]:
    """Read words such as `top-k`, for LLAMA_ARG_TOP_K and --top-k, or `BATCH=batch-size` if they differ."""
    table = {}
    for words, is_switch in ((valued, False), (switches, True)):
        for word in words.split():
            name, _, flag = word.rpartition("=")
            name = name or flag.upper().replace("-", "_")
            table[name if name.startswith("LLAMA_") else PREFIX + name] = Variable(
                f"--{flag}", is_switch, commands
            )
    return table


VARIABLES = {
    # llama-bench, llama-quantize and llama-tokenize read none, but no command may go online against one.
    **_table(
        (*TALKING, "embed", "perplexity", "imatrix"),
        valued="model hf-repo hf-file model-url docker-repo shard hf-repo-v hf-file-v",
    ),
    **_table(
        (*TALKING, *MEASURING),
        valued="""
            ctx-size BATCH=batch-size UBATCH=ubatch-size threads cache-type-k cache-type-v
            ROPE_SCALING_TYPE=rope-scaling rope-scale rope-freq-base rope-freq-scale
            yarn-orig-ctx yarn-ext-factor yarn-attn-factor yarn-beta-fast yarn-beta-slow
            n-gpu-layers device split-mode tensor-split main-gpu override-tensor n-cpu-moe n-cpu-ffn
            moe-cache-mib moe-cache-cpu-share fit fit-target fit-ctx rpc numa load-mode lazy-mode
            flash-attn defrag-thold N_PARALLEL=parallel
            log-file log-colors log-verbosity
            LLAMA_LOG_FILE=log-file LLAMA_LOG_COLORS=log-colors LLAMA_LOG_VERBOSITY=log-verbosity""",
        switches="""
            mmap mlock DIO=direct-io repack no-host kv-offload cpu-moe swa-full kv-unified perf
            log-prefix log-timestamps log-jsonl""",
    ),
    **_table(
        (*TALKING, *MEASURING, "bench", "quantize", "tokenize", "info", "pull", "convert"),
        switches="offline LLAMA_OFFLINE=offline",
    ),
    **_table(
        TALKING,
        valued="""
            n-predict temperature top-k top-p min-p repeat-penalty presence-penalty frequency-penalty
            chat-template chat-template-file chat-template-kwargs
            LLAMA_CHAT_TEMPLATE_KWARGS=chat-template-kwargs
            reasoning reasoning-effort THINK=reasoning-format
            THINK_BUDGET=reasoning-budget THINK_BUDGET_MESSAGE=reasoning-budget-message
            grp-attn-n grp-attn-w ctx-checkpoints cache-ram
            CHECKPOINT_EVERY_NT=checkpoint-every-n-tokens CHECKPOINT_MIN_SPACING_NT=checkpoint-min-step
            mmproj mmproj-url image-min-tokens image-max-tokens
            spec-type draft-max draft-min model-draft spec-draft-model SPEC_DRAFT_HF_REPO=spec-draft-hf
            spec-draft-n-max spec-draft-n-min spec-draft-p-min spec-draft-p-split spec-draft-n-ubatch
            spec-draft-n-cpu-moe spec-draft-sampling spec-synth-len spec-synth-rates n-gpu-layers-draft
            SPEC_DRAFT_CACHE_TYPE_K=spec-draft-type-k SPEC_DRAFT_CACHE_TYPE_V=spec-draft-type-v""",
        switches="""
            context-shift jinja skip-chat-parsing reasoning-preserve backend-sampling show-timings
            mmproj-auto mmproj-offload spec-draft-cpu-moe spec-draft-backend-sampling""",
    ),
    **_table((*SERVING, "embed"), valued="pooling"),
    **_table(
        SERVING,
        valued="""
            host port alias tags api-prefix LLAMA_API_KEY=api-key api-key-file ssl-key-file ssl-cert-file
            cors-origins cors-methods cors-headers timeout threads-http sse-ping-interval
            cache-reuse kv-unified-per-slot slot-save-path STATIC_PATH=path connect-code
            ui-config ui-config-file webui-config webui-config-file
            tools tools-runtime mcp-servers-config mcp-servers-json
            models-dir models-preset models-max models-memory-margin
            mtmd-batch-max-tokens video-fps video-timestamp-interval video-ffmpeg-dir""",
        switches="""
            embeddings reranking cache-prompt cache-idle-slots cont-batching prefill-assistant
            ENDPOINT_METRICS=metrics ENDPOINT_PROPS=props ENDPOINT_SLOTS=slots cors-credentials reuse-port
            ui webui ui-mcp-proxy webui-mcp-proxy ui-mcp-proxy-allow-private-urls media-allow-private-urls
            agent allow-unauthenticated-tools connect models-autoload""",
    ),
}
# LLAMA_ARG_NO_MMAP turns --mmap off, whatever its value.
_NEGATIONS = {
    name.replace(PREFIX, f"{PREFIX}NO_"): variable
    for name, variable in VARIABLES.items()
    if variable.is_switch and name.startswith(PREFIX)
}


def from_variables(command: click.Command, environment: Mapping[str, str] = os.environ) -> Iterator[Default]:
    """Yield the flags that the environment gives a command. One that it would refuse as a flag is refused.

    As in llama.cpp, a variable that only other commands read is passed over.
    """
    known = VARIABLES | _NEGATIONS
    if command.name in (*TALKING, *MEASURING):
        for name in sorted(environment.keys() - known.keys()):
            if name.startswith(PREFIX):
                remark(f"warning: {name} is no variable that ggrt knows, so it has no effect")
    for name, variable in known.items():
        if name in environment and command.name in variable.commands:
            try:
                yield from _default(command, name, variable, environment[name])
            except (ValueError, click.BadParameter) as error:
                raise InputError(f"{name}: {error}", "correct it", "unset it") from None


def _default(command: click.Command, name: str, variable: Variable, text: str) -> Iterator[Default]:
    flag, options = variable.flag, options_of(command)
    # Containers pass on an unset variable as an empty one. An empty key must not leave a server open.
    if not (text or name in _NEGATIONS or "API_KEY" in name):
        return
    is_off = variable.is_switch and (name in _NEGATIONS or values.choice(*_ON, *_OFF)(text) in _OFF)
    if is_off and flag in options:
        yield Default(flag, False, name, name)
        return
    if is_off:
        flag = f"--no-{flag[2:]}"
    texts = () if variable.is_switch else (text,)
    if option := options.get(flag):
        if "on|off" in (option.metavar or "") and text in (*_ON, *_OFF):
            texts = ("on" if text in _ON else "off",)
        for each in texts:
            option.type.convert(each, None, None)
        yield Default(flag, texts or True, name, name)
    elif inert := llama_flags.inert(flag, command.name):
        for each in texts:
            inert.read(each)
        remark_inert(name, inert)
    elif (advice := llama_flags.alternative(flag)) or not is_off:  # what has no such flag is off already
        remedies = [advice] if advice else []
        raise InputError(f"{name} stands for {flag}, which ggrt {command.name} lacks", "unset it", *remedies)
