"""gpt-oss, with its experts as floats or as they were released, in MXFP4."""

from ggrt.converting import parts
from ggrt.converting.config import Config
from ggrt.converting.model import ModelSpec, WeightSpec
from ggrt.converting.rope import read_rope, rope_settings
from ggrt.converting.sizes import Sizes, read_sizes
from ggrt.converting.transforms import TRANSPOSED, part

_USUAL = {
    "head_dim": 64,
    "max_position_embeddings": 131_072,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 32.0,
        "original_max_position_embeddings": 4096,
        "truncate": False,
    },
}


def gpt_oss(config: Config) -> ModelSpec:
    config.expect("swiglu_limit", 7)
    config.expect("swiglu_alpha", 1.702)
    config.expect("attention_bias", True)
    config = config.over(_USUAL)
    sizes = read_sizes(config, routed=True)
    block = [
        *parts.norms(sizes, attn_norm="input_layernorm", post_attention_norm="post_attention_layernorm"),
        WeightSpec("self_attn.sinks", "attn_sinks", (sizes.heads,)),
        *parts.biased([*parts.attention(sizes), *parts.router(sizes, "mlp.router"), *_experts(sizes)]),
    ]
    keys = {
        **parts.rms_norm_keys(config, 1e-5),
        **parts.window_keys(config, sizes, period=2, usual=128),
        "expert_feed_forward_length": sizes.feed_forward,
        "rope.scaling.yarn_truncate": rope_settings(config).flag("truncate", True),
    }
    ends = parts.ends(config, sizes, always_output=True)
    return ModelSpec("gpt-oss", sizes, ends, block, keys, read_rope(config, sizes, base=150_000.0))


def _experts(sizes: Sizes) -> parts.Weights:
    gate, up, down = parts.experts(sizes, "mlp.experts", "gate_up_proj down_proj")
    gate = gate._replace(transforms=(part(0, 2, alternating=True),))
    up = up._replace(transforms=(part(1, 2, alternating=True),))
    # Floats are stored with a row for each input, and MXFP4 with a row for each output.
    return [
        *(weight._replace(transforms=(TRANSPOSED, *weight.transforms)) for weight in (gate, up, down)),
        *(weight._replace(mxfp4=True) for weight in (gate, up, down)),
    ]
