"""Baichuan 1 and 2. Their code comes with each checkpoint, so config.json says little of what they do."""

from ggrt.converting import parts
from ggrt.converting.config import Config
from ggrt.converting.model import ModelSpec, WeightSpec
from ggrt.converting.rope import read_rope
from ggrt.converting.sizes import read_sizes
from ggrt.converting.transforms import UNIT_ROWS, neighbours, part

_BAICHUAN2_TOKENS = 125_696  # Baichuan 1 has 64,000


def baichuan(config: Config) -> ModelSpec:
    config.expect("hidden_act", *parts.SILU)
    sizes = read_sizes(config)
    # A runtime tells the two by their depth alone, and gives any other no positions at all.
    if sizes.blocks not in (32, 40):
        config.refuse("num_hidden_layers", "32 (Baichuan 7B, with RoPE) or 40 (13B, with ALiBi)")
    ends = parts.ends(config, sizes, always_output=True)
    if sizes.tokens >= _BAICHUAN2_TOKENS or "z_loss_weight" in config:
        ends = parts.transformed(ends, UNIT_ROWS, "output")  # Baichuan 2 does this as it runs
    shape, order = (sizes.queries, sizes.width), neighbours(sizes.head)
    block = [
        *parts.norms(sizes),
        WeightSpec("self_attn.W_pack", "attn_q", shape, (part(0, 3), order)),
        WeightSpec("self_attn.W_pack", "attn_k", shape, (part(1, 3), order)),
        WeightSpec("self_attn.W_pack", "attn_v", shape, (part(2, 3),)),
        parts.attention_output(sizes),
        *parts.gated_feed_forward(sizes),
    ]
    config.expect("num_key_value_heads", sizes.heads)
    return ModelSpec(
        "baichuan", sizes, ends, block, parts.rms_norm_keys(config, 1e-6), read_rope(config, sizes)
    )
