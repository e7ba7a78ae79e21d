"""Phi-3 and Phi-4, whose fused matrices stay fused."""

from ggrt.converting import parts
from ggrt.converting.config import Config
from ggrt.converting.model import ModelSpec, WeightSpec
from ggrt.converting.rope import read_rope, rope_settings
from ggrt.converting.sizes import read_sizes


def phi3(config: Config) -> ModelSpec:
    config.expect("hidden_act", *parts.SILU)
    config = config.over({"max_position_embeddings": 4096})
    rope = rope_settings(config).over({"original_max_position_embeddings": 4096})
    if rope.get("rope_type") in ("su", "yarn"):  # LongRoPE's names in the first releases
        rope = rope.under({"rope_type": "longrope"})
    sizes = read_sizes(config)
    block = [
        *parts.norms(sizes),
        WeightSpec("self_attn.qkv_proj", "attn_qkv", (sizes.fused, sizes.width)),
        parts.attention_output(sizes),
        WeightSpec("mlp.gate_up_proj", "ffn_up", (2 * sizes.feed_forward, sizes.width)),
        WeightSpec("mlp.down_proj", "ffn_down", (sizes.width, sizes.feed_forward)),
    ]
    window = parts.stated_window(config) or {"attention.sliding_window": 0}  # or one might be guessed
    return ModelSpec(
        "phi3",
        sizes,
        parts.ends(config, sizes),
        block,
        {**parts.rms_norm_keys(config, 1e-5), **window},
        read_rope(config.under({"rope_scaling": rope.values()}), sizes, ("longrope",), may_be_partial=True),
    )
