"""DeepSeek V2 and V3, and GLM's models that took their experts, with or without their latent attention."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ggrt.arch.hyperparameters import MAX_BLOCKS, MAX_HEAD_SIZE
from ggrt.arch.mixture import SIGMOID, SOFTMAX
from ggrt.converting import parts
from ggrt.converting.config import Config
from ggrt.converting.model import Keys, ModelSpec, MtpSpec, RopeSpec, WeightSpec
from ggrt.converting.rope import read_rope, rope_settings, yarn_magnitude
from ggrt.converting.sizes import Sizes, read_sizes
from ggrt.converting.transforms import Array, Transform, neighbours, taken_rows

_GLM = {"rms_norm_eps": 1e-5, "first_k_dense_replace": 1, "n_shared_experts": 1, "norm_topk_prob": True}


def deepseek_v2(config: Config) -> ModelSpec:
    config.expect("norm_topk_prob", False)
    config.expect("topk_method", "greedy", "group_limited_greedy")
    grouped = config.get("topk_method") == "group_limited_greedy"
    return _latent(config.over({"n_shared_experts": 2}).under({"n_group": None if grouped else 1}), SOFTMAX)


def deepseek_v3(config: Config) -> ModelSpec:
    usual = {"n_shared_experts": 1, "first_k_dense_replace": 3, "n_group": 8, "topk_group": 4}
    return _latent(config.over(usual | {"norm_topk_prob": True, "routed_scaling_factor": 2.5}), SIGMOID)


def glm4_moe_lite(config: Config) -> ModelSpec:
    kinds = config.array("mlp_layer_types") or ["dense"]
    if "dense" in kinds[kinds.count("dense") :]:
        raise config.unsupported("a model of this family with a dense block after one with experts")
    config = config.under({"first_k_dense_replace": kinds.count("dense")})
    return _latent(config.over(_GLM | {"routed_scaling_factor": 1.8}), SIGMOID)


def glm4_moe(config: Config) -> ModelSpec:
    config = config.over(_GLM | {"partial_rotary_factor": 0.5})
    sizes = _sizes(config)
    block = [
        *parts.norms(sizes, attn_norm="input_layernorm", post_attention_norm="post_attention_layernorm"),
        *parts.attention(sizes),
        *(parts.query_and_key_norms(sizes.head, sizes.head) if config.flag("use_qk_norm", False) else []),
    ]
    rope = read_rope(config, sizes, may_be_partial=True)
    model, table = _model("glm4moe", config, sizes, block, {}, rope, SIGMOID), (sizes.tokens, sizes.width)
    mtp = [
        *parts.mtp_ends(sizes, "eh_proj", "enorm", "hnorm", "shared_head.norm"),
        WeightSpec("embed_tokens", "nextn.embed_tokens", table, optional=True),
        WeightSpec("shared_head.head", "nextn.shared_head_head", table, optional=True),
        *model.block_at(sizes.blocks),
    ]
    return replace(model, mtp=MtpSpec(parts.under(f"layers.{sizes.blocks}", mtp), {}))


def _sizes(config: Config, **changes: int) -> Sizes:
    experts = config.integer(config.spelling("num_local_experts", "n_routed_experts"))
    return read_sizes(
        config.under({"num_local_experts": experts, "num_experts": experts, **changes}), routed=True
    )


def _latent(config: Config, scoring: int) -> ModelSpec:
    rotated = config.integer("qk_rope_head_dim", most=MAX_HEAD_SIZE - 1)
    plain, latent = (
        config.integer(key, most=MAX_HEAD_SIZE - rotated) for key in ("qk_nope_head_dim", "kv_lora_rank")
    )
    value = config.integer("v_head_dim", most=MAX_HEAD_SIZE)
    rank = 0 if config.is_null("q_lora_rank") else config.integer("q_lora_rank")
    sizes = _sizes(config, head_dim=rotated, num_key_value_heads=1)
    heads, width, rope = sizes.heads, sizes.width, _rope(config, sizes)

    def rotating(source: str, name: str, count: int, before: int, columns: int) -> WeightSpec:
        """Describe a matrix that makes `count` heads, each of which ends in rotated numbers."""
        rows = np.arange(count * (before + rotated)).reshape(count, -1)
        rows[:, before:] = neighbours(rotated).apply(rows[:, before:].ravel()).reshape(count, -1)
        order = () if config.flag("rope_interleave", True) else (taken_rows(rows.ravel(), rows.size),)
        return WeightSpec(f"self_attn.{source}", name, (rows.size, columns), order)

    def by_head(name: str, shape: tuple[int, int], take: Callable[[Array], Array]) -> WeightSpec:
        """Describe a part of the one matrix that makes each head's key and then its value."""
        stored = heads * (plain + value), latent
        cut = Transform(lambda both: take(both.reshape(heads, -1, latent)), lambda _: stored)
        return WeightSpec("self_attn.kv_b_proj", name, (heads, *shape), (cut,))

    narrowing = [
        WeightSpec("self_attn.q_a_proj", "attn_q_a", (rank, width)),
        WeightSpec("self_attn.q_a_layernorm", "attn_q_a_norm", (rank,)),
        rotating("q_b_proj", "attn_q_b", heads, plain, rank),
    ]
    block = [
        *parts.norms(sizes),
        *(narrowing if rank else [rotating("q_proj", "attn_q", heads, plain, width)]),
        rotating("kv_a_proj_with_mqa", "attn_kv_a_mqa", 1, latent, width),
        WeightSpec("self_attn.kv_a_layernorm", "attn_kv_a_norm", (latent,)),
        by_head("attn_k_b", (latent, plain), lambda both: both[:, :plain].swapaxes(1, 2)),
        by_head("attn_v_b", (value, latent), lambda both: both[:, plain:]),
        parts.attention_output(sizes._replace(head=value)),
    ]
    keys = {
        "attention.q_lora_rank": rank,
        "attention.kv_lora_rank": latent,
        "attention.key_length": latent + rotated,
        "attention.value_length": latent,
        "attention.key_length_mla": plain + rotated,
        "attention.value_length_mla": value,
    }
    return _model("deepseek2", config, sizes, block, keys, rope, scoring)


def _rope(config: Config, sizes: Sizes) -> RopeSpec:
    """Read RoPE. With `mscale_all_dim`, YaRN scales whole scores, and a runtime adds no magnitude unasked."""
    rope, settings = read_rope(config, sizes, ("yarn",)), rope_settings(config)
    if not (settings.get("mscale_all_dim") and "rope.scaling.type" in rope.keys):
        return rope
    keys = {key: value for key, value in rope.keys.items() if key != "rope.scaling.attn_factor"}
    keys["rope.scaling.yarn_log_multiplier"] = settings.scale("mscale_all_dim") / 10
    if (magnitude := yarn_magnitude(settings, sizes)) != 1:
        keys["rope.scaling.attn_factor"] = magnitude
    return rope._replace(keys=keys)


def _model(
    architecture: str,
    config: Config,
    sizes: Sizes,
    block: parts.Weights,
    keys: Keys,
    rope: RopeSpec,
    scoring: int,
) -> ModelSpec:
    """Add the feed-forward layers to the rest of each `block`."""
    config.expect("hidden_act", *parts.SILU)
    config.expect("moe_layer_freq", 1)
    config.expect("scoring_func", "sigmoid" if scoring == SIGMOID else "softmax")
    width, shared = config.integer("moe_intermediate_size"), config.integer("n_shared_experts")
    leading = config.integer("first_k_dense_replace", 0, least=0, most=MAX_BLOCKS)
    bias = WeightSpec("mlp.gate.e_score_correction_bias", "exp_probs_b", (sizes.experts,), suffix="bias")
    dense = parts.gated_feed_forward(sizes)
    routed = [
        *parts.mixture(sizes, width),
        *([bias] if scoring == SIGMOID else []),
        *parts.gated_feed_forward(sizes, "mlp.shared_experts", suffix="_shexp", width=shared * width),
    ]
    keys = {
        **keys,
        **parts.rms_norm_keys(config, 1e-6),
        **_group_keys(config, sizes),
        "leading_dense_block_count": leading,
        "expert_feed_forward_length": width,
        "expert_shared_count": shared,
        "expert_gating_func": scoring,
        "expert_weights_norm": config.flag("norm_topk_prob", False),
        "expert_weights_scale": config.scale("routed_scaling_factor", 1.0),
    }
    drafting = config.integer(
        config.spelling("num_mtp_layers", "num_nextn_predict_layers"), 0, least=0, most=MAX_BLOCKS
    )
    return ModelSpec(
        architecture,
        sizes,
        parts.ends(config.over({"tie_word_embeddings": False}), sizes),
        lambda index: [*block, *(dense if index < leading else routed)],
        keys,
        rope,
        ignored=[f"layers.{sizes.blocks + index}." for index in range(drafting)],
    )


def _group_keys(config: Config, sizes: Sizes) -> Keys:
    """Return the keys of the groups of experts, unless a token may choose from all of them."""
    if (groups := config.integer("n_group", 1)) == 1:
        return {}
    size, rest = divmod(sizes.experts, groups)
    if rest or size < 2:
        config.refuse("n_group", f"a divisor of the {sizes.experts} experts that leaves two in each group")
    used = config.integer("topk_group", least=-(-sizes.experts_used // size), most=groups)
    return {"expert_group_count": groups, "expert_group_used_count": used} if used < groups else {}
