"""GPT-2, whose matrices are stored with a row for each input."""

from ggrt.converting import parts
from ggrt.converting.config import Config
from ggrt.converting.model import ModelSpec, WeightSpec
from ggrt.converting.sizes import read_sizes
from ggrt.converting.transforms import TRANSPOSED


def gpt2(config: Config) -> ModelSpec:
    config.expect("activation_function", *parts.GELU)
    config.expect("scale_attn_weights", True)
    config.expect("scale_attn_by_inverse_layer_idx", False)
    sizes = read_sizes(config.over({"max_position_embeddings": 1024}), expansion=4)
    ends = [
        *parts.ends(config, sizes, "wte", "ln_f", layer_norm=True),
        WeightSpec("wpe", "position_embd", (sizes.context, sizes.width)),
    ]
    matrices = [
        WeightSpec("attn.c_attn", "attn_qkv", (sizes.fused, sizes.width)),
        parts.attention_output(sizes, "attn.c_proj"),
        *parts.feed_forward(sizes, "mlp.c_fc", "mlp.c_proj"),
    ]
    block = [*parts.norms(sizes, attn_norm="ln_1", ffn_norm="ln_2"), *parts.transformed(matrices, TRANSPOSED)]
    return ModelSpec("gpt2", sizes, ends, parts.biased(block), parts.layer_norm_keys(config), layers="h")
