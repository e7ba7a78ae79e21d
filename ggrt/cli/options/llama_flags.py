"""llama.cpp's flags that ggrt does not declare: those that it lets pass, and what replaces the rest."""

from fnmatch import fnmatchcase
from typing import NamedTuple

from ggrt.cli.options import values

SERVING = ("serve",)
TALKING = ("main", "chat", *SERVING)
_SCORING = ("perplexity", "compare", "imatrix")
MEASURING = (*_SCORING, "embed")
RUNNING = (*TALKING, *MEASURING, "plan", "bench")
_DRAFTING = (*TALKING, "plan")

_ADAPTS = "a draft's length adapts, up to --spec-draft-n-max"
_FINDS_PREFIXES = "every request finds the longest prefix that is cached"
_NO_SAMPLING = "nothing is generated"
_AS_THE_MODEL = "a draft model runs as the model does"
_TEXT_ONLY = "ggrt runs text only, and refuses images and audio"
_ONE_LOG = "the log has one form, and goes to stderr"
_STEERS_LOADING = "only --no-mmap and --mlock steer loading"
_NO_UI = "there is no web UI"
_DRAFT_SETTINGS = [
    *("device", "override-tensor", "n-cpu-moe", "cpu-range"),
    *(
        f"{each}{of}"
        for each in ("threads", "cpu-mask", "cpu-strict", "prio", "poll")
        for of in ("", "-batch")
    ),
]
_NGRAM_SIZES = [
    f"--spec-ngram-{way}-{size}"
    for way in ("simple", "map-k", "map-k4v")
    for size in ("size-n", "size-m", "min-hits")
]

_whole = values.integer(-1)
# llama-bench gives each switch a list of 0s and 1s.
_switch = values.listed(values.choice("on", "off", "auto", "true", "false", "enabled", "disabled", 0, 1))


class Inert(NamedTuple):
    """Flags that could change no result here, so a command line that has them runs as typed."""

    flags: str
    reason: str
    read: values.Reader[object] = _switch
    commands: tuple[str, ...] = RUNNING

    @property
    def can_stand_alone(self) -> bool:
        return self.read is _switch


INERT = (
    # Threads, memory and devices
    Inert("-fa --flash-attn", "attention is always fused"),
    Inert("--warmup --no-warmup", "it always warms up", commands=("bench",)),
    Inert("--warmup --no-warmup", "there is no warm-up run"),
    Inert("-tb --threads-batch --prio-batch", "-t and --prio hold for batches too", _whole),
    Inert("--poll --poll-batch", "a waiting thread spins briefly, then sleeps", values.listed(_whole)),
    Inert(
        "-C --cpu-mask -Cr --cpu-range --cpu-strict "
        "-Cb --cpu-mask-batch -Crb --cpu-range-batch --cpu-strict-batch",
        "to choose the cores, run ggrt under `taskset`",
        str,
    ),
    Inert("--numa", "to choose the nodes, run ggrt under `numactl`", str),
    Inert("--rpc", "a model runs on this machine alone", str),
    Inert("--repack -nr --no-repack", "weights are repacked if RAM has room"),
    Inert("--no-host -dio --direct-io -ndio --no-direct-io", _STEERS_LOADING),
    Inert("-lm --load-mode -lzm --lazy-mode", _STEERS_LOADING, str),
    Inert("--check-tensors", "`ggrt perplexity` shows whether the weights are sound"),
    Inert("-fit --fit", "whatever no flag sets is always fitted, and -c N and -ngl all are never lowered"),
    Inert("-fitc --fit-ctx", "the context is not fitted", values.listed(_whole), ("bench",)),
    Inert("-ncffn --n-cpu-ffn", "-ot names the weights for the CPU", _whole),
    Inert("--moe-cache-cpu-share", "the CPU computes every miss of the expert cache", values.number(0, 1)),
    Inert("--max-buffer-size", "only a few rows are in memory at a time", _whole, ("quantize",)),
    # The cache
    Inert("-np --parallel", "-b decides how many texts run at once", _whole, MEASURING),
    Inert("-np --parallel", "there is one sequence", _whole),
    Inert("--swa-full -kvu --kv-unified -no-kvu --no-kv-unified", "the cache has one layout"),
    Inert("-dt --defrag-thold", "the cache never fragments", values.number(-1e9, 1e9)),
    Inert(
        "-cram --cache-ram -cpent --checkpoint-every-n-tokens -cms --checkpoint-min-step",
        "the only copies of the cache are context checkpoints, at the ends of turns",
        _whole,
    ),
    Inert("-ctxcp --ctx-checkpoints --swa-checkpoints", "there are no turns", _whole, (*_SCORING, "bench")),
    # Generating
    Inert("--jinja", "templates are always Jinja", commands=_DRAFTING),
    Inert("-bs --backend-sampling", "sampling is always on the CPU"),
    Inert(
        "--temp --temperature -s --seed -n --predict --n-predict --keep --samplers --sampler-seq "
        "--sampling-seq --top-k --top-p --min-p --top-nsigma --top-n-sigma --typical --typical-p "
        "--xtc-probability --xtc-threshold --repeat-last-n --repeat-penalty --presence-penalty "
        "--frequency-penalty --dry-multiplier --dry-base --dry-allowed-length --dry-penalty-last-n "
        "--dry-sequence-breaker --dynatemp-range --dynatemp-exp --mirostat --mirostat-lr --mirostat-ent "
        "--adaptive-target --adaptive-decay",
        _NO_SAMPLING,
        str,
        MEASURING,
    ),
    Inert("--ignore-eos --context-shift --no-context-shift", _NO_SAMPLING, commands=MEASURING),
    Inert(
        "-mm --mmproj -mmu --mmproj-url -mmdev --mmproj-device --image-min-tokens --image-max-tokens "
        "--mtmd-batch-max-tokens --video-fps --video-timestamp-interval --video-ffmpeg-dir",
        _TEXT_ONLY,
        str,
        TALKING,
    ),
    Inert(
        "--no-mmproj --no-mmproj-auto --mmproj-auto --mmproj-offload --no-mmproj-offload",
        _TEXT_ONLY,
        commands=TALKING,
    ),
    # Drafts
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
        "-ngld --spec-draft-ngl --gpu-layers-draft --n-gpu-layers-draft -cd --ctx-size-draft "
        "-ctkd --spec-draft-type-k --cache-type-k-draft -ctvd --spec-draft-type-v --cache-type-v-draft "
        "-devd -td -tbd -otd -ncmoed -Cd -Crd -Cbd --spec-draft-ncmoe --spec-draft-n-ubatch "
        + " ".join(f"--spec-draft-{each} --{each}-draft" for each in _DRAFT_SETTINGS),
        _AS_THE_MODEL,
        str,
    ),
    Inert("-cmoed --spec-draft-cpu-moe --cpu-moe-draft", _AS_THE_MODEL, commands=_DRAFTING),
    Inert("--spec-draft-sampling", "drafts are greedy", str, _DRAFTING),
    Inert(
        "--spec-draft-backend-sampling --no-spec-draft-backend-sampling",
        "drafts are greedy",
        commands=_DRAFTING,
    ),
    Inert(
        "-lcs --lookup-cache-static -lcd --lookup-cache-dynamic",
        "n-grams come from the text so far",
        str,
        _DRAFTING,
    ),
    # Reporting
    Inert(
        "-v --verbose --log-verbose --log-colors --log-prefix --no-log-prefix "
        "--log-timestamps --no-log-timestamps --log-jsonl --no-log-jsonl",
        _ONE_LOG,
    ),
    Inert("--log-file -lv --verbosity --log-verbosity", _ONE_LOG, str),
    Inert("--perf --no-perf", "the timings are always given", commands=(*SERVING, *MEASURING)),
    Inert("--show-timings --no-show-timings", "--no-perf leaves out the timings", commands=TALKING),
    Inert("-ptc --print-token-count", "the timings count the tokens", _whole, TALKING),
    Inert("--progress", "each result is shown as soon as it is measured", commands=("bench",)),
    Inert("--delay", "tests follow each other with no pause", _whole, ("bench",)),
    # llama-server
    Inert("--metrics", "/metrics is always served", commands=SERVING),
    Inert("-cb --cont-batching -nocb --no-cont-batching", "replies always share batches", commands=SERVING),
    Inert("--cache-idle-slots --no-cache-idle-slots", _FINDS_PREFIXES, commands=SERVING),
    Inert("-sps --slot-prompt-similarity --cache-reuse", _FINDS_PREFIXES, values.number(0, 1e9), SERVING),
    Inert("--slot-save-path", _FINDS_PREFIXES, str, SERVING),
    Inert("--threads-http", "one thread serves HTTP", _whole, SERVING),
    Inert("-to --timeout", "a request lasts for as long as its client waits", _whole, SERVING),
    Inert("--sleep-idle-seconds", "the model stays loaded", _whole, SERVING),
    Inert("--sse-ping-interval", "a silent stream gets a comment every 10 seconds", _whole, SERVING),
    Inert("--no-context-shift", "a reply ends when the context is full", commands=SERVING),
    Inert("--keep", "the context never shifts", _whole, SERVING),
    Inert("--prefill-assistant --no-skip-chat-parsing", "it is the default", commands=TALKING),
    Inert("--tags", "nothing reads them", str, SERVING),
    Inert("--slots --no-slots --props", "there are only GET /metrics and GET /props", commands=SERVING),
    Inert("--ui --webui --no-ui --no-webui", _NO_UI, commands=SERVING),
    Inert("--ui-config --webui-config --ui-config-file --webui-config-file", _NO_UI, str, SERVING),
    Inert(
        "--no-ui-mcp-proxy --no-webui-mcp-proxy --no-models-autoload -no-ag --no-agent --no-cors-credentials",
        "there is no such feature to turn off",
        commands=SERVING,
    ),
)

# These would change a result. A * stands for any text.
ALTERNATIVES = {
    # Models
    "--lora-base": "--lora works over quantized weights, so leave it out",
    "--lora-init-without-apply": "--lora-scaled FILE:0 loads an adapter that is off",
    "--control-vector*": "control vectors are not supported, but a system prompt (-sys) can steer a chat",
    "--image --audio --media-* -mv --model-vocoder --tts-* -hfv -hfrv -hffv --hf-*-v --vision-*": (
        "ggrt runs text only, so leave it out"
    ),
    "--spec-ngram-size-* --spec-ngram-min-hits": "n-grams need no setting, so leave it out",
    "--spec-synth-*": "only drafts that the model agrees with are kept, so leave it out",
    "-mu --model-url -dr --docker-repo --gpt-oss-*": "give -hf OWNER/NAME, or download the file and give -m",
    "-cl --cache-list": "`ggrt list` lists the models",
    "--ple --shard": "the shards of a split model are found beside the first, so give that as -m",
    "--yarn-ext-factor --yarn-attn-factor --yarn-beta-*": (
        "YaRN takes only --rope-scaling yarn, --rope-scale and --yarn-orig-ctx"
    ),
    "-gan -gaw --grp-attn-*": "stretch the context with --rope-scale",
    # Generating
    "--adaptive-target --adaptive-decay": "the nearest sampler is --mirostat 2",
    "--no-jinja": "templates are always Jinja, but --chat-template NAME picks a built-in one",
    "--skip-chat-parsing": "--reasoning-format none leaves reasoning in the text",
    "--reasoning-preserve --no-reasoning-preserve": "set the template's switch in --chat-template-kwargs",
    "-bf --binary-file": "give the prompt as text with -f",
    "--nextn": "an imatrix leaves out the MTP block, so leave it out",
    # Reporting
    "--usage": "use --help",
    "--version": "run `ggrt --version`",
    "--license": "run `pip show ggrt`",
    "--completion-bash": "run `_GGRT_COMPLETE=bash_source ggrt`",
    "--logdir --log-prompts-dir": "the log goes to stderr, so add `2>FILE`",
    # llama-server
    "--ui-mcp-* --webui-mcp-* --path": "there is no web UI, so point one at the server's /v1",
    "--tools --tools-* --allow-unauthenticated-tools --mcp-* -ag --agent": (
        "the server runs no tools, so have the client run them"
    ),
    "--connect --connect-code": "there is no tunnel, so give --host and --api-key",
    "--cors-methods --cors-headers --cors-credentials": "--cors-origins is the one rule for pages",
    "--kv-unified-per-slot": "-c is the most tokens in any one request",
    "--models-* --no-models-*": "a server has one model, so start another on another --port",
    "--context-shift": "only `ggrt main` and `ggrt chat` shift, so give a larger -c",
    "--reuse-port": "a port has one server, so give another --port",
    "--no-prefill-assistant": "a final assistant message is always continued, so end with the user's",
    "--spm-infill --fim-*": "there is no /infill, but a prompt to /v1/completions can spell the FIM tokens",
    "--embd-gemma-default": "name an embedding model with -hf OWNER/NAME",
    # llama-bench
    "-pg": "-p P -n 0 times the prompt, and -p 0 -n G -d P the generation after it",
    "-oe --output-err": "-o picks the one format",
    "-embd --embeddings": "`ggrt embed` makes embeddings, and reports its speed",
    # llama-embedding
    "--attention": "the architecture decides whether attention is causal, so leave it out",
    "--rerank --reranking": "`ggrt embed` ranks with any reranker, and --query gives it the query",
    # llama-quantize and convert_hf_to_gguf.py
    "--include-weights --exclude-weights": "--imatrix serves every matrix that it covers, so leave it out",
    "--tensor-type-file": "repeat --tensor-type PATTERN=TYPE",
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
    """Return why a flag that a command does not declare changes nothing, if that is so."""
    return next((entry for entry in INERT if command in entry.commands and flag in entry.flags.split()), None)


def alternative(flag: str) -> str | None:
    for patterns, advice in ALTERNATIVES.items():
        if any(fnmatchcase(flag, pattern) for pattern in patterns.split()):
            return advice
    return None
