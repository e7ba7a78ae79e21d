"""LFM2, dense and with experts."""

from collections.abc import Callable

from ggrt.arch.mixture import SIGMOID
from ggrt.converting import parts
from ggrt.converting.config import Config
from ggrt.converting.model import Keys, ModelSpec, WeightSpec
from ggrt.converting.recurrent import Layer, convolution, kv_head_keys, read_layers, read_taps
from ggrt.converting.rope import read_rope
from ggrt.converting.sizes import Sizes, read_sizes

_MATRICES = "w1 w3 w2"


def lfm2(config: Config) -> ModelSpec:
    sizes = read_sizes(config.under({"intermediate_size": _feed_forward_width(config)}))
    dense = parts.gated_feed_forward(sizes, "feed_forward", _MATRICES)
    return _lfm2("lfm2", config, sizes, lambda index: dense, {})


def lfm2_moe(config: Config) -> ModelSpec:
    for key in ("use_expert_bias", "norm_topk_prob", "routed_scaling_factor"):
        config.expect(key, True)
    sizes, width = read_sizes(config, routed=True), config.integer("moe_intermediate_size")
    leading = config.integer("num_dense_layers", 2, least=0)
    dense = parts.gated_feed_forward(sizes, "feed_forward", _MATRICES)
    mixture = [
        *parts.router(sizes, "feed_forward.gate"),
        WeightSpec("feed_forward.expert_bias", "exp_probs_b", (sizes.experts,), suffix="bias"),
        *parts.experts(sizes, "feed_forward.experts.{expert}", _MATRICES, width),
        *parts.experts(sizes, "feed_forward.experts", "gate_up_proj down_proj", width),
    ]
    keys = {
        "expert_feed_forward_length": width,
        "leading_dense_block_count": leading,
        "expert_gating_func": SIGMOID,
    }
    return _lfm2("lfm2moe", config, sizes, lambda index: dense if index < leading else mixture, keys)


def _lfm2(
    architecture: str, config: Config, sizes: Sizes, feed_forward: Callable[[int], parts.Weights], keys: Keys
) -> ModelSpec:
    config.expect("conv_bias", False)
    config = config.under({"tie_word_embeddings": config.get("tie_embedding")})
    attending = config.array("full_attn_idxs") if "full_attn_idxs" in config else range(sizes.blocks)
    listed = ["attention" if index in attending else "conv" for index in range(sizes.blocks)]
    layers = read_layers(config, "layer_types", config.array("layer_types") or listed, sizes.blocks)
    taps, width = read_taps(config, "conv_L_cache", 3), sizes.width
    branches = {
        Layer.RECURRENT: [
            WeightSpec("conv.in_proj", "shortconv.in_proj", (3 * width, width)),
            convolution("conv.conv", "shortconv.conv", width, taps),
            WeightSpec("conv.out_proj", "shortconv.out_proj", (width, width)),
        ],
        Layer.ATTENTION: [
            *parts.attention(sizes)[:-1],
            parts.attention_output(sizes, "self_attn.out_proj"),
            *(WeightSpec(f"self_attn.{x}_layernorm", f"attn_{x}_norm", (sizes.head,)) for x in "qk"),
        ],
    }
    norms = parts.norms(sizes, attn_norm="operator_norm", ffn_norm="ffn_norm")
    embedding, last_norm, output = parts.ends(config, sizes, output_norm="embedding_norm")
    return ModelSpec(
        architecture,
        sizes,
        [embedding, last_norm._replace(name="token_embd_norm"), output],
        lambda index: [*norms, *branches[layers[index]], *feed_forward(index)],
        {
            "attention.layer_norm_rms_epsilon": config.number("norm_eps", 1e-5, most=1),
            "shortconv.l_cache": taps,
            **kv_head_keys(sizes, layers),
            **keys,
        },
        read_rope(config, sizes, base=1e6),
    )


def _feed_forward_width(config: Config) -> int:
    """Work out the width as Llama's original code does, from that of a layer with no gate."""
    width = config.integer(config.spelling("block_ff_dim", "intermediate_size"))
    if not config.flag("block_auto_adjust_ff_dim", True):
        return width
    if config.is_null("block_ffn_dim_multiplier"):
        return 2 * width // 3
    width = int(config.scale("block_ffn_dim_multiplier", 1.0) * (2 * width // 3))
    return width + -width % config.integer("block_multiple_of", 256)
