"""The files that a comparison is written to."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ggrt.comparing import card, plot
from ggrt.comparing.run import Comparison
from ggrt.datasets.corpus import Corpus


@contextmanager
def claimed(
    markdown: Path | None, image: Path | None, corpus: Corpus
) -> Iterator[Callable[[Comparison], None]]:
    """Claim a card and a plot before the run, and yield the function that writes them after it."""
    with ExitStack() as claims:
        card_output = claims.enter_context(card.output_for(markdown, corpus.paths)) if markdown else None
        plot_output = claims.enter_context(plot.output_for(image)) if image else None

        def write(comparison: Comparison) -> None:
            if plot_output:
                plot.draw(comparison, plot_output)
            if card_output:
                card.write(comparison, card_output, image)

        yield write
