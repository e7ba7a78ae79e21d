"""Quants beside their base, as JSON."""

from ggrt.cli.reports.divergence import extent, figures
from ggrt.cli.reports.jobs import write_json
from ggrt.comparing.pairs import pairs_of
from ggrt.comparing.run import Comparison


def write_as_json(comparison: Comparison) -> None:
    def fields(model: int) -> dict[str, object]:
        return {
            field: value for field, value in comparison.entries[model]._asdict().items() if field != "name"
        }

    _, first = comparison.quants[0]
    write_json(
        {
            **extent(comparison.context, first),
            "base": fields(0)
            | {"perplexity": first.base_perplexity._asdict()}
            | comparison.record_figures(0),
            "quants": [
                fields(model) | figures(found) | comparison.record_figures(model)
                for model, (_, found) in enumerate(comparison.quants, 1)
            ],
            "pairs": [pair.figures() for pair in pairs_of(comparison)],
        }
    )
