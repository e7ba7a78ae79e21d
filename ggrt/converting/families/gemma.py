"""Gemma 2, and the text model of Gemma 3."""

import math
from dataclasses import replace

from ggrt.converting import parts
from ggrt.converting.config import Config
from ggrt.converting.model import Keys, ModelSpec, RopeSpec
from ggrt.converting.rope import read_base, read_rope
from ggrt.converting.sizes import Sizes, read_sizes
from ggrt.converting.transforms import PLUS_ONE, scaled

# Google's multimodal checkpoints leave out whatever equals these defaults of transformers.
_USUAL = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
}
_SOFTCAPS = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}


def gemma2(config: Config) -> ModelSpec:
    if uncapped := next((key for key in _SOFTCAPS if config.is_null(key)), None):
        raise config.unsupported(f"a Gemma 2 without {uncapped!r}")
    config.expect("tie_word_embeddings", True)
    config = config.over(_USUAL | {"vocab_size": 256_000, "max_position_embeddings": 8192})
    sizes = read_sizes(config)
    keys = {
        **parts.window_keys(config, sizes, period=2, usual=4096),
        **{key: config.scale(key, usual) for key, usual in _SOFTCAPS.items()},
    }
    model = _gemma("gemma2", config, sizes, [], keys, read_rope(config, sizes))
    # The architecture is always tied, and has no place for the copy that some checkpoints store.
    ends = [weight for weight in model.ends if weight.name != "output"]
    model = replace(model, ends=ends, ignored=["lm_head.weight"])
    return _with_query_scale(model, config, "attn_q", blocks_of_27b=46)


def gemma3(config: Config) -> ModelSpec:
    config.expect("attn_logit_softcapping")
    config = config.over(_USUAL | {"vocab_size": 262_208, "max_position_embeddings": 131_072})
    sizes = read_sizes(config)
    by_kind = config.section("rope_parameters")
    local = by_kind.section("sliding_attention").over({"rope_theta": config.get("rope_local_base_freq")})
    local.expect("rope_type", "default")
    keys = {
        **parts.window_keys(config, sizes, period=6, usual=4096),
        "rope.freq_base_swa": read_base(local, 10000.0),
    }
    if "final_logit_softcapping" in config:
        keys["final_logit_softcapping"] = config.scale("final_logit_softcapping")
    full = config.under({"rope_parameters": by_kind.get("full_attention")})
    norms = parts.query_and_key_norms(sizes.head, sizes.head)
    model = _gemma("gemma3", config, sizes, norms, keys, read_rope(full, sizes, ("linear",), base=1e6))
    return _with_query_scale(model, config, "attn_q_norm", blocks_of_27b=62)


def _gemma(
    architecture: str, config: Config, sizes: Sizes, head_norms: parts.Weights, keys: Keys, rope: RopeSpec
) -> ModelSpec:
    config.expect("hidden_activation", *parts.GELU)
    config.expect("use_bidirectional_attention", False)
    block = [
        *parts.sandwich_norms(sizes),
        *parts.attention(sizes),
        *head_norms,
        *parts.gated_feed_forward(sizes),
    ]
    # A checkpoint's norms hold their distance from 1.
    ends, block = (parts.transformed(group, PLUS_ONE, "norm") for group in (parts.ends(config, sizes), block))
    return ModelSpec(architecture, sizes, ends, block, {**parts.rms_norm_keys(config, 1e-6), **keys}, rope)


def _with_query_scale(model: ModelSpec, config: Config, name: str, blocks_of_27b: int) -> ModelSpec:
    """Scale the weight `name` to make up for a wrong guess at the attention scale, which no key holds."""
    sizes = model.sizes
    guess = sizes.width // sizes.heads if sizes.blocks == blocks_of_27b else sizes.head
    factor = math.sqrt(guess / config.number("query_pre_attn_scalar"))
    assert not callable(model.block)
    return (
        model if factor == 1 else replace(model, block=parts.transformed(model.block, scaled(factor), name))
    )
