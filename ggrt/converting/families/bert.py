"""BERT, as an encoder or a cross-encoder, and Nomic's BERT."""

from ggrt.arch.pooling import Pooling
from ggrt.converting import parts
from ggrt.converting.config import Config
from ggrt.converting.model import Keys, ModelSpec, WeightSpec
from ggrt.converting.rope import read_rope
from ggrt.converting.sizes import Sizes, read_sizes

MAX_LABELS = 4096

_POOLER = "pooler.dense.weight", "pooler.dense.bias"
# Each has its name in Nomic's own code, and in transformers'.
_NOMIC_SETTINGS = {"rope_theta": "rotary_emb_base", "layer_norm_eps": "layer_norm_epsilon"}


def bert(config: Config) -> ModelSpec:
    config.expect("position_embedding_type", "absolute")
    config.expect("is_decoder", False)
    config.expect("hidden_act", *parts.GELU)
    sizes = read_sizes(config.over({"max_position_embeddings": 512}))
    square = sizes.width, sizes.width
    ends = [
        *_embeddings(config, sizes, "embeddings.LayerNorm"),
        WeightSpec("embeddings.position_embeddings", "position_embd", (sizes.context, sizes.width)),
    ]
    block = [
        *(
            WeightSpec(f"attention.self.{name}", f"attn_{name[0]}", square)
            for name in ("query", "key", "value")
        ),
        parts.attention_output(sizes, "attention.output.dense"),
        *parts.feed_forward(sizes, "intermediate.dense", "output.dense"),
        *parts.norms(
            sizes, attn_output_norm="attention.output.LayerNorm", layer_output_norm="output.LayerNorm"
        ),
    ]
    exact = config.text("hidden_act", "gelu") == "gelu"
    keys = {**_keys(config), "hidden_activation": "gelu" if exact else "gelu_pytorch_tanh"}
    if "BertForSequenceClassification" in config.array("architectures"):
        labels = _labels(config)
        ends += [
            WeightSpec("pooler.dense", "cls", square, biased=True),
            WeightSpec("classifier", "cls.output", (len(labels), sizes.width), biased=True),
        ]
        keys |= {"pooling_type": Pooling.RANK.value, "classifier.output_labels": labels}
    return ModelSpec(
        "bert",
        sizes,
        ends,
        parts.biased(block),
        keys,
        layers="encoder.layer",
        ignored=_POOLER,
        shared_keys=_type_count(config),
    )


def nomic_bert(config: Config) -> ModelSpec:
    for key in ("causal", "prenorm", "parallel_block", "use_rms_norm", "rotary_emb_interleaved"):
        config.expect(key, False)
    config.expect("moe_every_n_layers", 0)
    config.expect("rotary_emb_fraction", 1)
    config.expect("rotary_emb_scale_base")
    config.expect("activation_function", "swiglu")
    config.expect("hidden_act", *parts.SILU)
    config = config.over({ours: config.get(theirs) for ours, theirs in _NOMIC_SETTINGS.items()})
    # Past the positions that it was trained on, the original scales RoPE for each text, as no GGUF can.
    sizes = read_sizes(config)
    sizes = sizes._replace(context=min(sizes.context, config.integer("max_trained_positions", 2048)))
    block = [
        WeightSpec("attn.Wqkv", "attn_qkv", (sizes.fused, sizes.width)),
        parts.attention_output(sizes, "attn.out_proj"),
        *parts.gated_feed_forward(sizes, matrices="fc12 fc11 fc2"),
        *parts.biased(parts.norms(sizes, attn_output_norm="norm1", layer_output_norm="norm2")),
    ]
    return ModelSpec(
        "nomic-bert",
        sizes,
        _embeddings(config, sizes, "emb_ln"),
        block,
        _keys(config),
        read_rope(config, sizes, base=1000.0),
        layers="encoder.layers",
        ignored=_POOLER,
        shared_keys=_type_count(config),
    )


def _embeddings(config: Config, sizes: Sizes, norm: str) -> parts.Weights:
    (types,) = _type_count(config).values()
    return [
        WeightSpec("embeddings.word_embeddings", "token_embd", (sizes.tokens, sizes.width)),
        WeightSpec("embeddings.token_type_embeddings", "token_types", (types, sizes.width)),
        WeightSpec(norm, "token_embd_norm", (sizes.width,), biased=True),
    ]


def _type_count(config: Config) -> dict[str, int]:
    return {"tokenizer.ggml.token_type_count": config.integer("type_vocab_size", 2)}


def _keys(config: Config) -> Keys:
    epsilon = config.number("layer_norm_eps", 1e-12, most=1)
    return {"attention.layer_norm_epsilon": epsilon, "attention.causal": False}


def _labels(config: Config) -> list[str]:
    names = config.section("id2label")
    count = len(names) or config.integer("num_labels", 2, most=MAX_LABELS)
    return [names.text(str(index), f"LABEL_{index}") for index in range(count)]
