"""Lay out Markdown for a terminal while it streams.

A row that is finished is printed once, and scrolls away like any other output. Only the last few rows are
drafts, which the next piece of text replaces. So a piece costs the same however long the reply is.

Nothing that the model wrote is hidden but the marks themselves. Links, HTML and entities stay as written.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from markdown_it import MarkdownIt
from rich import box
from rich.cells import chop_cells
from rich.color import ColorSystem
from rich.console import Console, JustifyMethod
from rich.segment import Segment
from rich.style import Style
from rich.table import Table
from rich.text import Text

from ggrt.cli import terminal
from ggrt.cli.terminal.highlighting import Highlighter

_DRAFT_ROWS = 8
_TABLE_ROWS = 200  # that are held back until the widths of their columns are known
_LEAST_COLUMN = 8  # cells
_RULE_WIDTH = 40

_FENCE = re.compile(r"( *)(`{3,}|~{3,})([^`]*)")
_RULE = re.compile(r" {0,3}([-*_]) *(?:\1 *){2,}")
_MARGIN = re.compile(r"(?P<quotes>(?:> |>$)*)(?:(?P<heading>#{1,6} +)|(?P<item>\s*(?:[-*+] |\d{1,9}[.)] )?))")
_CELL_EDGE = re.compile(r"(?<!\\)\|")
_ALIGNMENT = re.compile(r"(:?)-+(:?)")
_OPERAND = re.compile(r"[A-Za-z0-9)\]]")
_OPEN_MARK = re.compile(r"[*`]|~~")

_INLINE = MarkdownIt("zero").enable(["backticks", "emphasis", "strikethrough", "escape"]).disable("text_join")
_EMPHASES = {"em": Style(italic=True), "strong": Style(bold=True), "s": Style(strike=True)}
_CODE, _MARK = Style(color="cyan", bold=True), Style(dim=True)
_HEADING = Style(color="magenta", bold=True)


@dataclass
class _Paragraph:
    """A line of prose. Its text starts with the first row that is not printed yet."""

    margin: Text  # of that row
    later_margin: Text
    style: Style
    text: Text = field(default_factory=Text)


class MarkdownStream:
    def __init__(self, *, coloured: bool, dim: bool = False) -> None:
        self._console = Console(force_terminal=True)  # for the size and for layout: it prints nothing
        self._coloured, self._style = coloured, Style(dim=dim or None)
        self._width = self._most_rows = 0
        self._source = ""  # of the unfinished line, less what `_paragraph` has taken
        self._paragraph: _Paragraph | None = None
        self._code: tuple[re.Match[str], Highlighter] | None = None  # with its opening fence
        self._table: list[str] = []
        self._blank = False  # whether an empty row is due before the next
        self._started = False

    def feed(self, text: str) -> None:
        self._measure()
        *ended, rest = (self._source + terminal.escaped(text).replace("\r", "")).split("\n")
        finished = [row for line in ended for row in self._line(line)]
        self._source = rest
        if self._code or rest.lstrip().startswith("|") or (self._table and not rest.strip()):
            drafts = self._as_written([*self._table, rest] if rest else self._table)
        else:
            finished += self._end_table()
            settled, drafts = self._unfinished_prose()
            finished += settled
        if drafts:
            finished += self._spaced([])
        terminal.redraw(self._painted(finished), self._painted(drafts))

    def finish(self) -> None:
        """Print the rest, and leave the cursor at the start of a row."""
        self._measure()
        rows = self._line(self._source) if self._source or self._paragraph else []
        terminal.redraw(self._painted(rows + self._end_table()), [])

    def _measure(self) -> None:
        width, height = self._console.size
        # Terminals disagree on where the cursor is after a full row, so the last column stays empty.
        self._width, self._most_rows = max(width - 1, 4), max(min(height - 1, _DRAFT_ROWS), 1)

    def _line(self, line: str) -> list[Text]:
        """Return the rows that a whole line finishes."""
        if self._paragraph:
            paragraph, self._paragraph = self._paragraph, None
            return self._spaced(self._rows(paragraph, line)[0])
        if self._code:
            return [self._code_line(line, *self._code)]
        if line.lstrip().startswith("|"):
            self._table.append(line)
            return self._end_table() if len(self._table) == _TABLE_ROWS else []
        rows = self._end_table()
        if not line.strip():
            self._blank = self._started
            return rows
        if fence := _FENCE.fullmatch(line):
            self._code = fence, Highlighter(fence[3].strip().partition(" ")[0])
            return rows + self._spaced([self._rule(fence[3].strip())])
        return rows + self._spaced([self._rule()] if _RULE.fullmatch(line) else self._prose(line))

    def _spaced(self, rows: list[Text]) -> list[Text]:
        blank, self._blank, self._started = self._blank, False, True
        return [Text(), *rows] if blank else rows

    def _code_line(self, line: str, fence: re.Match[str], highlighter: Highlighter) -> Text:
        """Return a line of code whole. The terminal wraps it, so a copy of it has the same characters."""
        indent, marks, _ = fence.groups()
        if line.strip().startswith(marks) and not line.strip().strip(marks[0]):
            self._code = None
            return self._rule()
        return highlighter.line(line.removeprefix(indent))

    def _rule(self, title: str = "") -> Text:
        return Text((f"── {title} " if title else "").ljust(min(self._width, _RULE_WIDTH), "─"), _MARK)

    def _as_written(self, lines: list[str]) -> list[Text]:
        """Return the last rows of some lines."""
        ends = (line[-self._most_rows * self._width :].expandtabs() for line in lines[-self._most_rows :])
        return [Text(row) for end in ends for row in chop_cells(end, self._width)][-self._most_rows :]

    def _prose(self, line: str) -> list[Text]:
        return self._rows(*self._opened(line))[0]

    def _opened(self, line: str) -> tuple[_Paragraph, str]:
        """Split a line into its margin and its text."""
        match = _MARGIN.match(line)
        assert match
        bars, item = "▌ " * match["quotes"].count(">"), (match["item"] or "").expandtabs(4)
        if len(bars + item) > self._width // 2:
            return _Paragraph(Text(), Text(), Style()), line
        margin, later = (
            Text.assemble((bars, _MARK), each) for each in (re.sub("[-*]", "•", item), " " * len(item))
        )
        return _Paragraph(margin, later, _HEADING if match["heading"] else Style()), line[match.end() :]

    def _rows(self, paragraph: _Paragraph, source: str) -> tuple[list[Text], Text]:
        """Wrap a paragraph that goes on with `source`. Return its rows, and the last without its margin."""
        text = paragraph.text + _inline(source, paragraph.style)
        first, *others = wrapped = text.wrap(self._console, max(self._width - len(paragraph.margin), 2))
        return [paragraph.margin + first, *(paragraph.later_margin + row for row in others)], wrapped[-1]

    def _unfinished_prose(self) -> tuple[list[Text], list[Text]]:
        """Return the rows of the unfinished line that cannot change any more, and the others."""
        if not (self._paragraph or self._source.strip()):
            return [], []
        paragraph, source = (self._paragraph, self._source) if self._paragraph else self._opened(self._source)
        rows, _ = self._rows(paragraph, source)
        if len(rows) == 1:
            return [], rows
        cut = source.rfind(" ")
        if cut < 0 or len(source) - cut > self._width // 2:
            cut = len(source)
        settled, last = self._rows(paragraph, source[:cut])
        # A mark that closes later takes its opening away, and so moves the words between them.
        if len(rows) <= self._most_rows and any(_OPEN_MARK.search(row.plain) for row in settled):
            return [], rows
        margin = paragraph.later_margin if settled[:-1] else paragraph.margin
        self._paragraph = _Paragraph(margin, paragraph.later_margin, paragraph.style, last)
        self._source = source[cut:]
        return self._spaced(settled[:-1]), self._rows(self._paragraph, self._source)[0][-self._most_rows :]

    def _end_table(self) -> list[Text]:
        lines, self._table = self._table, []
        if not lines:
            return []
        if not (table := _table(lines, self._width)):
            return self._spaced([row for line in lines for row in self._prose(line)])
        rows = self._console.render_lines(table, self._console.options.update(width=self._width), pad=False)
        return self._spaced([Text.assemble(*((text, style or "") for text, style, _ in row)) for row in rows])

    def _painted(self, rows: Iterable[Text]) -> list[str]:
        return ["".join(self._escape_codes(row)) for row in rows]

    def _escape_codes(self, row: Text) -> Iterator[str]:
        for text, own, _ in Segment.simplify(row.render(self._console)):
            style = self._style + self._console.get_style(own or row.style)
            yield (style if self._coloured else style.without_color).render(
                text, color_system=ColorSystem.STANDARD
            )


def _inline(source: str, style: Style) -> Text:
    """Style emphasis and code. Marks that belong to a name or a formula, as in __init__ or 2*3*4, stay."""
    text, styles = Text(), [style]
    shown: list[str] = []  # for each emphasis that is open, the mark if it stays
    for token in _INLINE.parseInline(source)[0].children or ():
        if token.nesting > 0:
            stays = "_" in token.markup or _OPERAND.fullmatch(text.plain[-1:])
            shown.append(token.markup if stays else "")
            styles.append(styles[-1] if stays else styles[-1] + _EMPHASES[token.tag])
            text.append(shown[-1], styles[-1])
        elif token.nesting < 0:
            text.append(shown.pop(), styles.pop())
        elif token.type == "code_inline":
            text.append(token.content, styles[-1] + _CODE)
        elif token.type == "text_special" and token.content not in "*_`|":  # as in LaTeX's \(, or a path
            text.append(token.markup, styles[-1])
        else:
            text.append(token.content, styles[-1])
    return text


def _table(lines: list[str], width: int) -> Table | None:
    """Return the table that some lines make, if they do and it has room."""
    rows = [[cell.strip() for cell in _CELL_EDGE.split(line.strip()[1:].removesuffix("|"))] for line in lines]
    alignments = [match for cell in rows[1] if (match := _ALIGNMENT.fullmatch(cell))] if rows[1:] else []
    if {len(row) for row in rows} != {len(alignments)} or len(alignments) * _LEAST_COLUMN > width:
        return None
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, border_style=_MARK)
    for heading, (left, right) in zip(rows[0], (match.groups() for match in alignments), strict=True):
        justify: JustifyMethod = "left" if not right else "center" if left else "right"
        table.add_column(_inline(heading, Style()), justify=justify, overflow="fold")
    for row in rows[2:]:
        table.add_row(*(_inline(cell, Style()) for cell in row))
    return table
