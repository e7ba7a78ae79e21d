"""Choose the options that lower the error most within a number of bytes."""

import heapq
from collections.abc import Hashable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

Item = TypeVar("Item", bound=Hashable)
Label = TypeVar("Label")


class Option(NamedTuple, Generic[Label]):
    size: int
    damage: float
    label: Label


def spend(options: Mapping[Item, Sequence[Option[Label]]], budget: int) -> dict[Item, Option[Label]]:
    """Choose one option for each item, within `budget`. The smallest ones must fit.

    Each step is the upgrade that gains most for its bytes. That is the best choice for the bytes spent until
    one does not fit, and smaller ones then use up the rest.
    """
    items = list(options)
    chosen = [min(options[item], key=lambda option: (option.size, option.damage)) for item in items]
    spare = budget - sum(option.size for option in chosen)
    assert spare >= 0
    steps: list[tuple[float, int, int]] = []

    def offer(index: int) -> None:
        now = chosen[index]
        upgrades = [
            ((option.damage - now.damage) / (option.size - now.size), index, number)
            for number, option in enumerate(options[items[index]])
            if 0 < option.size - now.size <= spare and option.damage <= now.damage
        ]
        if upgrades:
            heapq.heappush(steps, min(upgrades))

    for index in range(len(items)):
        offer(index)
    while steps:
        _, index, number = heapq.heappop(steps)
        option = options[items[index]][number]
        if (extra := option.size - chosen[index].size) <= spare:
            chosen[index], spare = option, spare - extra
        offer(index)
    return dict(zip(items, chosen, strict=True))
