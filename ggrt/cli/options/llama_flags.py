"""llama.cpp's flags that ggrt does not declare: those that it lets pass, and what replaces the rest."""

from fnmatch import fnmatchcase
from typing import NamedTuple

from ggrt.cli.options import values

_SERVING = ("serve",)
_TALKING = ("main", "chat", *_SERVING)
_SCORING = ("perplexity", "compare", "imatrix")
_RUNNING = (*_TALKING, *_SCORING, "embed", "plan", "bench")
_DRAFTING = (*_TALKING, "plan")

_ADAPTS = "a draft's length adapts, up to --spec-draft-n-max"
_FINDS_PREFIXES = "every request finds the longest prefix that is cached"
_NGRAM_SIZES = [
    f"--spec-ngram-{way}-{size}"
    for way in ("simple", "map-k", "map-k4v")
    for size in ("size-n", "size-m", "min-hits")
]

_whole = values.integer(-1)
# llama-bench gives each switch a list of 0s and 1s.
_switch = values.listed(values.choice("on", "off", "auto", "true", "false", 0, 1))


class Inert(NamedTuple):
    """Flags that could change no result here, so a command line that has them runs as typed."""

    flags: str
    reason: str
    read: values.Reader[object] = _switch  # it refuses any value that would change a result
    commands: tuple[str, ...] = _RUNNING

    @property
    def can_stand_alone(self) -> bool:
        return self.read is _switch


def _only(usual: str, remedy: str) -> values.Reader[str]:
    def read(text: str) -> str:
        if text != usual:
            raise ValueError(f"only {usual} is supported; {remedy}")
        return text

    return read


INERT = (
    Inert("-fa --flash-attn", "attention is always fused"),
    Inert("--jinja", "templates are always Jinja", commands=_TALKING),
    Inert(
        "--warmup --no-warmup", "there is no warm-up run", commands=(*_TALKING, *_SCORING, "embed", "plan")
    ),
    Inert("-s --seed", "nothing is sampled", _whole, (*_SCORING, "embed")),
    Inert("-bs --backend-sampling", "sampling is always on the CPU", commands=_TALKING),
    Inert("--no-mmproj --no-mmproj-auto", "no projector is ever loaded", commands=_TALKING),
    Inert("-np --parallel", "it is the default", _only("1", "a larger -b puts more chunks in a batch")),
    Inert("-fit --fit", "it is the default", _only("on", "give -c N and -ngl all, which are never lowered")),
    Inert("-tb --threads-batch", "-t sets the threads for batches too", _whole),
    Inert("--poll --poll-batch", "a waiting thread spins briefly, then sleeps", values.listed(_whole)),
    Inert("--repack -nr --no-repack", "weights are repacked if RAM has room"),
    Inert("--no-host -dio --direct-io -ndio --no-direct-io", "only --no-mmap and --mlock steer loading"),
    Inert("--swa-full -kvu --kv-unified -no-kvu --no-kv-unified", "the cache has one layout"),
    Inert("-dt --defrag-thold", "the cache never fragments", values.number(-1e9, 1e9)),
    Inert(
        "-cram --cache-ram -cpent --checkpoint-every-n-tokens -cms --checkpoint-min-step",
        "the only copies of the cache are context checkpoints, at the ends of turns",
        _whole,
    ),
    Inert("-ctxcp --ctx-checkpoints --swa-checkpoints", "there are no turns", _whole, (*_SCORING, "bench")),
    Inert(
        "--spec-draft-n-min --draft-min --draft-n-min --spec-ngram-mod-n-min --spec-ngram-mod-n-max "
        "--spec-ngram-mod-n-match " + " ".join(_NGRAM_SIZES),
        _ADAPTS,
        _whole,
        _DRAFTING,
    ),
    Inert(
        "--spec-draft-p-min --draft-p-min --spec-draft-p-split --draft-p-split",
        _ADAPTS,
        values.number(0, 1),
        _DRAFTING,
    ),
    Inert(
        "-ngld --spec-draft-ngl --gpu-layers-draft --n-gpu-layers-draft "
        "-devd --spec-draft-device --device-draft "
        "-td --spec-draft-threads --threads-draft -tbd --spec-draft-threads-batch --threads-batch-draft "
        "-ctkd --spec-draft-type-k --cache-type-k-draft -ctvd --spec-draft-type-v --cache-type-v-draft",
        "a draft model has the device, the threads and the cache types of the model",
        str,
        _DRAFTING,
    ),
    Inert("--log-colors --no-log-prefix --no-log-timestamps", "the log is always plain"),
    Inert("--metrics", "/metrics is always served", commands=_SERVING),
    Inert("-cb --cont-batching -nocb --no-cont-batching", "replies always share batches", commands=_SERVING),
    Inert("--cache-idle-slots --no-cache-idle-slots", _FINDS_PREFIXES, commands=_SERVING),
    Inert("-sps --slot-prompt-similarity --cache-reuse", _FINDS_PREFIXES, values.number(0, 1e9), _SERVING),
    Inert("--threads-http", "one thread serves HTTP", _whole, _SERVING),
    Inert("-to --timeout", "a request lasts for as long as its client waits", _whole, _SERVING),
    Inert("--sleep-idle-seconds", "the model stays loaded", _whole, _SERVING),
    Inert("--sse-ping-interval", "a silent stream gets a comment every 10 seconds", _whole, _SERVING),
    Inert("--no-context-shift", "a reply ends when the context is full", commands=_SERVING),
    Inert("--keep", "the context never shifts", _whole, _SERVING),
    Inert("--prefill-assistant --no-skip-chat-parsing", "it is the default", commands=_SERVING),
    Inert("--perf --no-perf", "replies always have timings", commands=_SERVING),
    Inert("--tags", "nothing reads them", str, _SERVING),
    Inert(
        "--no-ui --no-webui --no-ui-mcp-proxy --no-webui-mcp-proxy --no-slots --no-models-autoload "
        "-no-ag --no-agent --no-cors-credentials --no-log-jsonl",
        "there is no such feature to turn off",
        commands=_SERVING,
    ),
)

# A * stands for any text.
ALTERNATIVES = {
    # Models
    "--lora-base": "--lora works over quantized weights, so leave it out",
    "--lora-init-without-apply": "--lora-scaled FILE:0 loads an adapter that is off",
    "--control-vector*": "control vectors are not supported, but a system prompt (-sys) can steer a chat",
    "-mm -mmu --mmproj* --no-mmproj-offload -mmdev --mtmd-* --video-* --image* --audio "
    "-hfv -hfrv -hffv --hf-*-v --vision-*": ("ggrt runs text only, so leave it out"),
    "--spec-draft-cpu-* --spec-draft-prio* --spec-draft-poll* --cpu-*-draft --prio*-draft --poll*-draft "
    "--spec-draft-override-tensor --spec-draft-n*moe --override-tensor-draft --n-cpu-moe-draft "
    "-Cd -Crd -Cbd -Crbd -otd -cmoed -ncmoed": "a draft model runs as the model does, so leave it out",
    "-lcs -lcd --lookup-cache-* --spec-ngram-size-* --spec-ngram-min-hits": (
        "n-grams come from the text so far and need no setting, so leave it out"
    ),
    "--spec-synth-* --spec-draft-*sampling --no-spec-draft-* --spec-draft-n-ubatch": (
        "drafts are greedy, and only --spec-type and --spec-draft-n-max steer them"
    ),
    "-mu --model-url -dr --docker-repo --gpt-oss-*": "give -hf OWNER/NAME, or download the file and give -m",
    "-cl --cache-list": "`ggrt list` lists the models",
    "-lm --load-mode -lzm --lazy-mode": "only --no-mmap and --mlock steer loading",
    "--ple --shard": "the shards of a split model are found beside the first, so give that as -m",
    "--check-tensors": "`ggrt perplexity` shows whether the weights are sound",
    "--yarn-*": "YaRN takes only --rope-scaling yarn, --rope-scale and --yarn-orig-ctx",
    "-gan -gaw --grp-attn-*": "stretch the context with --rope-scale",
    # Hardware
    "-C -Cr -Cb -Crb --cpu-mask* --cpu-range* --cpu-strict*": "run ggrt under `taskset`",
    "--prio --prio-batch": "run ggrt under `nice`",
    "--numa": "run ggrt under `numactl`",
    "--rpc": "a model runs on one machine, so leave it out",
    "-ncffn --n-cpu-ffn": "name the weights for the CPU with -ot",
    "--moe-cache-cpu-share": "the CPU computes every miss of the expert cache, so leave it out",
    "-fitc --fit-ctx": "set the context with -c",
    # Generating
    "--adaptive-target --adaptive-decay": "the nearest sampler is --mirostat 2",
    "--no-jinja": "templates are always Jinja, but --chat-template NAME picks a built-in one",
    "--chat-template-kwargs": "use --reasoning on|off, or set the values in a --chat-template-file",
    "--reasoning-budget*": "use --reasoning off, or limit the whole reply with -n",
    "--reasoning-format --skip-chat-parsing --no-skip-chat-parsing": (
        "reasoning is shown as it is written, and --reasoning off asks for none"
    ),
    "-bf --binary-file": "give the prompt as text with -f",
    # Reporting
    "--usage": "use --help",
    "--version": "run `ggrt --version`",
    "--license": "run `pip show ggrt`",
    "--completion-bash": "run `_GGRT_COMPLETE=bash_source ggrt`",
    "--log-file --logdir --log-prompts-dir": "the log goes to stderr, so add `2>FILE`",
    "-v --verbose -lv --verbosity --log-verbos* --log-prefix --log-timestamps --log-jsonl": (
        "the log has one form, but `ggrt info` and `ggrt plan --explain` tell more"
    ),
    "--show-timings --no-show-timings -ptc --print-token-count": (
        "a chat has /stats, and the timings come at the end unless --no-perf is given"
    ),
    # llama-server
    "--ui --webui --ui-* --webui-* --path": "there is no web UI, so point one at the server's /v1",
    "--tools --tools-* --allow-unauthenticated-tools --mcp-* -ag --agent": (
        "the server runs no tools, so have the client run them"
    ),
    "--connect --connect-code": "there is no tunnel, so give --host and --api-key",
    "--cors-methods --cors-headers --cors-credentials": "--cors-origins is the one rule for pages",
    "--kv-unified-per-slot": "-c is the most tokens in any one request",
    "--reasoning-preserve --no-reasoning-preserve": "set the template's switch in --chat-template-kwargs",
    "--models-* --no-models-*": "a server has one model, so start another on another --port",
    "--slots --props --slot-save-path": "there are only GET /metrics and GET /props, so leave it out",
    "--reuse-port": "a port has one server, so give another --port",
    "--no-prefill-assistant": "a final assistant message is always continued, so end with the user's",
    "--spm-infill --fim-*": "there is no /infill, but a prompt to /v1/completions can spell the FIM tokens",
    "--embd-gemma-default": "name an embedding model with -hf OWNER/NAME",
    "--media-* -mv --model-vocoder --tts-*": "ggrt runs text only, so leave it out",
    # llama-bench
    "-pg": "-p P -n 0 times the prompt, and -p 0 -n G -d P the generation after it",
    "-oe --output-err": "-o picks the one format",
    "--delay": "run `ggrt bench` once for each test, with a pause between",
    "--progress": "each result is shown as soon as it is measured, so leave it out",
    "--no-warmup": "only `ggrt bench` warms up, and it always does, so leave it out",
    "-embd --embeddings": "`ggrt embed` makes embeddings, and reports its speed",
    # llama-embedding
    "--attention": "the architecture decides whether attention is causal, so leave it out",
    "--rerank --reranking": "`ggrt embed` ranks with any reranker, and --query gives it the query",
    # llama-quantize and convert_hf_to_gguf.py
    "--include-weights --exclude-weights": "--imatrix serves every matrix that it covers, so leave it out",
    "--tensor-type-file": "repeat --tensor-type PATTERN=TYPE",
    "--max-buffer-size": "only a few rows are in memory at a time, so leave it out",
    "--prune-layers": "prune with `llama-quantize` first",
    "--split-max-*": "`ggrt quantize --split-max-size` writes shards, with COPY for the same types",
    "--remote": "OWNER/NAME is fetched without it, so leave it out",
    # Gone from llama.cpp too, but still in many guides
    "-ins --instruct": "use `ggrt chat`",
    "-cml --chatml": "use --chat-template chatml",
    "--tfs": "the nearest sampler is --min-p",
    "--penalize-nl --no-penalize-nl": "--dry-multiplier is the penalty that spares newlines",
    "--memory-f32": "use -ctk f32 -ctv f32",
    "--low-vram": "use a smaller -ngl, or -nkvo",
    "--mtest": "`ggrt plan` shows the memory that a model takes",
    "-gqa --gqa -eps --rms-norm-eps": "a GGUF states this, and --override-kv corrects it",
}


def inert(flag: str, command: str | None) -> Inert | None:
    return next((entry for entry in INERT if command in entry.commands and flag in entry.flags.split()), None)


def alternative(flag: str) -> str | None:
    for patterns, advice in ALTERNATIVES.items():
        if any(fnmatchcase(flag, pattern) for pattern in patterns.split()):
            return advice
    return None
