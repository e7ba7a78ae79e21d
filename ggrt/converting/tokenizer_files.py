"""A tokenizer.json: the checkpoint's own, or the one that its older vocab.json and merges.txt stand for."""

import re
from pathlib import Path

from ggrt.converting.config import Config, read_small_text
from ggrt.converting.pretokenizers import implied_pretokenizer

# By `model_type`, for checkpoints that do not name their tokenizer's class.
_USUAL_CLASSES = {"gpt2": "GPT2Tokenizer"} | dict.fromkeys(
    ("qwen2", "qwen2_moe", "qwen3", "qwen3_moe"), "Qwen2Tokenizer"
)
_NAMED = ("bos_token", "eos_token", "unk_token", "pad_token")


def read_tokenizer(folder: Path, config: Config, options: Config) -> Config:
    """Read tokenizer.json, or build one from the older files. It is empty if there are none of them."""
    newer = any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model"))
    if newer or not (folder / "vocab.json").exists():
        return Config.read(folder / "tokenizer.json", optional=True)
    name = options.text("tokenizer_class", _USUAL_CLASSES.get(config.text("model_type")))
    stage = implied_pretokenizer(name)
    if stage is None:
        raise options.unsupported(f"the tokenizer {name!r:.60} without its tokenizer.json")
    options.expect("add_prefix_space", False)
    vocabulary = Config.read(folder / "vocab.json")
    lines = re.split("\r?\n", read_small_text(folder / "merges.txt"))
    merges = [line for line in lines[lines[0].startswith("#version") :] if line]
    # This form does not say which tokens are special: they are those that the options give a part.
    options = options.over({"unk_token": "<|endoftext|>"})
    named = [*map(options.get, _NAMED), *options.array("additional_special_tokens")]
    special = [
        {"id": vocabulary.get(spelling), "content": spelling, "special": True}
        for spelling in map(token_spelling, named)
        if spelling and spelling in vocabulary
    ]
    model = {"vocab": vocabulary.values(), "merges": merges}
    return Config(vocabulary.path, {"pre_tokenizer": stage, "model": model, "added_tokens": special})


def token_spelling(token: object) -> str | None:
    """Return the text of a token that the options give as a string or as an object."""
    match token:
        case str(spelling) | {"content": str(spelling)}:
            return spelling
    return None
