"""A model's divergence from its base in llama.cpp's lines, or as JSON."""

from pathlib import Path

from ggrt.cli import terminal
from ggrt.cli.reports.jobs import write_json
from ggrt.evaluate.comparison import ComparisonJob
from ggrt.evaluate.divergence import Divergence
from ggrt.evaluate.statistics import Figure
from ggrt.formatting import plus_minus
from ggrt.jobs.job import Totals

_DIVERGENCE_PERCENTS = (100, 99.9, 99, 95, 90, 50, 10, 5, 1, 0.1, 0)
_DELTA_PERCENTS = tuple(sorted((*_DIVERGENCE_PERCENTS, 75, 25), reverse=True))
_NAMED_PERCENTS: dict[float, str] = {100: "Maximum", 50: "Median", 0: "Minimum"}
_HEADING = (
    "chunk             PPL               ln(PPL(Q)/PPL(base))          KL Divergence              "
    "Δp RMS            Same top p"
)


class DivergenceReport:
    def __init__(self, model: Path, job: ComparisonJob, as_json: bool) -> None:
        self._model, self._job, self._as_json = model, job, as_json
        self._found = Divergence()

    def update(self, totals: Totals) -> None:
        (chunks,) = self._job.comparisons(totals)
        for rows in chunks[self._found.chunks :]:
            self._found.add(rows)
            if not self._as_json:
                heading = f"\n{_HEADING}\n" if self._found.chunks == 1 else ""
                terminal.write(f"{heading}{_row(self._found)}\n")

    def finish(self, raised_targets: int) -> None:
        """Print the statistics. `raised_targets` is how many of the base's losses its file understates."""
        found = self._found
        if raised_targets:
            terminal.warning(
                f"the file cuts off the probabilities of {raised_targets} very unlikely tokens, so the "
                "base's perplexity is a lower bound; for the exact one, write the file with ggrt"
            )
        if self._as_json:
            run = {"model": str(self._model), **extent(self._job.windows.size, found)}
            write_json(run | figures(found) | {"base_perplexity_is_bound": bool(raised_targets)})
            return
        for block in (
            _perplexity_block(found, bool(raised_targets)),
            _divergence_block(found),
            _probability_block(found),
        ):
            terminal.write("\n" + "\n".join(block) + "\n")


def extent(context: int, found: Divergence) -> dict[str, object]:
    return {"context": context, "chunks": found.chunks, "scored_tokens": found.tokens}


def figures(found: Divergence) -> dict[str, object]:
    """Return the statistics for JSON. Probabilities are fractions here, not percentages."""

    def by_percent(percents: tuple[float, ...], values: list[float]) -> dict[str, float]:
        return {f"{percent:g}": value for percent, value in zip(percents, values, strict=True)}

    divergences = found.divergence_percentiles(_DIVERGENCE_PERCENTS)
    return {
        "perplexity": found.perplexity._asdict(),
        "base_perplexity": found.base_perplexity._asdict(),
        "perplexity_ratio": found.log_ratio.exponential()._asdict(),
        "perplexity_difference": found.difference._asdict(),
        "loss_correlation": found.correlation,
        "kl_divergence": found.mean_divergence._asdict(),
        "kl_divergence_percentiles": by_percent(_DIVERGENCE_PERCENTS, divergences),
        "delta_p": found.mean_delta._asdict(),
        "delta_p_rms": found.rms_delta._asdict(),
        "delta_p_percentiles": by_percent(_DELTA_PERCENTS, found.delta_percentiles(_DELTA_PERCENTS)),
        "same_top": found.same_top._asdict(),
    }


def _row(found: Divergence) -> str:
    cells = [
        f"{found.chunks:4d}",
        plus_minus(found.perplexity, "9.4f"),
        plus_minus(found.log_ratio, "10.5f"),
        plus_minus(found.mean_divergence, "10.5f"),
        plus_minus(found.rms_delta.percent(), "6.3f") + " %",
        plus_minus(found.same_top.percent(), "6.3f") + " %",
    ]
    return "    ".join(cells)


def _perplexity_block(found: Divergence, base_is_bound: bool) -> list[str]:
    lower, upper = (" (lower bound)", " (upper bound)") if base_is_bound else ("", "")
    lines = {
        "Mean PPL(Q)": plus_minus(found.perplexity, "10.6f"),
        "Mean PPL(base)": plus_minus(found.base_perplexity, "10.6f") + lower,
        "Cor(ln(PPL(Q)), ln(PPL(base)))": f"{100 * found.correlation:6.2f}%",
        "Mean ln(PPL(Q)/PPL(base))": plus_minus(found.log_ratio, "10.6f") + upper,
        "Mean PPL(Q)/PPL(base)": plus_minus(found.log_ratio.exponential(), "10.6f") + upper,
        "Mean PPL(Q)-PPL(base)": plus_minus(found.difference, "10.6f") + upper,
    }
    return ["====== Perplexity statistics ======", *(f"{label:30}: {text}" for label, text in lines.items())]


def _divergence_block(found: Divergence) -> list[str]:
    percentiles = zip(_DIVERGENCE_PERCENTS, found.divergence_percentiles(_DIVERGENCE_PERCENTS), strict=True)
    return [
        "====== KL divergence statistics ======",
        f"Mean    KLD: {plus_minus(found.mean_divergence, '10.6f')}",
        *(f"{_label(percent)} KLD: {value:10.6f}" for percent, value in percentiles),
    ]


def _probability_block(found: Divergence) -> list[str]:
    def percent_of(figure: Figure) -> str:
        return plus_minus(figure.percent(), "6.3f", "5.3f") + " %"

    percentiles = zip(_DELTA_PERCENTS, found.delta_percentiles(_DELTA_PERCENTS), strict=True)
    return [
        "====== Token probability statistics ======",
        f"Mean    Δp: {percent_of(found.mean_delta)}",
        *(f"{_label(percent)} Δp: {100 * value:6.3f}%" for percent, value in percentiles),
        f"RMS Δp    : {percent_of(found.rms_delta)}",
        f"Same top p: {percent_of(found.same_top)}",
    ]


def _label(percent: float) -> str:
    return _NAMED_PERCENTS.get(percent, f"{percent:4.1f}%").ljust(7)
