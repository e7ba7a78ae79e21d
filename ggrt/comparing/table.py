"""Quants beside their base, and the tests of their differences, as Markdown tables."""

from ggrt.comparing.pairs import Pair, pairs_of
from ggrt.comparing.run import Comparison, Entry
from ggrt.evaluate.statistics import Figure
from ggrt.evaluate.tasks import accuracy
from ggrt.formatting import escaped, plus_minus, size, table

_COLUMNS = ("model", "type", "size", "bits/weight", "perplexity", "KL divergence", "99% KL", "same top token")
_PAIR_COLUMNS = ("better", "worse", "in", "by", "p-value", "beyond the noise")


def table_of(comparison: Comparison) -> str:
    base_perplexity = comparison.quants[0][1].base_perplexity
    rows = [[*_described(comparison.base), plus_minus(base_perplexity, ".4f"), "base", "", ""]]
    for entry, found in comparison.quants:
        scores = [
            plus_minus(found.perplexity, ".4f"),
            plus_minus(found.mean_divergence, ".6f"),
            f"{found.divergence_percentiles([99])[0]:.6f}",
            _percent(found.same_top),
        ]
        rows.append([*_described(entry), *scores])
    for row, answers in zip(rows, comparison.answers, strict=False):
        row.append(_percent(accuracy(answers)))
    lines = list(table([*_COLUMNS, "accuracy"] if comparison.answers else _COLUMNS, rows, text_columns=2))
    if pairs := [_tested(pair) for pair in pairs_of(comparison) if pair.is_telling]:
        lines += ["", *table(_PAIR_COLUMNS, pairs, text_columns=3)]
    return "".join(line + "\n" for line in lines)


def _tested(pair: Pair) -> list[str]:
    figure, p_value = pair.difference
    measured = (
        ("accuracy", _percent(figure))
        if pair.measure == "accuracy"
        else ("KL divergence", plus_minus(figure, ".6f"))
    )
    chance = f"{p_value:.4f}" if p_value >= 0.0001 else "< 0.0001"
    verdict = "yes" if pair.difference.is_significant else "no"
    return [escaped(pair.better.name), escaped(pair.worse.name), *measured, chance, verdict]


def _percent(share: Figure) -> str:
    return plus_minus(share.percent(), ".2f") + " %"


def _described(entry: Entry) -> list[str]:
    return [escaped(entry.name), entry.type, size(entry.bytes), f"{entry.bits_per_weight:.2f}"]
