"""End a reply's reasoning after so many tokens, by making the model write the markup that closes it."""

import codecs
from collections import deque
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggrt.chat.reader import Reader, Syntax
from ggrt.sampling.constraints.constraint import Guide
from ggrt.tokenizer import Tokenizer


class Budget(NamedTuple):
    tokens: int  # of reasoning, each time that it opens
    message: str = ""  # which then ends it


class BudgetGuide:
    """Follows a reply as the parser does. Until the budget is spent, it allows whatever `inner` does."""

    def __init__(self, budget: Budget, syntax: Syntax, tokenizer: Tokenizer, inner: Guide | None) -> None:
        self._budget, self._syntax, self._tokenizer, self._inner = budget, syntax, tokenizer, inner
        self.start()

    def start(self) -> None:
        if self._inner:
            self._inner.start()
        self._reader, self._decoder = Reader(self._syntax), codecs.getincrementaldecoder("utf-8")("replace")
        self._spent, self._closing = 0, deque[int]()  # the tokens that must come next
        self._close_if_spent()

    @property
    def satisfied(self) -> bool:
        return not self._closing and (self._inner is None or self._inner.satisfied)

    def allows(self, token: int) -> bool:
        if self._closing:
            return token == self._closing[0]
        return self._inner is None or self._inner.allows(token)

    def allowed(self) -> NDArray[np.bool_]:
        if self._closing:
            return np.equal(np.arange(self._tokenizer.size), self._closing[0])
        return self._inner.allowed() if self._inner else np.ones(self._tokenizer.size, np.bool_)

    def advance(self, token: int) -> None:
        if self._inner:
            self._inner.advance(token)
        was_reasoning, symbol = self._reader.style, self._syntax.alphabet.symbols.get(token)
        self._reader.feed(symbol or self._decoder.decode(self._tokenizer.piece(token)))
        self._spent = self._spent + 1 if was_reasoning and self._reader.style else 0
        if self._closing:
            self._closing.popleft()
        self._close_if_spent()

    def _close_if_spent(self) -> None:
        """Line up the closing tokens, unless that would cut a character, some markup or a tool call."""
        style, (partial_character, _) = self._reader.style, self._decoder.getstate()
        is_spent = style and self._spent >= self._budget.tokens
        if style and is_spent and not (self._closing or partial_character or self._reader.unread.strip()):
            parts = (self._budget.message, False), (style.closing, True)
            self._closing.extend(self._tokenizer.encode_parts(parts, add_special=False))
        in_call = self._closing and self._inner and not self._inner.allows(self._closing[0])
        if in_call or not style:
            self._closing.clear()
