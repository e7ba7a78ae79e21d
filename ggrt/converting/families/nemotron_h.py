"""Nemotron-H, dense and with experts."""

from ggrt.arch.hyperparameters import MAX_BLOCKS
from ggrt.converting import parts
from ggrt.converting.config import Config
from ggrt.converting.model import Keys, ModelSpec, WeightSpec
from ggrt.converting.recurrent import Layer, ScanSizes, kv_head_keys, mamba2, read_layers
from ggrt.converting.sizes import Sizes, read_sizes

_SCAN = {"mamba_num_heads": 128, "n_groups": 8, "ssm_state_size": 128, "mamba_head_dim": 64, "conv_kernel": 4}


def nemotron_h(config: Config) -> ModelSpec:
    config.expect("mlp_hidden_act", "relu2")
    config.expect("mamba_hidden_act", *parts.SILU)
    config = config.under(
        {"n_groups": config.get("mamba_n_groups"), "conv_kernel": config.get("mamba_d_conv")}
    )
    layers = _layers(config)
    routed, scan = Layer.EXPERTS in layers, ScanSizes.read(config, _SCAN)
    named = {"num_hidden_layers": len(layers), "num_experts": config.get("n_routed_experts")}
    named["intermediate_size"] = config.get("moe_intermediate_size") if routed else None
    head = config.get("attention_head_dim") or 128
    sizes = read_sizes(config.over({"head_dim": head}).under(named), routed=routed)
    mixture, keys = _mixture(config, sizes) if routed else ([], {})
    branches = {
        Layer.RECURRENT: mamba2(config, "mixer", scan, sizes.width),
        Layer.ATTENTION: [
            weight._replace(source=weight.source.replace("self_attn", "mixer"))
            for weight in parts.attention(sizes)
        ],
        Layer.DENSE: parts.feed_forward(sizes, "mixer.up_proj", "mixer.down_proj"),
        Layer.EXPERTS: mixture,
    }
    epsilon = config.number("layer_norm_epsilon", 1e-5, most=1)
    return ModelSpec(
        "nemotron_h_moe" if routed else "nemotron_h",
        sizes,
        parts.ends(config, sizes, "embeddings", "norm_f"),
        lambda index: [*parts.norms(sizes, attn_norm="norm"), *branches[layers[index]]],
        {
            "attention.layer_norm_rms_epsilon": epsilon,
            "attention.layer_norm_epsilon": epsilon,
            "feed_forward_length": [
                sizes.feed_forward * (kind in (Layer.DENSE, Layer.EXPERTS)) for kind in layers
            ],
            **kv_head_keys(sizes, layers),
            **scan.keys(),
            **keys,
        },
    )


def _layers(config: Config) -> list[Layer]:
    key = config.spelling("layers_block_type", "layer_types", "hybrid_override_pattern")
    names = config.text(key) if key == "hybrid_override_pattern" else config.array(key)
    layers = read_layers(config, key, names, min(len(names), MAX_BLOCKS), (Layer.DENSE, Layer.EXPERTS))
    if Layer.DENSE in layers and Layer.EXPERTS in layers:
        raise config.unsupported("a model of this family that has both dense blocks and experts")
    return layers


def _mixture(config: Config, sizes: Sizes) -> tuple[parts.Weights, Keys]:
    config.expect("n_group", 1)
    shared, latent = (
        config.integer("moe_shared_expert_intermediate_size"),
        config.integer("moe_latent_size", 0, least=0),
    )

    def matrices(source: str, suffix: str, inner: int, outer: int, experts: int = 0) -> parts.Weights:
        shapes = {"up": (inner, outer), "down": (outer, inner)}
        return [
            WeightSpec(f"mixer.{source}.{name}_proj", f"ffn_{name}_{suffix}", shape, experts=experts)
            for name, shape in shapes.items()
        ]

    weights = [
        *parts.router(sizes, "mixer.gate"),
        WeightSpec("mixer.gate.e_score_correction_bias", "exp_probs_b", (sizes.experts,), suffix="bias"),
        *matrices("shared_experts", "shexp", shared, sizes.width),
    ]
    for source in ("experts.{expert}", "experts"):
        weights += matrices(source, "exps", sizes.feed_forward, latent or sizes.width, sizes.experts)
    if latent:
        weights.append(WeightSpec("mixer.fc1_latent_proj", "ffn_latent_down", (latent, sizes.width)))
        weights.append(WeightSpec("mixer.fc2_latent_proj", "ffn_latent_up", (sizes.width, latent)))
    return weights, {
        "expert_feed_forward_length": sizes.feed_forward,
        "expert_shared_feed_forward_length": shared,
        "expert_weights_norm": config.flag("norm_topk_prob", True),
        "expert_weights_scale": config.scale("routed_scaling_factor", 1.0),
        **({"moe_latent_size": latent} if latent else {}),
    }
