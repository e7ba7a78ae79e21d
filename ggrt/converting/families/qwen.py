"""Qwen 2 and 3, dense and with experts."""

from ggrt.converting import parts
from ggrt.converting.config import Config
from ggrt.converting.model import Keys, ModelSpec, WeightSpec
from ggrt.converting.rope import read_rope
from ggrt.converting.sizes import Sizes, read_sizes


def qwen2(config: Config) -> ModelSpec:
    sizes = read_sizes(config)
    return _qwen("qwen2", config, sizes, parts.gated_feed_forward(sizes), {})


def qwen3(config: Config) -> ModelSpec:
    sizes = read_sizes(config.over({"head_dim": 128}))
    weights = [*parts.query_and_key_norms(sizes.head, sizes.head), *parts.gated_feed_forward(sizes)]
    return _qwen("qwen3", config, sizes, weights, {})


def qwen2_moe(config: Config) -> ModelSpec:
    sizes, width = read_sizes(config, routed=True), expert_width(config, renormalised=False)
    return _qwen("qwen2moe", config, sizes, *with_shared_expert(config, sizes, width))


def qwen3_moe(config: Config) -> ModelSpec:
    sizes, width = read_sizes(config, routed=True), expert_width(config, renormalised=True)
    weights = [*parts.query_and_key_norms(sizes.head, sizes.head), *parts.mixture(sizes, width)]
    return _qwen("qwen3moe", config, sizes, weights, {"expert_feed_forward_length": width})


def with_shared_expert(config: Config, sizes: Sizes, width: int) -> tuple[parts.Weights, Keys]:
    """List the weights and keys of experts of this width, and of a shared one behind a gate."""
    shared = config.integer("shared_expert_intermediate_size")
    weights = [
        *parts.mixture(sizes, width),
        WeightSpec("mlp.shared_expert_gate", "ffn_gate_inp_shexp", (1, sizes.width)),
        *parts.gated_feed_forward(sizes, "mlp.shared_expert", suffix="_shexp", width=shared),
    ]
    return weights, {"expert_feed_forward_length": width, "expert_shared_feed_forward_length": shared}


def expert_width(config: Config, *, renormalised: bool) -> int:
    """Read an expert's width. Refuse dense blocks, or experts weighted unlike the GGUF architecture's."""
    config.over({"norm_topk_prob": False}).expect("norm_topk_prob", renormalised)
    config.expect("decoder_sparse_step", 1)
    config.expect("mlp_only_layers", [])
    return config.integer("moe_intermediate_size")


def _qwen(architecture: str, config: Config, sizes: Sizes, weights: parts.Weights, keys: Keys) -> ModelSpec:
    config.expect("hidden_act", *parts.SILU)
    return ModelSpec(
        architecture,
        sizes,
        parts.ends(config, sizes, always_output=architecture == "qwen2moe"),
        [*parts.norms(sizes), *parts.attention(sizes), *weights],
        {**parts.rms_norm_keys(config, 1e-6), **keys, **_window_keys(architecture, config, sizes)},
        read_rope(config, sizes),
    )


def _window_keys(architecture: str, config: Config, sizes: Sizes) -> Keys:
    """Return the keys of the sliding window. Each architecture picks its blocks in a way of its own."""
    if not config.flag("use_sliding_window", False):
        return {}
    blocks, limit = range(sizes.blocks), config.integer("max_window_layers", 28, least=0)
    listed = parts.listed_windows(config, sizes)
    if architecture == "qwen3moe":
        windowed = [True for _ in blocks]
    elif architecture == "qwen2moe":
        windowed = listed or [index < limit and index % 2 == 0 for index in blocks]
    else:
        windowed = listed or [index >= limit for index in blocks]
    return parts.stated_window(config, 4096, windowed)
