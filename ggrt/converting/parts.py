"""The groups of weights and keys that families share."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from ggrt.converting.config import Config
from ggrt.converting.model import Keys, WeightSpec
from ggrt.converting.sizes import Sizes
from ggrt.converting.transforms import Transform, neighbours, part

Weights: TypeAlias = list[WeightSpec]

SILU = ("silu", "swish")
# GGUF has only the tanh approximation, which is within 0.0005 of the exact "gelu".
GELU = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu")


def ends(
    config: Config,
    sizes: Sizes,
    embedding: str = "embed_tokens",
    output_norm: str = "norm",
    *,
    always_output: bool = False,
    layer_norm: bool = False,
) -> Weights:
    """List the weights of the embedding and the head. With `always_output`, a tied head gets a copy."""
    shape = (sizes.tokens, sizes.width)
    may_tie = config.flag("tie_word_embeddings", True)
    return [
        WeightSpec(embedding, "token_embd", shape),
        WeightSpec(output_norm, "output_norm", (sizes.width,), biased=layer_norm),
        WeightSpec("lm_head", "output", shape, optional=may_tie),
        *([WeightSpec(embedding, "output", shape)] if may_tie and always_output else []),
    ]


def norms(sizes: Sizes, **sources: str) -> Weights:
    """List a block's norms: by default, the one before attention and the one before the feed-forward."""
    sources = sources or {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
    return [WeightSpec(source, name, (sizes.width,)) for name, source in sources.items()]


def sandwich_norms(sizes: Sizes) -> Weights:
    """List the norms of a block that has one on each side of both its branches."""
    return norms(
        sizes,
        attn_norm="input_layernorm",
        post_attention_norm="post_attention_layernorm",
        ffn_norm="pre_feedforward_layernorm",
        post_ffw_norm="post_feedforward_layernorm",
    )


def attention(sizes: Sizes, *, rotates_neighbours: bool = False) -> Weights:
    order = (neighbours(sizes.head),) if rotates_neighbours else ()
    return [
        WeightSpec("self_attn.q_proj", "attn_q", (sizes.queries, sizes.width), order),
        WeightSpec("self_attn.k_proj", "attn_k", (sizes.values, sizes.width), order),
        WeightSpec("self_attn.v_proj", "attn_v", (sizes.values, sizes.width)),
        attention_output(sizes),
    ]


def attention_output(sizes: Sizes, source: str = "self_attn.o_proj") -> WeightSpec:
    return WeightSpec(source, "attn_output", (sizes.width, sizes.queries))


def query_and_key_norms(queries: int, keys: int) -> Weights:
    return [
        WeightSpec("self_attn.q_norm", "attn_q_norm", (queries,)),
        WeightSpec("self_attn.k_norm", "attn_k_norm", (keys,)),
    ]


def feed_forward(sizes: Sizes, up: str, down: str) -> Weights:
    """List the matrices of a feed-forward layer with no gate."""
    shape = (sizes.feed_forward, sizes.width)
    return [WeightSpec(up, "ffn_up", shape), WeightSpec(down, "ffn_down", shape[::-1])]


def gated_feed_forward(
    sizes: Sizes,
    source: str = "mlp",
    matrices: str = "gate_proj up_proj down_proj",
    suffix: str = "",
    width: int | None = None,
) -> Weights:
    """List the matrices of a gated feed-forward layer.

    `matrices` names the gate, up and down. Two names mean that the first two are fused, end to end.
    """
    *inward, down = (f"{source}.{matrix}" for matrix in matrices.split())
    fused = len(inward) == 1
    shape = (width or sizes.feed_forward, sizes.width)
    return [
        WeightSpec(inward[0], f"ffn_gate{suffix}", shape, (part(0, 2),) if fused else ()),
        WeightSpec(inward[-1], f"ffn_up{suffix}", shape, (part(1, 2),) if fused else ()),
        WeightSpec(down, f"ffn_down{suffix}", shape[::-1]),
    ]


def router(sizes: Sizes, *sources: str) -> Weights:
    return [WeightSpec(source, "ffn_gate_inp", (sizes.experts, sizes.width)) for source in sources]


def experts(sizes: Sizes, source: str, matrices: str, width: int | None = None) -> Weights:
    weights = gated_feed_forward(sizes, source, matrices, "_exps", width)
    return [weight._replace(experts=sizes.experts) for weight in weights]


def mixture(sizes: Sizes, width: int | None = None) -> Weights:
    """List a router and its experts: a tensor for each, or stacked as transformers 5 holds them."""
    return [
        *router(sizes, "mlp.gate"),
        *experts(sizes, "mlp.experts.{expert}", "gate_proj up_proj down_proj", width),
        *experts(sizes, "mlp.experts", "gate_up_proj down_proj", width),
    ]


def biased(weights: Iterable[WeightSpec]) -> Weights:
    return [weight._replace(biased=True) for weight in weights]


def mtp_ends(sizes: Sizes, joining: str, embedding_norm: str, state_norm: str, head_norm: str) -> Weights:
    """List what an MTP block has that other blocks do not."""
    return [
        WeightSpec(joining, "nextn.eh_proj", (sizes.width, 2 * sizes.width)),
        WeightSpec(embedding_norm, "nextn.enorm", (sizes.width,)),
        WeightSpec(state_norm, "nextn.hnorm", (sizes.width,)),
        WeightSpec(head_norm, "nextn.shared_head_norm", (sizes.width,), optional=True),
    ]


def under(prefix: str, weights: Iterable[WeightSpec]) -> Weights:
    return [weight._replace(source=f"{prefix}.{weight.source}") for weight in weights]


def transformed(weights: Iterable[WeightSpec], transform: Transform, ending: str = "") -> Weights:
    """Add a transform to the weights whose GGUF names have this ending."""
    return [weight.then(transform) if weight.name.endswith(ending) else weight for weight in weights]


def rms_norm_keys(config: Config, usual: float) -> Keys:
    return {"attention.layer_norm_rms_epsilon": config.number("rms_norm_eps", usual, most=1)}


def layer_norm_keys(config: Config) -> Keys:
    return {"attention.layer_norm_epsilon": config.number("layer_norm_epsilon", 1e-5, most=1)}


def window_keys(config: Config, sizes: Sizes, period: int, usual: int) -> Keys:
    """Return the keys of a sliding window that is in all but the last block of every `period`."""
    kinds = [
        "sliding_attention" if (index + 1) % period else "full_attention" for index in range(sizes.blocks)
    ]
    config.expect("layer_types", kinds)
    config.expect("sliding_window_pattern", period)
    return {"attention.sliding_window": config.integer("sliding_window", usual)}


def stated_window(config: Config, usual: int = 0, blocks: Sequence[bool] | None = None) -> Keys:
    """Return the keys of a sliding window, if there is one. `blocks` flags those that have it, if not all."""
    size = 0 if config.is_null("sliding_window") else config.integer("sliding_window", usual, least=0)
    if not size or (blocks is not None and not any(blocks)):
        return {}
    pattern: dict[str, Any] = {} if blocks is None else {"attention.sliding_window_pattern": list(blocks)}
    return {"attention.sliding_window": size, **pattern}


def listed_windows(config: Config, sizes: Sizes) -> list[bool] | None:
    """Flag the blocks that `layer_types` gives a sliding window, or return None if it is absent."""
    if "layer_types" not in config:
        return None
    if len(kinds := config.array("layer_types")) != sizes.blocks:
        config.refuse("layer_types", f"a list of {sizes.blocks} kinds")
    return [kind == "sliding_attention" for kind in kinds]
