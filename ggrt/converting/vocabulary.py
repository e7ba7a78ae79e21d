"""A checkpoint's tokenizer files as the keys under `tokenizer.ggml.`."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

from ggrt.converting.config import Config
from ggrt.converting.generation import read_endings, read_suppressed
from ggrt.converting.pretokenizers import pretokenizer_name, steps
from ggrt.converting.sentencepiece_model import Token, read_sentencepiece
from ggrt.converting.tokenizer_files import read_tokenizer, token_spelling
from ggrt.converting.wordpiece import is_wordpiece, read_wordpiece
from ggrt.errors import ModelError
from ggrt.tokenizer.vocabulary import BYTE_SPELLING, ENDINGS, TokenType

Value: TypeAlias = bool | int | float | str | list[str] | list[bool] | list[int] | list[float]

# transformers' name for each role, and GGUF's.
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
# Checkpoints often forget to mark these as special.
_CONTROL_SPELLING = re.compile(r"<\|.*\|>|<｜.*｜>|<unused.*>|<pad>|<mask>")
# Gemma 4 marks reasoning and tool calls with these, so they must reach whatever reads its replies.
_SHOWN_SPELLING = re.compile(r'<\|(channel|tool_call|"\|)>|<(channel|tool_call|tool_response)\|>')
# llama.cpp's scores for tokens that merging is not meant to make.
_ADDED_SCORE, _PADDING_SCORE = -1000.0, -10000.0


def read_vocabulary(folder: Path, config: Config, size: int) -> dict[str, Value]:
    """Return the tokenizer's keys, for an embedding of `size` rows. Rows with no token get a placeholder."""
    options = Config.read(folder / "tokenizer_config.json", optional=True)
    options = options.over(Config.read(folder / "special_tokens_map.json", optional=True).values())
    tokenizer = read_tokenizer(folder, config, options)
    pre_steps = steps(tokenizer.section("pre_tokenizer"), "pretokenizers")
    byte_level = any(step.get("type") == "ByteLevel" for step in pre_steps)
    keys: dict[str, Value]
    if wordpiece := is_wordpiece(folder, tokenizer):
        known, stated = read_wordpiece(folder, tokenizer, options, size)
        keys = {**stated}
    elif byte_level:
        known = _listed_tokens(tokenizer, size)
        keys = {"model": "gpt2", "pre": pretokenizer_name(tokenizer), "merges": _merges(tokenizer)}
    elif config.text("model_type").startswith("gemma4"):
        known, _ = _merged_tokens(folder, tokenizer, size)
        keys = {"model": "gemma4", "merges": _merges(tokenizer), "add_space_prefix": False}
    else:
        known, space_prefix = _sentencepiece_tokens(folder, tokenizer, size)
        space_prefix = options.flag("add_prefix_space", space_prefix)
        keys = {"model": "llama", "pre": "default", "add_space_prefix": space_prefix}
    known.update(_added_tokens(folder, tokenizer, options))
    tokens = [known.get(row) or Token(f"[PAD{row}]", TokenType.UNUSED, _PADDING_SCORE) for row in range(size)]
    ids = {token.spelling: row for row, token in enumerate(tokens)}
    if len(ids) < size:
        twice = next(token.spelling for row, token in enumerate(tokens) if ids[token.spelling] != row)
        raise ModelError(f"{folder}: two tokens are spelled {twice!r:.60}", "mend the tokenizer's files")
    keys["tokens"] = [token.spelling for token in tokens]
    keys["token_type"] = [token.type.value for token in tokens]
    if wordpiece:
        return keys
    if not byte_level:
        keys["scores"] = [token.score for token in tokens]
    keys |= _roles(config, tokenizer, options, ids, usually_adds_bos=not byte_level)
    if suppressed := read_suppressed(folder, size):
        keys["suppress_tokens"] = suppressed
    return keys | _endings(read_endings(folder, size), keys.get("eos_token_id"), tokens)


def _listed_tokens(tokenizer: Config, size: int) -> dict[int, Token]:
    model = tokenizer.section("model")
    if model.text("type", "BPE") != "BPE":
        raise tokenizer.unsupported(f"a tokenizer of type {model.text('type')!r:.60}")
    vocabulary = model.section("vocab")
    if not vocabulary:
        model.refuse("vocab", "an object that lists the tokens")
    return {
        vocabulary.integer(spelling, least=0, most=size - 1): Token(spelling, TokenType.NORMAL)
        for spelling in vocabulary
    }


def _merges(tokenizer: Config) -> list[str]:
    model = tokenizer.section("model")
    merges = []
    for merge in model.array("merges"):
        match merge:
            case str():
                merges.append(merge)
            case [str(left), str(right)]:
                merges.append(f"{left} {right}")
            case _:
                model.refuse("merges", "a list of pairs")
    if not merges:
        model.refuse("merges", "a list of at least one pair")
    return merges


def _sentencepiece_tokens(folder: Path, tokenizer: Config, size: int) -> tuple[dict[int, Token], bool]:
    """Return a SentencePiece vocabulary's tokens, and whether text gets a space in front."""
    if (folder / "tokenizer.model").exists():
        model = read_sentencepiece(folder / "tokenizer.model")
        return dict(enumerate(model.tokens)), model.adds_space_prefix
    return _merged_tokens(folder, tokenizer, size)


def _merged_tokens(folder: Path, tokenizer: Config, size: int) -> tuple[dict[int, Token], bool]:
    """Return the tokens of SentencePiece in tokenizer.json's form, and whether text gets a space in front."""
    if not tokenizer:
        raise ModelError(
            f"{folder}: there is no tokenizer.json, tokenizer.model or vocab.json", "download the whole model"
        )
    tokens = _listed_tokens(tokenizer, size)
    if not tokenizer.section("model").flag("byte_fallback", False):
        raise tokenizer.unsupported("a BPE tokenizer that is neither byte-level nor SentencePiece")
    # The scores are gone from this form, but the merges were sorted by them.
    merges = _merges(tokenizer)
    ranks = {merge.replace(" ", "", 1): rank for rank, merge in reversed(list(enumerate(merges)))}
    for number, (spelling, _, _) in tokens.items():
        token_type = TokenType.BYTE if BYTE_SPELLING.fullmatch(spelling) else TokenType.NORMAL
        tokens[number] = Token(spelling, token_type, -float(ranks.get(spelling, len(merges))))
    stages = steps(tokenizer.section("normalizer"), "normalizers")
    stages += steps(tokenizer.section("pre_tokenizer"), "pretokenizers")
    return tokens, any(_prepends_space(step) for step in stages)


def _prepends_space(step: Config) -> bool:
    if step.get("type") == "Metaspace":
        return step.get("prepend_scheme") != "never" and step.flag("add_prefix_space", True)
    return step.get("type") == "Prepend"


def _added_tokens(folder: Path, tokenizer: Config, options: Config) -> Iterator[tuple[int, Token]]:
    """Yield the added tokens from the three places that transformers has used. The later ones say more."""
    oldest = Config.read(folder / "added_tokens.json", optional=True)
    for spelling in oldest:
        yield oldest.integer(spelling, least=0), _added_token(Config(oldest.path, {"content": spelling}))
    by_id = options.section("added_tokens_decoder")
    for key in by_id:
        if not re.fullmatch("[0-9]{1,9}", key):
            options.refuse("added_tokens_decoder", "an object whose keys are token ids")
        yield int(key), _added_token(by_id.section(key))
    for entry in tokenizer.sections("added_tokens"):
        yield entry.integer("id", least=0), _added_token(entry)


def _added_token(entry: Config) -> Token:
    spelling = entry.text("content")
    special = entry.flag("special", False) or _CONTROL_SPELLING.fullmatch(spelling)
    if special and not _SHOWN_SPELLING.fullmatch(spelling):
        return Token(spelling, TokenType.CONTROL, _ADDED_SCORE)
    # User-defined tokens are matched in raw text, where a space is still a space.
    return Token(spelling.replace("▁", " "), TokenType.USER_DEFINED, _ADDED_SCORE)


def _roles(
    config: Config, tokenizer: Config, options: Config, ids: dict[str, int], *, usually_adds_bos: bool
) -> dict[str, Value]:
    """Return the keys that say which tokens begin, end and pad a text, and whether they are added."""
    roles = {role: _role_token(role, config, options, ids) for role in _ROLES}
    adds = {"bos": usually_adds_bos, "eos": False}
    adds = {role: options.flag(f"add_{role}_token", usual) for role, usual in adds.items()}
    # A template in tokenizer.json is what the tokenizer really does, whatever the options say.
    for step in steps(tokenizer.section("post_processor"), "processors"):
        if template := step.sections("single"):
            for role, end in (("bos", template[0]), ("eos", template[-1])):
                adds[role] = "SpecialToken" in end
                if adds[role]:
                    roles[role] = ids.get(end.section("SpecialToken").text("id"), roles[role])
    keys: dict[str, Value] = {
        f"{_ROLES[role]}_token_id": token for role, token in roles.items() if token is not None
    }
    return keys | {f"add_{role}_token": wanted and roles[role] is not None for role, wanted in adds.items()}


def _endings(listed: list[int], eos: Value | None, tokens: list[Token]) -> dict[str, Value]:
    """Name the tokens besides EOS that end a text.

    llama.cpp reads no list, so its keys for the ends of a turn and of a message go to the first two that it
    would not know by their spelling.
    """
    others = [token for token in listed if token != eos]
    if not others:
        return {}
    unknown = (token for token in others if tokens[token].spelling not in ENDINGS)
    return {"eos_token_ids": listed, **dict(zip(("eot_token_id", "eom_token_id"), unknown, strict=False))}


def _role_token(role: str, config: Config, options: Config, ids: dict[str, int]) -> int | None:
    if (spelling := token_spelling(options.get(f"{role}_token"))) in ids:
        return ids[spelling]
    match config.get(f"{role}_token_id"):
        case int(token) | [int(token), *_] if 0 <= token < len(ids):
            return int(token)
    return None
