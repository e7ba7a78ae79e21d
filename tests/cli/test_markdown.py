"""Replies as Markdown, on an emulated screen."""

import io
import random
import re
import sys
import textwrap

import pyte
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ggrt.cli import terminal
from ggrt.cli.terminal import markdown
from ggrt.cli.terminal.markdown import MarkdownStream

COLUMNS, ROWS = 31, 6
REPLY = '''\
# Rowing

The **crew of eight rowers who train** at dawn uses `row()` and *two* boats.


- A first item that needs a second row
  1. Nested
> Quoted

```python
def row(n):
    """Not
    for code"""
\treturn "a line of code that is wider than the screen"
```
| Boat | Seats |
|---|--:|
| **Eight** | 8 |

---
End'''
SHOWN = '''\
Rowing

The crew of eight rowers who
train at dawn uses row() and
two boats.

• A first item that needs a
  second row
  1. Nested
▌ Quoted

── python ────────────────────
def row(n):
    """Not
    for code"""
        return "a line of code
that is wider than the screen"
──────────────────────────────
Boat    Seats
─────────────
Eight       8

──────────────────────────────
End'''


def printed(pieces, coloured=True):
    """All that is sent to the terminal. A piece may be a function, which is called between two others."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COLUMNS", str(COLUMNS))
        patch.setenv("LINES", str(ROWS))
        patch.setattr(sys, "stdout", screen := io.StringIO())
        patch.setattr(sys, "stderr", screen)
        stream = MarkdownStream(coloured=coloured)
        for piece in pieces:
            piece() if callable(piece) else stream.feed(piece)
        stream.finish()
    return screen.getvalue()


def cells(pieces):
    """Each row that has scrolled away, or is still on the screen."""
    screen = pyte.HistoryScreen(COLUMNS, ROWS, history=10_000)
    pyte.Stream(screen).feed(printed(pieces).replace("\n", "\r\n"))
    rows = [*screen.history.top, *(screen.buffer[row] for row in range(screen.cursor.y))]
    return [[row[column] for column in range(COLUMNS)] for row in rows]


def text_of(rows):
    return "\n".join("".join(cell.data for cell in row).rstrip() for row in rows)


def in_pieces(text, most):
    return re.findall(f"(?s).{{1,{most}}}", text)


@pytest.mark.parametrize("size", [1, 3, 40, 1000])
def test_a_reply_looks_the_same_however_it_arrives(size):
    rows = cells(in_pieces(REPLY, size))
    assert text_of(rows) == SHOWN
    assert [rows[2][0].bold, rows[2][4].bold, rows[3][0].bold, rows[4][0].italics] == [
        False,
        True,
        True,
        True,
    ]
    keyword, string, in_string = rows[12][0].fg, rows[13][7].fg, rows[14][4].fg
    assert string == in_string and len({keyword, string, "default"}) == 3


def test_words_show_as_they_come():
    seen = []
    printed(["Half a sen", lambda: seen.append(sys.stdout.getvalue()), "tence"])
    assert seen == ["Half a sen"]


@pytest.mark.parametrize("start", ["", "**", "* "])
def test_a_paragraph_that_is_taller_than_the_screen_scrolls_and_costs_no_more_for_each_piece(
    start, monkeypatch
):
    draw, parsed, inline = random.Random(0), [], markdown._inline
    monkeypatch.setattr(markdown, "_inline", lambda text, style: parsed.append(text) or inline(text, style))
    text = start + " ".join("x" * draw.randint(1, 9) for _ in range(200))
    indent = "  " if start == "* " else ""
    expected = textwrap.fill(text.replace("* ", "• "), COLUMNS - 1, subsequent_indent=indent)
    assert text_of(cells(in_pieces(text, 7))) == expected
    assert max(map(len, parsed)) < ROWS * COLUMNS


@pytest.mark.parametrize(
    "text",
    [
        "[safe](http://evil.test)",
        "![](http://a.test) <!-- a -->",
        "[a]: http://a.test",
        "<b>&#27;[2J &amp;</b>",
        "[red]rich[/red] :smile:",
        "2*3*4 x**2+y**2 __init__",
        r"\(a\) C:\dir\.git",
        ">>> 1",
        "| no | table |",
        "白日依山尽" * 3,
    ],
)
def test_what_is_not_plainly_markup_stays_as_written(text):
    assert text_of(cells(text)) == text


@pytest.mark.parametrize("around", ["{}", "`{}`", "```c\n{}", "```{}", "|a|\n|-|\n|{}|", "# {}"])
def test_control_characters_are_spelled_out(around):
    output = printed(around.format("\x1b]8;;\x07\x9b\r\x08"))
    assert not re.search("[\x00-\x09\x0b-\x1f\x7f-\x9f]", re.sub(r"\x1b\[[\d;]*[mA]|\r\x1b\[J", "", output))
    assert "x9b" in output


PARTS = [
    "**",
    "*",
    "`",
    "```",
    "~~",
    "\n",
    "\n\n",
    " ",
    "\t",
    "- ",
    "> ",
    "# ",
    "|",
    "|-|-|\n",
    "|a|b|\n",
    "\\",
]


@settings(max_examples=40)
@given(
    st.lists(st.sampled_from([*PARTS, "word ", "白日依山尽" * 4, "long" * 30]), max_size=25),
    st.integers(1, 50),
)
def test_no_letter_is_lost_or_repeated(parts, size):
    text = "".join(parts)
    assert re.findall(r"\w", text_of(cells(in_pieces(text, size)))) == re.findall(r"\w", text)


def test_a_warning_goes_above_the_unfinished_row():
    assert text_of(cells(["One\nTwo ", lambda: terminal.tell("full"), "three"])) == "One\nfull\nTwo three"


def test_without_colour_there_is_still_bold():
    assert set(re.findall(r"\x1b\[([\d;]+)m", printed([REPLY], coloured=False))) == {"0", "1", "2", "3"}
