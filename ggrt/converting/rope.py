"""RoPE's base and scaling, from any spelling of config.json."""

import math
from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from ggrt.arch.rope import FAST_TURNS, SLOW_TURNS
from ggrt.converting.config import Config
from ggrt.converting.model import Keys, RopeSpec
from ggrt.converting.sizes import Sizes

# Dynamic scaling begins only past the trained context.
_UNSCALED = ("default", "dynamic")
_ORIGINAL = "original_max_position_embeddings"


def rope_settings(config: Config) -> Config:
    """Gather RoPE's settings from transformers 5's `rope_parameters`, and a `rope_scaling`, which wins."""
    scaling, parameters = config.section("rope_scaling"), config.section("rope_parameters")
    shared = ("rope_theta", "partial_rotary_factor")
    rope = (scaling or parameters).over({key: parameters.get(key) for key in shared})
    rope = rope.over({key: config.get(key) for key in shared} | {"rope_type": rope.get("type")})
    return rope.under({_ORIGINAL: config.get(_ORIGINAL)})


def read_rope(
    config: Config,
    sizes: Sizes,
    scalings: Collection[str] = ("linear", "yarn"),
    base: float = 10000.0,
    *,
    may_be_partial: bool = False,
) -> RopeSpec:
    """Turn a config's RoPE into GGUF keys and tables.

    `scalings` are the kinds that the GGUF architecture can express, and `base` is the family's default.
    """
    rope = rope_settings(config)
    base = read_base(rope, base)
    share = rope.number("partial_rotary_factor", 1.0, most=1)
    if share != 1 and not may_be_partial:
        raise config.unsupported("a model of this family that rotates only part of each head")
    size = int(sizes.head * share)
    if size % 2 or not size:
        config.refuse("head_dim", f"such that RoPE turns an even number of values (it turns {size})")
    keys = {"rope.dimension_count": size, "rope.freq_base": base}
    kind = rope.text("rope_type", "default")
    if kind in _UNSCALED:
        return RopeSpec(keys, {})
    match kind if kind in scalings else None:
        case "linear":
            factor = rope.scale("factor")
            return RopeSpec({**keys, "rope.scaling.type": "linear", "rope.scaling.factor": factor}, {})
        case "yarn":
            return RopeSpec({**keys, **_yarn_keys(rope, sizes)}, {})
        case "llama3":
            return RopeSpec(keys, {"rope_freqs": _llama3_divisors(rope, base, size)})
        case "longrope":
            lengths = ("long", "short")
            tables = {f"rope_factors_{name}": rope.numbers(f"{name}_factor", size // 2) for name in lengths}
            return RopeSpec({**keys, **_longrope_keys(rope, sizes)}, tables)
    raise config.unsupported(f"RoPE scaling of type {kind!r:.60} in this family, only {', '.join(scalings)}")


def read_base(rope: Config, usual: float) -> float:
    if np.float32(base := rope.number("rope_theta", usual)) <= 1:
        rope.refuse("rope_theta", "above 1")
    return base


def original_context(rope: Config, sizes: Sizes) -> int:
    return rope.integer(_ORIGINAL, sizes.context, least=2)


def yarn_magnitude(rope: Config, sizes: Sizes) -> float:
    """Return what YaRN multiplies the rotated numbers by."""
    growth = _yarn_growth(rope, sizes)
    usual = 1 + growth
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        usual = (1 + growth * rope.scale("mscale")) / (1 + growth * rope.scale("mscale_all_dim"))
    return rope.scale("attention_factor", usual)


def _yarn_factor(rope: Config, sizes: Sizes) -> float:
    return rope.scale("factor", sizes.context / original_context(rope, sizes))


def _yarn_growth(rope: Config, sizes: Sizes) -> float:
    return 0.1 * math.log(max(_yarn_factor(rope, sizes), 1))


def _yarn_keys(rope: Config, sizes: Sizes) -> Keys:
    # A runtime applies YaRN's own magnitude unasked, so the key holds only what differs from it.
    rest = yarn_magnitude(rope, sizes) / (1 + _yarn_growth(rope, sizes))
    usual_turns = {"beta_fast": FAST_TURNS, "beta_slow": SLOW_TURNS}
    turns = {
        key: rope.scale(key) for key, usual in usual_turns.items() if rope.get(key) not in (None, 0, usual)
    }
    return {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": _yarn_factor(rope, sizes),
        "rope.scaling.original_context_length": original_context(rope, sizes),
        **{f"rope.scaling.yarn_{key}": value for key, value in turns.items()},
        **({} if rope.flag("truncate", True) else {"rope.scaling.yarn_truncate": False}),
        **({} if rest == 1 else {"rope.scaling.attn_factor": rest}),
    }


def _longrope_keys(rope: Config, sizes: Sizes) -> Keys:
    original = original_context(rope, sizes)
    usual = math.sqrt(1 + math.log(max(rope.scale("factor", sizes.context / original), 1), original))
    return {
        "rope.scaling.original_context_length": original,
        "rope.scaling.attn_factor": rope.scale("attention_factor", usual),
    }


def _llama3_divisors(rope: Config, base: float, size: int) -> NDArray[np.float32]:
    """Slow the frequencies that turned few times in the original context, and keep the fast ones."""
    few, many = rope.number("low_freq_factor", 1.0), rope.number("high_freq_factor", 4.0)
    if many <= few:
        rope.refuse("high_freq_factor", "greater than low_freq_factor")
    frequencies = base ** -(np.arange(0, size, 2) / size)
    turns = rope.integer(_ORIGINAL, 8192) * frequencies / (2 * np.pi)
    speeds = np.interp(turns, [few, many], [1 / rope.scale("factor", 8.0), 1])
    return np.asarray(1 / speeds, np.float32)
