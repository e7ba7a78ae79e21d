"""Word a remedy's settings as flags."""

_FLAGS = {
    "context": "-c",
    "batch": "-b",
    "micro_batch": "-ub",
    "threads": "-t",
    "key_type": "-ctk",
    "value_type": "-ctv",
    "memory": "--memory",
    "gpu_layers": "-ngl",
    "cpu_moe_blocks": "-ncmoe",
    "moe_cache_mib": "--moe-cache-mib",
    "devices": "--device",
    "overrides": "--override-kv",
    "max_tokens": "-n",
    "draft_model": "-md",
    "spec_type": "--spec-type",
    "keep": "--keep",
    "reasoning": "--reasoning",
    "chat_template": "--chat-template",
    "model_path": "-m",
    "hub_name": "-hf",
    "pooling": "--pooling",
    "column": "--column",
    "binary_files": "-bf",
    "multiple_choice": "--multiple-choice",
    "assistant_only": "--assistant-only",
}


def as_flag(setting: str, value: object) -> str | None:
    if setting == "mmap":
        return "neither --no-mmap nor --mlock"
    if setting == "truncate":
        return "--truncate"
    flag = _FLAGS.get(setting)
    return flag if flag is None or value is None else f"{flag} {value}"


def as_bench_flag(setting: str, value: object) -> str | None:
    """Word a setting for `ggrt bench`, which has no -c, and other flags for mapping."""
    own = {"context": "-d plus -p or -n" + (f" of at most {value}" if value else ""), "mmap": "-mmp 1"}
    return own.get(setting) or as_flag(setting, value)
