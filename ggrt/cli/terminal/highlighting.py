"""Colour a block of code, a line at a time."""

from contextlib import suppress

from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.token import Keyword, Name
from pygments.util import ClassNotFound
from rich.syntax import Syntax
from rich.text import Text

_THEME = Syntax.get_theme("ansi_dark")  # of the terminal's own sixteen colours
_LONGEST_LINE = 400  # characters; some lexers take quadratic time
# Earlier lines are read again with each new one, since a string or a comment may have begun in them.
_USUAL_CONTEXT, _MOST_CONTEXT = 500, 4000  # characters


class Highlighter:
    def __init__(self, language: str) -> None:
        self._lexer: Lexer | None = None
        self._context = ""
        with suppress(ClassNotFound):
            self._lexer = get_lexer_by_name(language, stripnl=False)

    def line(self, line: str) -> Text:
        text = Text(line)
        if not self._lexer or len(line) > _LONGEST_LINE:
            return text
        start, kinds = -len(self._context), []
        self._context += f"{line}\n"
        for kind, token in self._lexer.get_tokens(self._context):
            end = start + len(token)
            if end > 0 and token.strip():
                text.stylize(_THEME.get_style_for_token(kind), max(start, 0), end)
                kinds.append(kind)
            start = end
        starts_as_code = bool(kinds) and kinds[0][:1] in (Keyword, Name)
        if len(self._context) > (_USUAL_CONTEXT if starts_as_code else _MOST_CONTEXT):
            self._context = f"{line}\n"
        return text
