"""OLMoE, which normalises its queries and keys across all heads at once."""

from ggrt.converting import parts
from ggrt.converting.config import Config
from ggrt.converting.model import ModelSpec
from ggrt.converting.rope import read_rope
from ggrt.converting.sizes import read_sizes


def olmoe(config: Config) -> ModelSpec:
    config.expect("hidden_act", *parts.SILU)
    config.expect("norm_topk_prob", False)
    config.expect("clip_qkv")
    sizes = read_sizes(config, routed=True)
    block = [
        *parts.norms(sizes),
        *parts.attention(sizes),
        *parts.query_and_key_norms(sizes.queries, sizes.values),
        *parts.mixture(sizes),
    ]
    ends = parts.ends(config, sizes, always_output=True)
    return ModelSpec("olmoe", sizes, ends, block, parts.rms_norm_keys(config, 1e-5), read_rope(config, sizes))
