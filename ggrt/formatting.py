"""Write figures and Markdown, for the commands, model cards and notebooks."""

import re
from collections.abc import Iterator, Sequence

# An underscore inside a word, as in Q4_K_M, is no markup. The last three would make a link or an emoji.
_MARKUP = re.compile(r"[\\`*|<>\[\]&~$]|(?<![^\W_])_|_(?![^\W_])|[:@]|(?i:(?<=www))\.")


def size(count: int) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.2f} MiB"


def plus_minus(figure: tuple[float, float], form: str, uncertainty_form: str | None = None) -> str:
    value, uncertainty = figure
    return f"{value:{form}} ± {uncertainty:{uncertainty_form or form}}"


def escaped(line: str) -> str:
    """Return Markdown that shows a line of text as it is, anywhere but at the start of a line."""
    return _MARKUP.sub(r"\\\g<0>", line)


def table(titles: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int = 1) -> Iterator[str]:
    """Yield a Markdown table that lines up in a terminal too. Columns after `text_columns` align right."""
    widths = [max(map(len, column)) for column in zip(titles, *rows, strict=True)]
    rule = ["-" * (width - 1) + ("-" if index < text_columns else ":") for index, width in enumerate(widths)]
    for row in (titles, rule, *rows):
        cells = (
            cell.ljust(width) if index < text_columns else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        yield f"| {' | '.join(cells)} |"
