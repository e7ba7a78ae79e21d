"""Llama, and Mistral's and SmolLM3's variations on it."""

from dataclasses import replace

from ggrt.arch.smollm3 import PERIOD
from ggrt.converting import parts
from ggrt.converting.config import Config
from ggrt.converting.model import Keys, ModelSpec
from ggrt.converting.rope import original_context, read_rope, rope_settings
from ggrt.converting.sizes import Sizes, read_sizes


def llama_with(config: Config, sizes: Sizes, feed_forward: parts.Weights) -> ModelSpec:
    config.expect("hidden_act", *parts.SILU)
    return ModelSpec(
        "llama",
        sizes,
        parts.ends(config, sizes),
        [*parts.norms(sizes), *parts.attention(sizes, rotates_neighbours=True), *feed_forward],
        parts.rms_norm_keys(config, 1e-6),
        read_rope(config, sizes, ("linear", "llama3", "yarn")),
    )


def llama(config: Config) -> ModelSpec:
    sizes = read_sizes(config)
    return llama_with(config, sizes, parts.gated_feed_forward(sizes))


def mistral(config: Config) -> ModelSpec:
    model = llama(config)
    return _with(model, parts.stated_window(config, 4096, parts.listed_windows(config, model.sizes)))


def mixtral(config: Config) -> ModelSpec:
    config = config.over({"rms_norm_eps": 1e-5, "rope_theta": 1e6})
    sizes = read_sizes(config, routed=True)
    mixture = [
        *parts.router(sizes, "block_sparse_moe.gate"),
        *parts.experts(sizes, "block_sparse_moe.experts.{expert}", "w1 w3 w2"),
        *parts.mixture(sizes),
    ]
    return _with(llama_with(config, sizes, mixture), parts.stated_window(config))


def ministral3(config: Config) -> ModelSpec:
    """Read Ministral 3, whose queries are scaled up a little with each original context's worth of tokens."""
    model, rope = llama(config.over({"rms_norm_eps": 1e-5, "head_dim": 128})), rope_settings(config)
    model = _with(model, parts.stated_window(config))
    keys = {**model.keys, "rope.scaling.original_context_length": original_context(rope, model.sizes)}
    if rope.get("llama_4_scaling_beta") != 0:
        keys["attention.temperature_scale"] = rope.scale("llama_4_scaling_beta")
    return replace(model, architecture="mistral3", keys=keys)


def smollm3(config: Config) -> ModelSpec:
    model = llama(config.over({"rope_theta": 2e6, "num_key_value_heads": 4}))
    indices = range(model.sizes.blocks)
    # A GGUF has no key for which blocks lack positions.
    config.expect("no_rope_layers", [int((index + 1) % PERIOD > 0) for index in indices])
    config.expect("no_rope_layer_interval", PERIOD)
    config.expect("use_sliding_window", False)
    config.expect("layer_types", ["full_attention" for _ in indices])
    return replace(model, architecture="smollm3")


def _with(model: ModelSpec, keys: Keys) -> ModelSpec:
    return replace(model, keys={**model.keys, **keys})
