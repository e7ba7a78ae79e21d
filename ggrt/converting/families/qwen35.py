"""Qwen3-Next, and Qwen3.5 onwards, dense and with experts."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ggrt.converting import parts
from ggrt.converting.config import Config
from ggrt.converting.families.qwen import expert_width, with_shared_expert
from ggrt.converting.model import Keys, ModelSpec, MtpSpec, WeightSpec
from ggrt.converting.recurrent import Layer, ScanSizes, read_layers, scan_weights
from ggrt.converting.rope import read_rope, rope_settings
from ggrt.converting.sizes import Sizes, read_sizes
from ggrt.converting.transforms import PLUS_ONE, reordered_columns, taken_rows

_DEFAULTS = {"head_dim": 256, "partial_rotary_factor": 0.25, "max_position_embeddings": 32768}
_SCAN = {
    "linear_num_value_heads": 32,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}


def qwen35(config: Config) -> ModelSpec:
    sizes = read_sizes(config := config.over(_DEFAULTS))
    return _with_sections(
        config, _hybrid("qwen35", config, sizes, _tiled, parts.gated_feed_forward(sizes), {})
    )


def qwen35_moe(config: Config) -> ModelSpec:
    return _with_sections(config, _routed("qwen35moe", config, _tiled))


def qwen3_next(config: Config) -> ModelSpec:
    return _routed("qwen3next", config, _grouped)


_DeltaNet = Callable[[ScanSizes, int], parts.Weights]


def _routed(architecture: str, config: Config, delta_net: _DeltaNet) -> ModelSpec:
    config = config.over(_DEFAULTS | {"norm_topk_prob": True})
    width = expert_width(config, renormalised=True)
    sizes = read_sizes(config.over({"intermediate_size": width}), routed=True)
    return _hybrid(architecture, config, sizes, delta_net, *with_shared_expert(config, sizes, width))


def _hybrid(
    architecture: str,
    config: Config,
    sizes: Sizes,
    delta_net: _DeltaNet,
    feed_forward: parts.Weights,
    keys: Keys,
) -> ModelSpec:
    config.expect("hidden_act", *parts.SILU)
    scan, period = ScanSizes.read(config, _SCAN), config.integer("full_attention_interval", 4)
    periodic = ["mamba" if (index + 1) % period else "attention" for index in range(sizes.blocks)]
    layers = read_layers(config, "layer_types", config.array("layer_types") or periodic, sizes.blocks)
    queries, *others = parts.attention(sizes)
    gated = queries._replace(shape=(2 * sizes.queries, sizes.width))
    # Every norm but the delta net's stores its weight less 1.
    attention = _raised([gated, *others, *parts.query_and_key_norms(sizes.head, sizes.head)])
    norms = parts.norms(sizes, attn_norm="input_layernorm", post_attention_norm="post_attention_layernorm")
    recurrent = [
        WeightSpec("linear_attn.norm", "ssm_norm", (scan.value_size,)),
        *delta_net(scan, sizes.width),
    ]
    flags = [layer is Layer.RECURRENT for layer in layers]
    mtp = [
        *_raised(parts.mtp_ends(sizes, "fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")),
        *parts.under("layers.0", [*_raised(norms), *attention, *feed_forward]),
    ]
    return ModelSpec(
        architecture,
        sizes,
        _raised(parts.ends(config, sizes)),
        lambda index: [*_raised(norms), *(recurrent if flags[index] else attention), *feed_forward],
        {
            **parts.rms_norm_keys(config, 1e-6),
            **scan.keys(),
            "full_attention_interval": period,
            "attention.recurrent_layers": flags,
            **keys,
        },
        read_rope(config, sizes, may_be_partial=True),
        mtp=MtpSpec(parts.under("mtp", mtp), {"attention.recurrent_layers": [*flags, False]}),
    )


def _raised(weights: parts.Weights) -> parts.Weights:
    return parts.transformed(weights, PLUS_ONE, "norm")


def _with_sections(config: Config, model: ModelSpec) -> ModelSpec:
    """Add how RoPE's pairs are dealt to time, height and width, which llama.cpp wants even for text."""
    rope = rope_settings(config)
    sections = rope.array("mrope_section") or [11, 11, 10]
    if len(sections) != 3 or not all(
        type(pairs) is int and 0 <= pairs <= model.sizes.head for pairs in sections
    ):
        rope.refuse("mrope_section", "three numbers of pairs")
    return replace(model, keys={**model.keys, "rope.dimension_sections": [*sections, 0]})


def _grouped(scan: ScanSizes, width: int) -> parts.Weights:
    """List Qwen3-Next's delta net, which projects q, k, v and the gate for one group after another."""
    total, values = scan.channels + scan.inner, scan.inner // scan.groups
    ends = np.cumsum([scan.key_size, scan.key_size, values])
    *mixed, gate = np.split(np.arange(total).reshape(scan.groups, -1), ends, axis=1)
    rows = {"attn_qkv": np.concatenate(mixed, axis=None), "attn_gate": gate.ravel()}
    return [
        *(
            WeightSpec("linear_attn.in_proj_qkvz", name, (len(taken), width), (taken_rows(taken, total),))
            for name, taken in rows.items()
        ),
        WeightSpec("linear_attn.in_proj_ba", "ssm_ba", (2 * scan.heads, width)),
        *scan_weights("linear_attn", scan, width),
    ]


def _tiled(scan: ScanSizes, width: int) -> parts.Weights:
    """List Qwen3.5's delta net. A group's heads lie together in a checkpoint, and take turns in a GGUF."""
    heads = np.arange(scan.heads).reshape(scan.groups, -1).T.ravel()
    values = (heads[:, None] * scan.value_size + np.arange(scan.value_size)).ravel()
    keys = scan.channels - scan.inner
    by_head, by_value, by_channel = (
        taken_rows(order, len(order)) for order in (heads, values, np.r_[:keys, keys + values])
    )
    convolved, step_bias, rates, output = scan_weights("linear_attn", scan, width)
    return [
        WeightSpec("linear_attn.in_proj_qkv", "attn_qkv", (scan.channels, width), (by_channel,)),
        WeightSpec("linear_attn.in_proj_z", "attn_gate", (scan.inner, width), (by_value,)),
        WeightSpec("linear_attn.in_proj_b", "ssm_beta", (scan.heads, width), (by_head,)),
        WeightSpec("linear_attn.in_proj_a", "ssm_alpha", (scan.heads, width), (by_head,)),
        convolved.then(by_channel),
        step_bias.then(by_head),
        rates.then(by_head),
        output.then(reordered_columns(values)),
    ]
