"""Which of two models is the better, and whether by more than the noise."""

import itertools
from typing import Any, Literal, NamedTuple

import numpy as np

from ggrt.comparing.run import Comparison, Entry
from ggrt.evaluate.paired import Difference, accuracy_difference, mean_difference


class Pair(NamedTuple):
    measure: Literal["kl_divergence", "accuracy"]
    better: Entry
    worse: Entry
    difference: Difference  # how much better
    is_telling: bool  # whether the two are next in rank, or one of them is the base

    def figures(self) -> dict[str, Any]:
        """Describe it as JSON."""
        return {
            "measure": self.measure,
            "better": self.better.model,
            "worse": self.worse.model,
            "difference": self.difference.figure._asdict(),
            "p_value": self.difference.p_value,
            "significant": self.difference.is_significant,
        }


def pairs_of(comparison: Comparison) -> list[Pair]:
    """Test every two quants by their KL divergence, and on tasks every two models by their accuracy."""
    pairs = []
    closest = sorted(comparison.quants, key=lambda quant: quant[1].mean_divergence.value)
    for (rank, (better, near)), (other, (worse, far)) in itertools.combinations(enumerate(closest), 2):
        found = mean_difference(far.chunk_divergences - near.chunk_divergences, near.chunk_tokens)
        pairs.append(Pair("kl_divergence", better, worse, found, other == rank + 1))
    rights = [np.array([answer.is_right for answer in answers]) for answers in comparison.answers]
    best = sorted(zip(comparison.entries, rights, strict=False), key=lambda model: -model[1].sum())
    for (rank, (better, more)), (other, (worse, fewer)) in itertools.combinations(enumerate(best), 2):
        is_telling = other == rank + 1 or comparison.base is better or comparison.base is worse
        pairs.append(Pair("accuracy", better, worse, accuracy_difference(more, fewer), is_telling))
    return pairs
