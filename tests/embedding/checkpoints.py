"""Tiny embedding models and rerankers as checkpoints, and what transformers makes of them.

`tools/check_embeddings.py --record` writes transformers.json. The weights are drawn here, so tests need no
torch. This needs no pytest.
"""

import atexit
import json
import shutil
import string
import tempfile
import zlib
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ggrt.converting import convert_folder
from ggrt.formats.blocks import TensorType
from tests.convert import checkpoints

RECORD = Path(__file__).with_name("transformers.json")
QUERY = "Who rowed the boat?"
# The last takes more than one page of the cache.
TEXTS = ["Three rowers ran the boat up on the sand.", "é", "And then, in the end, another tied it in! " * 3]
CONTEXT = 150

_SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
_MATCHING = "single_word", "lstrip", "rstrip", "normalized"
_LETTERS = string.ascii_lowercase + "AT"
_PIECES = [*_SPECIAL, *".,?", *_LETTERS, *(f"##{letter}" for letter in _LETTERS), "the", "row", "##ers", "in"]
_WORDPIECE = {
    "added_tokens": [
        {"id": index, "content": each, "special": True} | dict.fromkeys(_MATCHING, False)
        for index, each in enumerate(_SPECIAL)
    ],
    "normalizer": {
        "type": "BertNormalizer",
        "lowercase": True,
        "clean_text": True,
        "handle_chinese_chars": True,
    },
    "pre_tokenizer": {"type": "BertPreTokenizer"},
    "model": {
        "type": "WordPiece",
        "unk_token": "[UNK]",
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
        "vocab": {piece: index for index, piece in enumerate(_PIECES)},
    },
}
_QWEN_SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_QWEN_WORDS = [*checkpoints.BYTE_LETTERS, "ye", "yes", "no", "?Ċ", "Ġt"]
_QWEN_FILES = {
    "tokenizer.json": None,
    "vocab.json": {word: index for index, word in enumerate(_QWEN_WORDS + _QWEN_SPECIAL)},
    "merges.txt": "y e\nye s\nn o\n? Ċ\nĠ t\n".encode(),
}
_QWEN_OPTIONS = {"eos_token": "<|endoftext|>", "additional_special_tokens": _QWEN_SPECIAL[1:]}

_SIZES = {"hidden_size": 60, "intermediate_size": 77, "num_hidden_layers": 2, "num_attention_heads": 3}
_BERT = {"model_type": "bert", "vocab_size": 71, "max_position_embeddings": CONTEXT, **_SIZES}
_CLASSIFIER = _BERT | {"architectures": ["BertForSequenceClassification"]}
_QWEN = _SIZES | {"model_type": "qwen3", "vocab_size": 270, "head_dim": 20, "num_key_value_heads": 1}
_QWEN |= {"max_position_embeddings": 512, "architectures": ["Qwen3ForCausalLM"]}


class Case(NamedTuple):
    config: dict
    pooling: str  # as transformers' results are pooled
    files: dict  # besides config.json and the weights
    prefix: str = ""  # of the tensors' names

    @property
    def ranks(self):
        return self.pooling == "rank"


def _sentence_transformer(**pooling):
    kinds = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for kind, path in kinds.items()]
    return {"modules.json": modules, "1_Pooling/config.json": pooling}


def _bert_files(**options):
    return {
        "tokenizer.json": _WORDPIECE,
        "tokenizer_config.json": {"tokenizer_class": "BertTokenizer"} | options,
    }


CASES = {
    "bert": Case(
        _BERT,
        "mean",
        _bert_files() | _sentence_transformer(pooling_mode_mean_tokens=True, pooling_mode_max_tokens=False),
    ),
    "old cased bert": Case(
        _BERT | {"hidden_act": "gelu_new", "type_vocab_size": 1, "architectures": ["BertForMaskedLM"]},
        "cls",
        _bert_files(do_lower_case=False)
        | {"tokenizer.json": None, "vocab.txt": "\n".join([*_PIECES, ""]).encode()}
        | _sentence_transformer(pooling_mode="cls"),
        "bert.",
    ),
    "nomic": Case(
        _BERT | {"model_type": "nomic_bert"},
        "mean",
        _bert_files() | _sentence_transformer(pooling_mode_mean_tokens=True),
    ),
    "cross-encoder": Case(_CLASSIFIER | {"id2label": {"0": "LABEL_0"}}, "rank", _bert_files(), "bert."),
    "three labels": Case(
        _CLASSIFIER | {"id2label": {"0": "no", "1": "maybe", "2": "yes"}}, "rank", _bert_files(), "bert."
    ),
    "qwen3 with no head": Case(
        _QWEN | {"tie_word_embeddings": False},
        "last",
        _QWEN_FILES
        | {"tokenizer_config.json": _QWEN_OPTIONS | {"add_eos_token": True}}
        | _sentence_transformer(pooling_mode_lasttoken=True),
    ),
    "Qwen3-Reranker": Case(
        _QWEN | {"tie_word_embeddings": True},
        "rank",
        _QWEN_FILES | {"tokenizer_config.json": _QWEN_OPTIONS},
        "model.",
    ),
}


def write_case(folder, name, config=(), files=()):
    case = CASES[name]
    config = case.config | dict(config)
    weights = {name: _draw(name, shape) for name, shape in _shapes(config, case.prefix).items()}
    if name.startswith("old"):
        weights = {_old_name(name): values for name, values in weights.items()}
        weights["cls.predictions.bias"] = np.zeros(config["vocab_size"], np.float32)
    files = case.files | {"config.json": config} | dict(files)
    return checkpoints.write_checkpoint(folder / name, weights=weights, files=files)


@cache
def model_path(name):
    """The case as an F32 GGUF, which callers share and must not change."""
    folder = Path(tempfile.mkdtemp(prefix="ggrt-tiny-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    convert_folder(write_case(folder, name), folder / "model.gguf", TensorType.F32)
    return folder / "model.gguf"


@cache
def recorded(name):
    """transformers' result for each of TEXTS, not normalised. A reranker's is with QUERY."""
    return np.array(json.loads(RECORD.read_text())["cases"][name])


def _old_name(name):
    return name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")


def _draw(name, shape):
    generator = np.random.default_rng(zlib.crc32(name.encode()))
    is_norm = len(shape) == 1 and name.endswith("weight")
    spread = 0.2 if len(shape) == 1 else 1.4 / shape[-1] ** 0.5
    return generator.normal(is_norm, spread, shape).astype(np.float32)


def _shapes(config, prefix):
    width, inner, tokens = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    square, up, down, norm = (width, width), (inner, width), (width, inner), (width,)
    tables = {"word": tokens, "token_type": config.get("type_vocab_size", 2)}
    match config["model_type"]:
        case "bert":
            tables["position"] = config["max_position_embeddings"]
            ends, layers = {"embeddings.LayerNorm": norm, "pooler.dense": square}, "encoder.layer"
            block = {f"attention.{name}": square for name in ("self.query", "self.key", "self.value")}
            block |= {"attention.output.dense": square, "attention.output.LayerNorm": norm}
            block |= {"intermediate.dense": up, "output.dense": down, "output.LayerNorm": norm}
        case "nomic_bert":
            ends, layers = {"emb_ln": norm}, "encoder.layers"
            block = {"attn.Wqkv": (3 * width, width), "attn.out_proj": square, "norm1": norm, "norm2": norm}
            block |= {"mlp.fc11": up, "mlp.fc12": up, "mlp.fc2": down}
        case _:
            tables, ends, layers = {}, {"embed_tokens": (tokens, width), "norm": norm}, "layers"
            head = config["head_dim"]
            block = {f"self_attn.{name}_proj": (head, width) for name in "kv"}
            block |= {f"self_attn.{name}_proj": square for name in "qo"}
            block |= {f"self_attn.{name}_norm": (head,) for name in "qk"}
            block |= {"mlp.gate_proj": up, "mlp.up_proj": up, "mlp.down_proj": down}
            block |= {"input_layernorm": norm, "post_attention_layernorm": norm}
    for index in range(config["num_hidden_layers"]):
        ends |= {f"{layers}.{index}.{name}": shape for name, shape in block.items()}
    modules = {prefix + name: shape for name, shape in ends.items()}
    if "id2label" in config:
        modules["classifier"] = len(config["id2label"]), width
    shapes = {f"{prefix}embeddings.{name}_embeddings.weight": (rows, width) for name, rows in tables.items()}
    for name, shape in modules.items():
        shapes[f"{name}.weight"] = shape
        if config["model_type"] == "bert" or (tables and shape == norm):
            shapes[f"{name}.bias"] = shape[:1]
    return shapes
