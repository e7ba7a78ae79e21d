"""Quants beside their base, as a Markdown table."""

from ggrt.comparing.run import Comparison, Entry
from ggrt.formatting import escaped, plus_minus, size, table

_COLUMNS = ("model", "type", "size", "bits/weight", "perplexity", "KL divergence", "99% KL", "same top token")


def table_of(comparison: Comparison) -> str:
    base_perplexity = comparison.quants[0][1].base_perplexity
    rows = [[*_described(comparison.base), plus_minus(base_perplexity, ".4f"), "base", "", ""]]
    for entry, found in comparison.quants:
        scores = [
            plus_minus(found.perplexity, ".4f"),
            plus_minus(found.mean_divergence, ".6f"),
            f"{found.divergence_percentiles([99])[0]:.6f}",
            plus_minus(found.same_top.percent(), ".2f") + " %",
        ]
        rows.append([*_described(entry), *scores])
    return "".join(line + "\n" for line in table(_COLUMNS, rows, text_columns=2))


def _described(entry: Entry) -> list[str]:
    return [escaped(entry.name), entry.type, size(entry.bytes), f"{entry.bits_per_weight:.2f}"]
