"""BERT's WordPiece vocabulary as the keys under `tokenizer.ggml.`."""

from collections.abc import Mapping
from pathlib import Path

from ggrt.converting.config import Config, read_small_text
from ggrt.converting.sentencepiece_model import Token
from ggrt.converting.tokenizer_files import token_spelling
from ggrt.errors import ModelError
from ggrt.tokenizer.sentencepiece import SPACE
from ggrt.tokenizer.vocabulary import TokenType

# transformers' name for each role, its usual token, and GGUF's names.
_ROLES = {
    "cls": ("[CLS]", "bos"),
    "sep": ("[SEP]", "eos", "seperator"),
    "unk": ("[UNK]", "unknown"),
    "pad": ("[PAD]", "padding"),
    "mask": ("[MASK]", "mask"),
}
_NEEDED = "cls", "sep", "unk"


def is_wordpiece(folder: Path, tokenizer: Config) -> bool:
    if not tokenizer:
        return (folder / "vocab.txt").exists() and not (folder / "tokenizer.model").exists()
    return tokenizer.section("pre_tokenizer").get("type") == "BertPreTokenizer"


def read_wordpiece(
    folder: Path, tokenizer: Config, options: Config, size: int
) -> tuple[dict[int, Token], dict[str, bool | int | str]]:
    """Return the tokens by id, and the keys that say how they are used."""
    ids = _listed_ids(tokenizer, size) if tokenizer else _ids_of_lines(folder / "vocab.txt", size)
    tokens = {
        number: Token(
            spelling[2:] or spelling if spelling.startswith("##") else SPACE + spelling, TokenType.NORMAL
        )
        for spelling, number in ids.items()
    }
    keys: dict[str, bool | int | str] = {"model": "bert", "pre": "default"}
    for role, (usual, *names) in _ROLES.items():
        if (spelling := token_spelling(options.get(f"{role}_token")) or usual) in ids:
            tokens[ids[spelling]] = Token(spelling, TokenType.CONTROL)
            keys |= {f"{name}_token_id": ids[spelling] for name in names}
        elif role in _NEEDED:
            raise ModelError(f"{folder}: there is no token {spelling!r:.60}", "mend the tokenizer's files")
    return tokens, keys | _normaliser_keys(folder, tokenizer, options)


def _listed_ids(tokenizer: Config, size: int) -> Mapping[str, int]:
    model = tokenizer.section("model")
    model.expect("type", "WordPiece")
    model.expect("continuing_subword_prefix", "##")
    vocabulary = model.section("vocab")
    return {spelling: vocabulary.integer(spelling, least=0, most=size - 1) for spelling in vocabulary}


def _ids_of_lines(path: Path, size: int) -> Mapping[str, int]:
    lines = read_small_text(path).replace("\r\n", "\n").removesuffix("\n").split("\n")
    if len(lines) > size:
        raise ModelError(
            f"{path}: there are {len(lines)} tokens and only {size} embeddings",
            "use the config.json that came with it",
        )
    return {spelling: number for number, spelling in enumerate(lines)}


def _normaliser_keys(folder: Path, tokenizer: Config, options: Config) -> dict[str, bool]:
    """Return how text is rewritten. As in transformers, the options win over tokenizer.json."""
    normaliser = tokenizer.section("normalizer")
    normaliser.expect("type", "BertNormalizer")
    normaliser.expect("handle_chinese_chars", True)
    options.expect("tokenize_chinese_chars", True)
    options.expect("word_tokenizer_type", "basic")  # Japanese models cut words by a dictionary
    lowercase = options.flag("do_lower_case", normaliser.flag("lowercase", True))
    strip_accents = options.flag("strip_accents", normaliser.flag("strip_accents", lowercase))
    sentences = Config.read(folder / "sentence_bert_config.json", optional=True)
    return {
        "normalizer.lowercase": lowercase or sentences.flag("do_lower_case", False),
        "normalizer.strip_accents": strip_accents,
    }
