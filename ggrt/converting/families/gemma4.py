"""The text model of Gemma 4."""

import numpy as np

from ggrt.converting import parts
from ggrt.converting.config import Config
from ggrt.converting.model import Keys, ModelSpec, RopeSpec, WeightSpec
from ggrt.converting.rope import read_base
from ggrt.converting.sizes import Sizes, read_sizes

# Checkpoints may leave out whatever equals these defaults of transformers.
_USUAL = {
    "vocab_size": 262_144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
}
_UNROTATED = 1e30  # a divisor that stops a pair from turning


def gemma4_unified(config: Config) -> ModelSpec:
    usual = {"max_position_embeddings": 262_144, "sliding_window": 1024, "hidden_size_per_layer_input": 0}
    return gemma4(config.over(usual))


def gemma4(config: Config) -> ModelSpec:
    config = config.over(_USUAL).under({"num_experts_per_tok": config.get("top_k_experts")})
    config.expect("hidden_activation", *parts.GELU)
    config.expect("use_bidirectional_attention", "vision")  # which leaves text causal
    local = read_sizes(config, routed=config.flag("enable_moe_block", False))
    windowed = parts.listed_windows(config, local) or [(index + 1) % 6 > 0 for index in range(local.blocks)]
    windowed[-1] = False
    full = _full_sizes(config, local, windowed)
    own_caches = local.blocks - config.integer("num_kv_shared_layers", 0, least=0, most=local.blocks - 1)
    if not set(windowed) <= set(windowed[:own_caches]):
        config.refuse("num_kv_shared_layers", "few enough to leave a cache with a window and one without")
    widening = 2 if config.flag("use_double_wide_mlp", False) else 1
    by_block = [
        (local if flag else full)._replace(
            feed_forward=local.feed_forward * (widening if index >= own_caches else 1)
        )
        for index, flag in enumerate(windowed)
    ]
    own_width = config.integer("hidden_size_per_layer_input", least=0)
    width_key = config.spelling("expert_intermediate_size", "moe_intermediate_size")
    expert_width = config.integer(width_key) if local.experts else 0

    def block(index: int) -> parts.Weights:
        sizes = by_block[index]
        lacking = ["attn_v"] if config.flag("attention_k_eq_v", False) and not windowed[index] else []
        lacking += ["attn_k", "attn_v", "attn_k_norm"] if index >= own_caches else []
        attention = [*parts.attention(sizes), *parts.query_and_key_norms(sizes.head, sizes.head)]
        return [
            *parts.sandwich_norms(sizes),
            *(weight for weight in attention if weight.name not in lacking),
            *parts.gated_feed_forward(sizes),
            *(_mixture(sizes, expert_width) if sizes.experts else []),
            *(_own_embedding(sizes, own_width) if own_width else []),
            WeightSpec("layer_scalar", "layer_output_scale", (1,)),
        ]

    keys = {
        **parts.rms_norm_keys(config, 1e-6),
        **_listed("feed_forward_length", [sizes.feed_forward for sizes in by_block]),
        **_listed("attention.head_count_kv", [sizes.kv_heads for sizes in by_block]),
        **dict.fromkeys(("attention.key_length_swa", "attention.value_length_swa"), local.head),
        "attention.sliding_window": config.integer("sliding_window"),
        "attention.sliding_window_pattern": windowed,
        "attention.shared_kv_layers": local.blocks - own_caches,
        "embedding_length_per_layer_input": own_width,
        **({"expert_feed_forward_length": expert_width} if expert_width else {}),
        **{key: config.scale(key) for key in ["final_logit_softcapping"] if key in config},
    }
    # Released checkpoints have keys and values in the blocks that share a cache, and never use them.
    spare = [
        f"layers.{index}.self_attn.{name}."
        for index in range(own_caches, local.blocks)
        for name in ("k_proj", "v_proj", "k_norm")
    ]
    ends = [*parts.ends(config, local), *(_embeddings_of_blocks(local, own_width) if own_width else [])]
    return ModelSpec("gemma4", full, ends, block, keys, _rope(config, local, full), ignored=spare)


def _full_sizes(config: Config, local: Sizes, windowed: list[bool]) -> Sizes:
    """Read the sizes of the blocks with no window, which transformers now lists block by block."""
    own_heads = config.get("num_global_key_value_heads") if config.flag("attention_k_eq_v", False) else None
    changes = {"head_dim": config.get("global_head_dim") or 512, "num_key_value_heads": own_heads}
    if "per_layer_config" in config:
        listed = config.section("per_layer_config")
        found = {key.lstrip("0") or "0": listed.section(key).values() for key in listed}
        changes = found.get(str(local.blocks - 1), {})
        alike = {str(index): changes for index, flag in enumerate(windowed) if changes and not flag}
        if found != alike or changes.keys() - {"head_dim", "num_key_value_heads"}:
            raise config.unsupported(
                "a Gemma 4 whose blocks differ in more than the heads of those with no window"
            )
    return read_sizes(config.under(changes), routed=bool(local.experts))


def _rope(config: Config, local: Sizes, full: Sizes) -> RopeSpec:
    """Read both kinds of RoPE. Without a window, a head's slower pairs do not turn at all."""
    by_kind = config.section("rope_parameters")
    near = by_kind.section("sliding_attention")
    far = by_kind.section("full_attention") or Config(config.path, {"partial_rotary_factor": 0.25})
    near.expect("rope_type", "default")
    near.expect("partial_rotary_factor", 1)
    far.expect("rope_type", "proportional")
    if local.head % 2 or full.head % 2:
        config.refuse("head_dim", "even, in the blocks with a window and in those without")
    turning = np.arange(full.head // 2) < far.number("partial_rotary_factor", 1.0, most=1) * full.head // 2
    keys = {
        "rope.dimension_count": full.head,
        "rope.freq_base": read_base(far, 1e6),
        "rope.dimension_count_swa": local.head,
        "rope.freq_base_swa": read_base(near, 1e4),
    }
    divisors = np.where(turning, far.scale("factor", 1.0), _UNROTATED)
    return RopeSpec(keys, {"rope_freqs": divisors.astype(np.float32)})


def _listed(key: str, sizes: list[int]) -> Keys:
    return {key: sizes if len(set(sizes)) > 1 else sizes[0]}


def _mixture(sizes: Sizes, width: int) -> parts.Weights:
    return [
        *parts.norms(
            sizes,
            pre_ffw_norm_2="pre_feedforward_layernorm_2",
            post_ffw_norm_1="post_feedforward_layernorm_1",
            post_ffw_norm_2="post_feedforward_layernorm_2",
        ),
        *parts.router(sizes, "router.proj"),
        WeightSpec("router.scale", "ffn_gate_inp", (sizes.width,), suffix="scale"),
        *parts.experts(sizes, "experts", "gate_up_proj down_proj", width),
        WeightSpec("router.per_expert_scale", "ffn_down_exps", (sizes.experts,), suffix="scale"),
    ]


def _embeddings_of_blocks(sizes: Sizes, width: int) -> parts.Weights:
    return [
        WeightSpec("embed_tokens_per_layer", "per_layer_token_embd", (sizes.tokens, sizes.blocks * width)),
        WeightSpec("per_layer_model_projection", "per_layer_model_proj", (sizes.blocks * width, sizes.width)),
        WeightSpec("per_layer_projection_norm", "per_layer_proj_norm", (width,)),
    ]


def _own_embedding(sizes: Sizes, width: int) -> parts.Weights:
    return [
        WeightSpec("per_layer_input_gate", "inp_gate", (width, sizes.width)),
        WeightSpec("per_layer_projection", "proj", (sizes.width, width)),
        *parts.norms(sizes, post_norm="post_per_layer_input_norm"),
    ]
