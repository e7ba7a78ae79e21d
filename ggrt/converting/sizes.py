"""The sizes that every family has, under whichever names its config.json gives them."""

from typing import NamedTuple

from ggrt.arch.hyperparameters import MAX_BLOCKS, MAX_EXPERTS, MAX_HEAD_SIZE
from ggrt.converting.config import Config

MAX_TOKENS = 1 << 20


class Sizes(NamedTuple):
    blocks: int
    context: int
    tokens: int
    width: int
    feed_forward: int
    heads: int
    kv_heads: int
    head: int
    experts: int  # 0 in a dense model
    experts_used: int

    @property
    def queries(self) -> int:
        return self.heads * self.head

    @property
    def values(self) -> int:
        """The width of the values, and of the keys."""
        return self.kv_heads * self.head

    @property
    def fused(self) -> int:
        return self.queries + 2 * self.values

    def keys(self) -> dict[str, int]:
        experts = {"expert_count": self.experts, "expert_used_count": self.experts_used}
        return {
            "block_count": self.blocks,
            "context_length": self.context,
            "vocab_size": self.tokens,
            "embedding_length": self.width,
            "feed_forward_length": self.feed_forward,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head,
            "attention.value_length": self.head,
            **(experts if self.experts else {}),
        }


def read_sizes(
    config: Config,
    *,
    routed: bool = False,
    kv_heads_key: str = "num_key_value_heads",
    expansion: int | None = None,
) -> Sizes:
    """Read a model's sizes.

    `expansion` gives the feed-forward's width as a multiple of the model's, if the file may leave it out.
    """

    def size(keys: str, default: int | None = None, most: int = 2**31 - 1) -> int:
        return config.integer(config.spelling(*keys.split()), default, most=most)

    width, heads = size("n_embed n_embd hidden_size"), size("n_head num_attention_heads")
    kv_heads = size(kv_heads_key, heads)
    if heads % kv_heads:
        config.refuse(kv_heads_key, f"a divisor of the {heads} attention heads")
    experts = size("num_experts num_local_experts", most=MAX_EXPERTS) if routed else 0
    return Sizes(
        blocks=size("n_layer num_hidden_layers", most=MAX_BLOCKS),
        context=size("n_positions max_position_embeddings model_max_length seq_length", 2048),
        tokens=size("vocab_size", most=MAX_TOKENS),
        width=width,
        feed_forward=size("n_inner ffn_hidden_size intermediate_size", expansion and expansion * width),
        heads=heads,
        kv_heads=kv_heads,
        head=size("head_dim", width // heads, most=MAX_HEAD_SIZE),
        experts=experts,
        experts_used=size("num_experts_per_tok", most=experts) if routed else 0,
    )
