"""Name the pre-tokenizer in a tokenizer.json, as `tokenizer.ggml.pre` would.

llama.cpp goes by a hash of sample tokens, which any new vocabulary changes. The rules themselves change
far less often, so they are what is compared here. They are never run: they are untrusted expressions.
"""

from ggrt.converting.config import Config

_GPT2 = "the expression built into ByteLevel"
_PUNCTUATION = "runs of punctuation"
_DIGIT = r"\p{N}"
_BLOOM = r" ?[^(\s|[.,!?…。，、।۔،])]+"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_EASTERN = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
# DeepSeek V2 lists its letters in hundreds of ranges. This start stands for the list.
_LETTERS_LISTED = "\\s?[A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba"


def _one_step(*choices: str) -> tuple[str]:
    return ("|".join((*choices, _SPACES)),)


_QWEN2 = _one_step(_CONTRACTION, _LEAD + r"\p{L}+", _DIGIT, _SIGNS + r"[\r\n]*")
_NAMES: dict[tuple[str, ...], str] = {
    (_GPT2,): "gpt-2",
    (_DIGIT, _GPT2): "smollm",
    (_PUNCTUATION, _GPT2, _DIGIT + "+", "[0-9][0-9][0-9]"): "falcon",
    (_BLOOM,): "bloom",
    (_BLOOM, _DIGIT): "viking",
    _one_step(_CONTRACTION, _LEAD + r"\p{L}+", r"\p{N}{1,3}", _SIGNS + r"[\r\n]*"): "llama-bpe",
    _QWEN2: "qwen2",
    _one_step(_CONTRACTION, _LEAD + r"[\p{L}\p{M}]+", _DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"): "qwen35",
    _one_step(_CONTRACTION, _LEAD + r"\p{L}+", r"\p{N}{1}", r" ?[^\s\p{L}\p{N}\r\n]+"): "seed-coder",
    _one_step(*_CASED, _DIGIT, _SIGNS + r"[\r\n/]*"): "tekken",
    _one_step(*(f"{word}{_CONTRACTION}?" for word in _CASED), r"\p{N}{1,3}", _SIGNS + r"[\r\n/]*"): "gpt-4o",
    (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _EASTERN, _DIGIT): "deepseek-coder",
    (
        r"[\r\n]",
        _LETTERS_LISTED,
        "\\s?[!-/:-~！-／：-～‘-‟\u3000-。]+",
        r"\s+$",
        _EASTERN,
        _DIGIT,
    ): "deepseek-llm",
    (
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
        *_one_step(
            r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+""",
            r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
            r" ?[\p{P}\p{S}]+[\r\n]*",
        ),
    ): "deepseek-v3",
}


def implied_pretokenizer(tokenizer_class: str) -> dict[str, object] | None:
    """Return the pre-tokenizer built into a class of transformers, for checkpoints with no tokenizer.json."""
    byte_level = {"type": "ByteLevel", "add_prefix_space": False}
    match tokenizer_class.removesuffix("Fast"):
        case "GPT2Tokenizer" | "GPTNeoXTokenizer":
            return byte_level
        case "Qwen2Tokenizer":
            split = {"type": "Split", "behavior": "Isolated", "pattern": {"Regex": _QWEN2[0]}}
            return {"type": "Sequence", "pretokenizers": [split, byte_level | {"use_regex": False}]}
    return None


def steps(stage: Config, members: str) -> list[Config]:
    """List the steps of a part of tokenizer.json: none, one, or a Sequence's `members`."""
    if stage.get("type") == "Sequence":
        return [step for member in stage.sections(members) for step in steps(member, members)]
    return [stage] if stage else []


def pretokenizer_name(tokenizer: Config) -> str:
    for step in steps(tokenizer.section("normalizer"), "normalizers"):
        # llama.cpp leaves NFC out too. Nearly all text is in that form already.
        if step.get("type") != "NFC":
            raise tokenizer.unsupported(f"a tokenizer with the normalizer {step.get('type')!r:.60}")
    rules = (_rule(step) for step in steps(tokenizer.section("pre_tokenizer"), "pretokenizers"))
    name = _NAMES.get(tuple(rule for rule in rules if rule))
    if name is None:
        raise tokenizer.unsupported("this pre-tokenizer, whose rules it does not know")
    if name == "llama-bpe" and not tokenizer.section("model").flag("ignore_merges", False):
        return "smaug-bpe"  # the same words, always merged from their bytes
    return name


def _rule(step: Config) -> str | None:
    """Return the expression that a step splits text by, or None if it splits nothing."""
    match step.get("type"):
        case "ByteLevel" if not step.flag("add_prefix_space", True):
            return _GPT2 if step.flag("use_regex", True) else None
        case "Digits":
            return _DIGIT if step.flag("individual_digits", False) else _DIGIT + "+"
        case "Punctuation" if step.get("behavior") == "Contiguous":
            return _PUNCTUATION
        case "Split" if step.get("behavior") == "Isolated" or (
            step.get("behavior") == "Removed" and step.flag("invert", False)
        ):
            rule = step.section("pattern").text("Regex", "?").replace("\r", r"\r").replace("\n", r"\n")
            return _LETTERS_LISTED if rule.startswith(_LETTERS_LISTED) else rule
    raise step.unsupported(f"this pre-tokenizer's step {step.get('type')!r:.60}")
