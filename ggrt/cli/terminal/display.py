"""How a model's text looks on the screen."""

import itertools
import os
import sys
from collections.abc import Iterable, Iterator, Sequence

from ggrt.cli import terminal
from ggrt.cli.options.prompt import Showing
from ggrt.generate.generator import Generator
from ggrt.generate.stops import Piece
from ggrt.generate.text import stream_text

_PROMPT, _DIM = "33", "2"
# Of the terminal's own sixteen colours, which suit its background: by the least probability that gets each.
_BY_PROBABILITY = (0.7, "32"), (0.3, "36"), (0.1, "33"), (0.01, "31"), (0.0, "35")
LEGEND = "probability: green from 70%, cyan from 30%, yellow from 10%, red from 1%, magenta below"


def uses_colour(choice: str) -> bool:
    return choice == "on" or (choice == "auto" and _is_a_screen() and not os.environ.get("NO_COLOR"))


def _is_a_screen() -> bool:
    return sys.stdout.isatty() and terminal.understands_escapes()


class Display:
    def __init__(self, generator: Generator, showing: Showing, *, reasoning_apart: bool) -> None:
        self.coloured = uses_colour(showing.color)
        self._generator, self._special = generator, showing.special
        self._reasoning_apart = reasoning_apart
        # Each of these asks for the very characters that the model wrote.
        exact = showing.show_probs or showing.special or showing.simple_io or generator.sampling.constrained
        self._markdown = showing.markdown and not exact and _is_a_screen()
        if showing.show_probs and self.coloured:
            terminal.note(LEGEND)
        elif showing.show_probs:
            terminal.warning("--show-probs needs colours, which are off here; add --color on")

    def prompt(self, tokens: Sequence[int]) -> None:
        """Show the prompt.

        As in llama.cpp, SentencePiece's leading space shows, and control tokens do not.
        """
        text = "".join(stream_text(self._generator.tokenizer, tokens, special=self._special))
        terminal.write(text, _PROMPT if self.coloured else "")

    def stream(self, pieces: Iterable[Piece]) -> str:
        """Show pieces as they come, and return their text without its control tokens."""
        texts = []
        for piece in self._marked(pieces):
            if not piece.control:
                texts.append(piece.text)
            if self._special or not piece.control:
                terminal.write(piece.text, _style(piece) if self.coloured else "")
        if self._special and (ending := self._generator.ending) is not None:
            terminal.write("".join(stream_text(self._generator.tokenizer, [ending], special=True)))
        return "".join(texts)

    def reply(self, pieces: Iterable[Piece]) -> str:
        """Show a chat's reply as `stream` does, or on a terminal as Markdown, and end its line."""
        if self._markdown:
            return "".join(self._laid_out(piece for piece in self._marked(pieces) if not piece.control))
        text = self.stream(pieces)
        terminal.write("\n")
        return text

    def _marked(self, pieces: Iterable[Piece]) -> Iterable[Piece]:
        return pieces if self._reasoning_apart else (piece._replace(reasoning=False) for piece in pieces)

    def _laid_out(self, pieces: Iterable[Piece]) -> Iterator[str]:
        from ggrt.cli.terminal.markdown import MarkdownStream

        for reasoning, part in itertools.groupby(pieces, lambda piece: piece.reasoning):
            stream = MarkdownStream(coloured=self.coloured, dim=reasoning)
            try:
                for piece in part:
                    stream.feed(piece.text)
                    yield piece.text
            finally:
                stream.finish()


def _style(piece: Piece) -> str:
    parts = [_DIM] if piece.reasoning else []
    if piece.probability is not None:
        parts.append(next(colour for least, colour in _BY_PROBABILITY if piece.probability >= least))
    return ";".join(parts)
