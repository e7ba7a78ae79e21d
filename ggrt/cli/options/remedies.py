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
    "truncate": "--truncate",
    "text": "-f",
    "chunks": "--chunks",
    "imatrix": "--imatrix",
    "allow_requantize": "--allow-requantize",
    "tensor_types": "--tensor-type",
    "dry_run": "--dry-run",
    "bpw": "--bpw",
    "size": "--size",
    "measurements": "--measurements",
    "base": "--base",
    "base_model_id": "--base-model-id",
}


def as_flag(setting: str, value: object) -> str | None:
    if setting == "mmap":
        return "neither --no-mmap nor --mlock"
    flag = _FLAGS.get(setting)
    return flag if flag is None or value is None or value is True else f"{flag} {value}"


def as_bench_flag(setting: str, value: object) -> str | None:
    """Word a setting for `ggrt bench`, which has no -c, and other flags for mapping."""
    own = {"context": "-d plus -p or -n" + (f" of at most {value}" if value else ""), "mmap": "-mmp 1"}
    return own.get(setting) or as_flag(setting, value)
