"""BLOOM."""

from ggrt.converting import parts
from ggrt.converting.config import Config
from ggrt.converting.model import ModelSpec, WeightSpec
from ggrt.converting.sizes import Sizes, read_sizes
from ggrt.converting.transforms import ungrouped


def bloom(config: Config) -> ModelSpec:
    config.expect("apply_residual_connection_post_layernorm", False)
    sizes = read_sizes(config, expansion=4)
    ends = [
        *parts.ends(config, sizes, "word_embeddings", "ln_f", layer_norm=True),
        *parts.biased(parts.norms(sizes, token_embd_norm="word_embeddings_layernorm")),
    ]
    block = parts.biased([*parts.norms(sizes), *matrices(sizes)])
    return ModelSpec("bloom", sizes, ends, block, parts.layer_norm_keys(config), layers="h")


def matrices(sizes: Sizes) -> parts.Weights:
    """List the matrices of a block, which Falcon names in the same way."""
    order = (ungrouped(sizes.kv_heads, sizes.head),)
    return [
        WeightSpec("self_attention.query_key_value", "attn_qkv", (sizes.fused, sizes.width), order),
        parts.attention_output(sizes, "self_attention.dense"),
        *parts.feed_forward(sizes, "mlp.dense_h_to_4h", "mlp.dense_4h_to_h"),
    ]
