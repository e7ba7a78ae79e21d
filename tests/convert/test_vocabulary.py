import json
import random

import pytest

from ggrt.converting import check_folder, convert_folder
from ggrt.errors import ModelError
from ggrt.formats.gguf_file import read_gguf
from ggrt.tokenizer import load_tokenizer
from tests.convert.checkpoints import (
    BYTE_LEVEL,
    CONFIG,
    OLD_FILES,
    OPTIONS,
    TOKENIZER,
    damaged,
    sentencepiece_model,
    write_checkpoint,
)
from tests.convert.families import write_case
from tests.tokenizer.vocabularies import BYTE, CONTROL, NORMAL, UNKNOWN, UNUSED, USER_DEFINED

LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
FALCON = {
    "type": "Sequence",
    "pretokenizers": [
        {"type": "Punctuation", "behavior": "Contiguous"},
        BYTE_LEVEL,
        {"type": "Digits", "individual_digits": False},
        {"type": "Split", "pattern": {"Regex": "[0-9][0-9][0-9]"}, "behavior": "Isolated", "invert": False},
    ],
}
PIECES = [
    ("<unk>", 0, UNKNOWN),
    ("<s>", 0, CONTROL),
    ("</s>", 0, CONTROL),
    *((f"<0x{byte:02X}>", 0, BYTE) for byte in range(256)),
    ("bc", -1, NORMAL),
    ("ab", -2, NORMAL),
    *((letter, -9, NORMAL) for letter in "▁abc"),
]
SENTENCEPIECE_JSON = {
    "added_tokens": [{"id": token, "content": PIECES[token][0], "special": True} for token in range(3)],
    "pre_tokenizer": {"type": "Metaspace", "prepend_scheme": "first"},
    "model": {
        "type": "BPE",
        "byte_fallback": True,
        "vocab": {piece[0]: token for token, piece in enumerate(PIECES)},
        "merges": ["b c", "a b"],
    },
}


def converted(tmp_path, files=(), config=()):
    convert_folder(write_checkpoint(tmp_path / "tiny", config, files=files), tmp_path / "out.gguf")
    return read_gguf(tmp_path / "out.gguf").metadata


def spell(metadata, text):
    return [metadata["tokenizer.ggml.tokens"][token] for token in load_tokenizer(metadata).encode(text)]


def tokenizer_json(model=(), **changes):
    return {"tokenizer.json": TOKENIZER | changes | {"model": TOKENIZER["model"] | dict(model)}}


def split_by(*patterns):
    splits = [
        {"type": "Split", "pattern": {"Regex": each}, "behavior": "Isolated", "invert": False}
        for each in patterns
    ]
    return {"type": "Sequence", "pretokenizers": [*splits, BYTE_LEVEL | {"use_regex": False}]}


DEEPSEEK_V2 = (
    "[\r\n]",
    r"\s?[A-Za-zµÀ-ÖØ-öø-ƺƼ-ƿ]+",
    r"\s?[!-/:-~！-／：-～‘-‟　-。]+",
    r"\s+$",
    "[一-龥ࠀ-一가-퟿]+",
    r"\p{N}",
)
DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    "[一-龥぀-ゟ゠-ヿ]+",
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
    "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
)


@pytest.mark.parametrize("merges", [["a b", "ab c"], [["a", "b"], ["ab", "c"]]])
def test_byte_level_bpe(tmp_path, merges):
    metadata = converted(tmp_path, tokenizer_json({"merges": merges}))
    assert spell(metadata, "abc<think> <s>") == ["abc", "<think>", "Ġ", "<", "s", ">"]
    assert list(metadata["tokenizer.ggml.token_type"][257:263]) == [
        NORMAL,
        *[CONTROL] * 3,
        USER_DEFINED,
        UNUSED,
    ]
    assert metadata["tokenizer.ggml.tokens"][-1] == "[PAD271]"
    assert (metadata["tokenizer.ggml.bos_token_id"], metadata["tokenizer.ggml.eos_token_id"]) == (258, 259)


@pytest.mark.parametrize(
    ("pre_tokenizer", "model", "name"),
    [
        (BYTE_LEVEL, {}, "gpt-2"),
        (
            {
                "type": "Sequence",
                "pretokenizers": [{"type": "Digits", "individual_digits": True}, BYTE_LEVEL],
            },
            {},
            "smollm",
        ),
        (split_by(LLAMA3), {"ignore_merges": True}, "llama-bpe"),
        (split_by(LLAMA3.replace(r"\r\n", "\r\n")), {}, "smaug-bpe"),
        (split_by(LLAMA3.replace("{1,3}", "")), {}, "qwen2"),
        (split_by(LLAMA3.replace("{1,3}", "{1}").replace(r"]+[\r\n]*", r"\r\n]+")), {}, "seed-coder"),
        (split_by(r" ?[^(\s|[.,!?…。，、।۔،])]+"), {}, "bloom"),
        (FALCON, {}, "falcon"),
        (split_by(*DEEPSEEK_V2), {}, "deepseek-llm"),
        (split_by(*DEEPSEEK_V3), {}, "deepseek-v3"),
    ],
)
def test_the_pretokenizer_is_known_by_its_rules(tmp_path, pre_tokenizer, model, name):
    assert (
        converted(tmp_path, tokenizer_json(model, pre_tokenizer=pre_tokenizer))["tokenizer.ggml.pre"] == name
    )


@pytest.mark.parametrize(
    ("options", "config", "name"),
    [({"tokenizer_class": "GPT2TokenizerFast"}, {}, "gpt-2"), (None, {"model_type": "qwen2"}, "qwen2")],
)
def test_vocab_json_and_merges_txt(tmp_path, options, config, name):
    metadata = converted(tmp_path, OLD_FILES | {"tokenizer_config.json": options}, config)
    assert metadata["tokenizer.ggml.pre"] == name
    assert metadata["tokenizer.ggml.merges"] == ["# a", "a b", "ab c"]
    assert spell(metadata, "abc b") == ["abc", "Ġ", "b"]
    assert list(metadata["tokenizer.ggml.token_type"][258:262]) == [CONTROL, CONTROL, NORMAL, UNUSED]
    assert metadata["tokenizer.ggml.eos_token_id"] == 259


def test_phi3s_special_tokens_swallow_whitespace_whatever_the_folder_is_called(tmp_path):
    folder = write_case(tmp_path / "tuned", "phi3", sliding_window=None)
    (folder / "tokenizer.json").write_text(json.dumps(SENTENCEPIECE_JSON))
    convert_folder(folder, tmp_path / "out.gguf")
    tokenizer = load_tokenizer(read_gguf(tmp_path / "out.gguf").metadata)
    assert tokenizer.encode("</s>\n a", parse_special=True) == tokenizer.encode("</s>a", parse_special=True)


def test_bos_and_eos_follow_the_post_processor_then_the_options(tmp_path):
    template = {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}],
    }
    processor = {"type": "Sequence", "processors": [{"type": "ByteLevel"}, template]}
    options = {"tokenizer_config.json": OPTIONS | {"add_bos_token": False, "add_eos_token": True}}
    assert spell(converted(tmp_path, options), "a") == ["a", "</s>"]
    assert spell(converted(tmp_path, options | tokenizer_json(post_processor=processor)), "a") == ["<s>", "a"]


def test_ids_come_from_config_json_when_the_options_are_silent(tmp_path):
    config = {"bos_token_id": 260, "eos_token_id": [259, 258], "pad_token_id": -1}
    metadata = converted(tmp_path, {"tokenizer_config.json": None}, config)
    assert {key: value for key, value in metadata.items() if key.endswith("_token_id")} == {
        "tokenizer.ggml.bos_token_id": 260,
        "tokenizer.ggml.eos_token_id": 259,
        "tokenizer.ggml.eot_token_id": 258,
    }


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer.json": None, "tokenizer.model": sentencepiece_model(PIECES)},
        {"tokenizer.json": SENTENCEPIECE_JSON},
        {"tokenizer.json": SENTENCEPIECE_JSON, "tokenizer.model": sentencepiece_model(PIECES)},
    ],
)
def test_sentencepiece(tmp_path, files):
    metadata = converted(tmp_path, files | {"added_tokens.json": {"▁▁": 265, "beyond": 999}})
    assert spell(metadata, "abcé  ab") == ["<s>", "▁", "a", "bc", "<0xC3>", "<0xA9>", "  ", "▁", "ab"]
    assert metadata["tokenizer.ggml.token_type"][3] == BYTE


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer.json": None, "tokenizer.model": sentencepiece_model(PIECES, dummy_prefix=False)},
        {"tokenizer.json": SENTENCEPIECE_JSON | {"pre_tokenizer": None}},
        {
            "tokenizer.json": SENTENCEPIECE_JSON,
            "tokenizer_config.json": OPTIONS | {"add_prefix_space": False},
        },
    ],
)
def test_sentencepiece_without_a_space_prefix(tmp_path, files):
    assert spell(converted(tmp_path, files), "a") == ["<s>", "a"]


NAMED = {"": "D", "s": ["rag", "tool_use"], ".rag": "R", ".tool_use": "T"}
LISTED = [{"name": name, "template": name[0].upper()} for name in ("tool use", "default", "rag")]
JINJA = {
    "chat_template.jinja": b"D",
    "additional_chat_templates/tool_use.jinja": b"T",
    "additional_chat_templates/rag.jinja": b"R",
}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, {"": "{{ messages }}"}),
        ({"tokenizer_config.json": {}}, {}),
        ({"chat_template.json": {"chat_template": "J"}}, {"": "J"}),
        ({"tokenizer_config.json": {"chat_template": LISTED}}, NAMED),
        (JINJA, NAMED),
    ],
)
def test_chat_templates(tmp_path, files, expected):
    found = {key: value for key, value in converted(tmp_path, files).items() if "chat_template" in key}
    assert found == {f"tokenizer.chat_template{suffix}": value for suffix, value in expected.items()}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"tokenizer.json": None}, "there is no tokenizer.json, tokenizer.model or vocab.json"),
        (tokenizer_json({"type": "Unigram"}), "a tokenizer of type 'Unigram'"),
        (tokenizer_json(pre_tokenizer=None), "neither byte-level nor SentencePiece"),
        (tokenizer_json(pre_tokenizer=split_by("x+")), "whose rules it does not know"),
        (tokenizer_json(pre_tokenizer=BYTE_LEVEL | {"add_prefix_space": True}), "step 'ByteLevel'"),
        (tokenizer_json(normalizer={"type": "Lowercase"}), "the normalizer 'Lowercase'"),
        (tokenizer_json({"vocab": {"a": 272}}), "'a' must be a whole number from 0 to 271"),
        (tokenizer_json({"merges": [[1, 2]]}), "a list of pairs"),
        (tokenizer_json(added_tokens=[{"id": 270, "content": "a"}]), "two tokens are spelled 'a'"),
        (tokenizer_json(added_tokens=[{"id": 270, "content": "\ud800"}]), "not valid Unicode"),
        ({"tokenizer.json": None, "tokenizer.model": b"IQ== 0\n"}, "not a SentencePiece model"),
        (
            {"tokenizer.json": None, "tokenizer.model": sentencepiece_model(PIECES, algorithm=1)},
            "only Sentence",
        ),
        (OLD_FILES | {"merges.txt": None}, "merges.txt: there is no such file"),
        (OLD_FILES | {"merges.txt": b""}, "at least one pair"),
        (
            OLD_FILES | {"tokenizer_config.json": {"tokenizer_class": "Own"}},
            "'Own' without its tokenizer.json",
        ),
        (OLD_FILES | {"tokenizer_config.json": None}, "'tokenizer_class' must be a string"),
        ({"chat_template.jinja": b"\xff"}, "not UTF-8"),
    ],
)
def test_refusals(tmp_path, files, message):
    with pytest.raises(ModelError, match=message):
        converted(tmp_path, files)


@pytest.mark.parametrize("tokenizer", [TOKENIZER | {"pre_tokenizer": split_by(LLAMA3)}, SENTENCEPIECE_JSON])
def test_any_json_gives_a_model_or_a_refusal(tmp_path, tokenizer):
    generator = random.Random(0)
    config = CONFIG | {"rope_scaling": {"rope_type": "llama3", "factor": 8}, "eos_token_id": [2]}
    original = {"config.json": config, "tokenizer.json": tokenizer, "tokenizer_config.json": OPTIONS}
    outcomes = set()
    for _ in range(150):
        files = damaged(original, generator)
        try:
            check_folder(write_checkpoint(tmp_path, weights={}, files=files))
            outcomes.add("accepted")
        except ModelError as error:
            assert str(error).isprintable()
            outcomes.add("refused")
    assert outcomes == {"accepted", "refused"}


def test_a_truncated_sentencepiece_model_is_refused(tmp_path):
    whole = sentencepiece_model(PIECES[:5])
    folder = write_checkpoint(tmp_path, files={"tokenizer.json": None})
    for length in range(len(whole) - 4):  # the last field is optional
        (folder / "tokenizer.model").write_bytes(whole[:length])
        with pytest.raises(ModelError, match="SentencePiece"):
            check_folder(folder)
