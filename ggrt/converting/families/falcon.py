"""Falcon: 7B with one key head and one norm, and 40B with groups and two. Their first name was RefinedWeb."""

from ggrt.converting import parts
from ggrt.converting.config import Config
from ggrt.converting.families import bloom
from ggrt.converting.model import ModelSpec
from ggrt.converting.rope import read_rope
from ggrt.converting.sizes import read_sizes


def falcon(config: Config) -> ModelSpec:
    config.expect("alibi", False)
    config.expect("bias", False)
    config.expect("parallel_attn", True)
    config.expect("activation", *parts.GELU)
    grouped = config.flag("new_decoder_architecture", config.get("model_type") == "RefinedWeb")
    if not grouped and config.flag("multi_query", True):
        config = config.under({"num_kv_heads": 1})
    sizes = read_sizes(config, kv_heads_key=config.spelling("num_kv_heads", "n_head_kv"), expansion=4)
    if grouped and config.integer("num_ln_in_parallel_attn", 2, most=2) == 2:
        norms = parts.norms(sizes, attn_norm="ln_mlp", attn_norm_2="ln_attn")
    else:
        norms = parts.norms(sizes, attn_norm="input_layernorm")
    return ModelSpec(
        "falcon",
        sizes,
        parts.ends(config, sizes, "word_embeddings", "ln_f", layer_norm=True),
        [*parts.biased(norms), *bloom.matrices(sizes)],
        parts.layer_norm_keys(config),
        read_rope(config, sizes),
        layers="h",
    )
