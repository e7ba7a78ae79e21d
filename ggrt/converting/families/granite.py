"""Granite: Llama with four scales, and sometimes experts or Mamba-2 layers."""

from dataclasses import replace

from ggrt.converting import parts
from ggrt.converting.config import Config
from ggrt.converting.families.llama import llama, llama_with
from ggrt.converting.model import Keys, ModelSpec
from ggrt.converting.recurrent import Layer, ScanSizes, kv_head_keys, mamba2, read_layers
from ggrt.converting.sizes import Sizes, read_sizes

_SCALES = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_MATRICES = "input_linear output_linear"


def granite(config: Config) -> ModelSpec:
    model = llama(config)
    return replace(model, architecture="granite", keys={**model.keys, **_scales(config)})


def granite_moe(config: Config) -> ModelSpec:
    sizes = read_sizes(config, routed=True)
    mixture, keys = _mixture(config, sizes)
    model = llama_with(config, sizes, mixture)
    return replace(model, architecture="granitemoe", keys={**model.keys, **_scales(config), **keys})


def granite_hybrid(config: Config) -> ModelSpec:
    """Read Granite 4. With no Mamba-2 layer it is a Granite of the earlier kinds, as which it is written."""
    config = config.over({"shared_intermediate_size": 1024, "num_local_experts": 8})
    if routed := bool(config.integer("num_local_experts", least=0)):
        sizes = read_sizes(config, routed=True)
        feed_forward, keys = _mixture(config, sizes)
    else:  # the shared expert is all there is
        sizes = read_sizes(config.under({"intermediate_size": config.integer("shared_intermediate_size")}))
        feed_forward, keys = parts.gated_feed_forward(sizes, "shared_mlp", _MATRICES), {}
    model = llama_with(config, sizes, feed_forward)
    rotary = config.get("position_embedding_type") == "rope"
    keys = {**model.keys, **_scales(config), **keys, "rope.scaling.finetuned": rotary}
    key = config.spelling("layers_block_type", "layer_types")
    if Layer.RECURRENT not in (layers := read_layers(config, key, config.array(key), sizes.blocks)):
        return replace(model, architecture="granitemoe" if routed else "granite", keys=keys)

    scan = _scan(config, sizes)
    branches = {
        Layer.RECURRENT: mamba2(config, "mamba", scan, sizes.width),
        Layer.ATTENTION: parts.attention(sizes, rotates_neighbours=True),
    }
    return replace(
        model,
        architecture="granitehybrid",
        block=lambda index: [*parts.norms(sizes), *branches[layers[index]], *feed_forward],
        keys={**keys, **kv_head_keys(sizes, layers), **scan.keys()},
    )


def _scan(config: Config, sizes: Sizes) -> ScanSizes:
    usual = {
        "mamba_n_heads": 128,
        "mamba_n_groups": 1,
        "mamba_d_state": 256,
        "mamba_d_head": 0,
        "mamba_d_conv": 4,
    }
    if config.get("mamba_d_head") in (None, "auto"):
        inner = config.integer("mamba_expand", 2) * sizes.width
        config = config.under(
            {"mamba_d_head": inner // config.integer("mamba_n_heads", usual["mamba_n_heads"])}
        )
    return ScanSizes.read(config, usual)


def _mixture(config: Config, sizes: Sizes) -> tuple[parts.Weights, Keys]:
    mixture = [
        *parts.router(sizes, "block_sparse_moe.router.layer", "block_sparse_moe.router"),
        *parts.experts(sizes, "block_sparse_moe", _MATRICES),
        *parts.experts(sizes, "block_sparse_moe.experts", "gate_up_proj down_proj"),
    ]
    if not (shared := config.integer("shared_intermediate_size", 0, least=0)):
        return mixture, {}
    mixture += parts.gated_feed_forward(sizes, "shared_mlp", _MATRICES, "_shexp", shared)
    return mixture, {"expert_shared_feed_forward_length": shared}


def _scales(config: Config) -> Keys:
    return {key: config.scale(source, 1.0) for key, source in _SCALES.items()}
