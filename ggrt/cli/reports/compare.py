"""Quants beside their base, as JSON."""

from ggrt.cli.reports.divergence import extent, figures
from ggrt.cli.reports.jobs import write_json
from ggrt.comparing.run import Comparison, Entry


def write_as_json(comparison: Comparison) -> None:
    def fields(entry: Entry) -> dict[str, object]:
        return {field: value for field, value in entry._asdict().items() if field != "name"}

    _, first = comparison.quants[0]
    write_json(
        {
            **extent(comparison.context, first),
            "base": fields(comparison.base) | {"perplexity": first.base_perplexity._asdict()},
            "quants": [fields(entry) | figures(found) for entry, found in comparison.quants],
        }
    )
