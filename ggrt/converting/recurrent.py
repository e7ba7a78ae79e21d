"""The weights and keys of the recurrent layers that hybrid families share."""

import math
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import NamedTuple

import numpy as np

from ggrt.arch.hyperparameters import MAX_HEAD_SIZE, MAX_HEADS
from ggrt.arch.recurrent import MAX_TAPS
from ggrt.converting.config import Config
from ggrt.converting.model import Keys, WeightSpec
from ggrt.converting.parts import Weights
from ggrt.converting.sizes import Sizes
from ggrt.converting.transforms import Transform, reshaped

# A checkpoint has the logarithm of each head's rate of decay.
_RATES = Transform(lambda values: -np.exp(values.astype(np.float32)))


class Layer(Enum):
    RECURRENT = "linear_attention", "mamba", "conv", "M"
    ATTENTION = "full_attention", "attention", "*"
    DENSE = "mlp", "-"
    EXPERTS = "moe", "E"


def read_layers(
    config: Config, key: str, names: Sequence[object], blocks: int, kinds: Sequence[Layer] = ()
) -> list[Layer]:
    """Turn the `names` that a key gives to the blocks into kinds: recurrent, attention, or one of `kinds`."""
    kinds = Layer.RECURRENT, Layer.ATTENTION, *kinds
    layers = [kind for name in names for kind in kinds if name in kind.value]
    if not len(layers) == len(names) == blocks:
        config.refuse(key, f"a kind of layer that this family has for each of {blocks} blocks")
    if Layer.ATTENTION not in layers:
        raise config.unsupported("a model of this family that has no attention")
    return layers


def kv_head_keys(sizes: Sizes, layers: Sequence[Layer]) -> Keys:
    return {"attention.head_count_kv": [sizes.kv_heads * (layer is Layer.ATTENTION) for layer in layers]}


def read_taps(config: Config, key: str, usual: int) -> int:
    return config.integer(key, usual, least=2, most=MAX_TAPS)


def convolution(source: str, name: str, channels: int, taps: int) -> WeightSpec:
    return WeightSpec(source, name, (channels, taps), (reshaped((channels, 1, taps), (channels, taps)),))


class ScanSizes(NamedTuple):
    heads: int
    groups: int
    key_size: int
    value_size: int
    taps: int

    @classmethod
    def read(cls, config: Config, usual: Mapping[str, int]) -> "ScanSizes":
        """Read the sizes. `usual` has a family's key for each, in order, with its default."""
        heads_key, groups_key, *size_keys, taps_key = usual
        heads = config.integer(heads_key, usual[heads_key], most=MAX_HEADS)
        if heads % (groups := config.integer(groups_key, usual[groups_key])):
            config.refuse(groups_key, f"a divisor of the {heads} heads")
        key_size, value_size = (config.integer(key, usual[key], most=MAX_HEAD_SIZE) for key in size_keys)
        return cls(heads, groups, key_size, value_size, read_taps(config, taps_key, usual[taps_key]))

    @property
    def inner(self) -> int:
        return self.heads * self.value_size

    @property
    def channels(self) -> int:
        """The width of the convolution: the values, and each group's key and query."""
        return self.inner + 2 * self.groups * self.key_size

    def keys(self) -> Keys:
        return {
            "ssm.conv_kernel": self.taps,
            "ssm.state_size": self.key_size,
            "ssm.group_count": self.groups,
            "ssm.time_step_rank": self.heads,
            "ssm.inner_size": self.inner,
        }


def scan_weights(source: str, scan: ScanSizes, width: int) -> Weights:
    """List the weights that the delta net and Mamba-2 both have."""
    return [
        convolution(f"{source}.conv1d", "ssm_conv1d", scan.channels, scan.taps),
        WeightSpec(f"{source}.dt_bias", "ssm_dt", (scan.heads,), suffix="bias"),
        WeightSpec(f"{source}.A_log", "ssm_a", (scan.heads,), (_RATES,), suffix=""),
        WeightSpec(f"{source}.out_proj", "ssm_out", (width, scan.inner)),
    ]


def mamba2(config: Config, source: str, scan: ScanSizes, width: int) -> Weights:
    # transformers 5 has a spelling of its own for infinity.
    for key in ("time_step_limit", "mamba_dt_limit"):
        config.expect(key, [0, math.inf], [0, {"__float__": "Infinity"}])

    def shaped(weight: WeightSpec, *shape: int) -> WeightSpec:
        return weight.then(reshaped(weight.shape, shape))._replace(shape=shape)

    convolved, step_bias, rates, output = scan_weights(source, scan, width)
    return [
        WeightSpec(f"{source}.in_proj", "ssm_in", (scan.inner + scan.channels + scan.heads, width)),
        convolved,
        step_bias,
        shaped(rates, scan.heads, 1),
        shaped(WeightSpec(f"{source}.D", "ssm_d", (scan.heads,), suffix=""), scan.heads, 1),
        shaped(
            WeightSpec(f"{source}.norm", "ssm_norm", (scan.inner,)), scan.groups, scan.inner // scan.groups
        ),
        output,
    ]
