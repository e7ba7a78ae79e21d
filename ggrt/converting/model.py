"""What a family makes of a config.json: a GGUF's architecture, its keys, and the source of each tensor."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ggrt.converting.sizes import Sizes
from ggrt.converting.transforms import Transform

Keys: TypeAlias = Mapping[str, int | float | str | list[bool] | list[int] | list[str]]


class WeightSpec(NamedTuple):
    """One way to make a tensor and its bias. Of several ways with one `name`, the first found is taken."""

    source: str  # without `.weight`. With `{expert}` in it, each expert is a tensor of its own.
    name: str
    shape: tuple[int, ...]  # in the GGUF, and of one expert
    transforms: tuple[Transform, ...] = ()  # in the order that they are applied
    experts: int = 0
    biased: bool = False  # it must have a bias. Any matrix in a block may.
    optional: bool = False
    mxfp4: bool = False  # stored as blocks and scales
    suffix: str = "weight"  # of its name in the GGUF, where a few have "bias" or none

    def then(self, transform: Transform) -> "WeightSpec":
        return self._replace(transforms=(*self.transforms, transform))


class RopeSpec(NamedTuple):
    keys: Keys
    tables: Mapping[str, NDArray[np.float32]]  # tensors with a divisor for each frequency


class MtpSpec(NamedTuple):
    """A model's first MTP block, which follows the others in the GGUF. Many checkpoints have dropped it."""

    weights: Sequence[WeightSpec]  # with whole sources. The first shows whether a checkpoint has the block.
    keys: Keys  # that it changes, besides the counts of blocks


@dataclass(frozen=True)
class ModelSpec:
    """A description of the GGUF to make: its architecture, keys and weights."""

    architecture: str
    sizes: Sizes
    ends: Sequence[WeightSpec]  # the weights outside the blocks
    block: Sequence[WeightSpec] | Callable[[int], Sequence[WeightSpec]]  # by its index, if blocks differ
    keys: Keys  # to go under the architecture's name
    rope: RopeSpec = field(default_factory=lambda: RopeSpec({}, {}))
    layers: str = "layers"  # what the checkpoint calls its list of blocks
    ignored: Sequence[str] = ()  # the starts of the names of tensors that a checkpoint may have to spare
    shared_keys: Keys = field(default_factory=dict)  # with their whole names
    mtp: MtpSpec | None = None

    def block_at(self, index: int) -> Sequence[WeightSpec]:
        return self.block(index) if callable(self.block) else self.block

    def weights(self) -> Iterator[WeightSpec]:
        """Yield the weights in running order: the embedding, the blocks and the head."""
        yield from (weight for weight in self.ends if not weight.name.startswith("output"))
        for index in range(self.sizes.blocks):
            for weight in self.block_at(index):
                source, name = f"{self.layers}.{index}.{weight.source}", f"blk.{index}.{weight.name}"
                yield weight._replace(source=source, name=name)
        yield from (weight for weight in self.ends if weight.name.startswith("output"))

    def metadata(self, *, with_mtp: bool = False) -> Keys:
        keys = {**self.sizes.keys(), **self.keys, **self.rope.keys}
        if with_mtp and self.mtp:
            keys |= {"block_count": self.sizes.blocks + 1, "nextn_predict_layers": 1, **self.mtp.keys}
        return {f"{self.architecture}.{key}": value for key, value in keys.items()} | {**self.shared_keys}
