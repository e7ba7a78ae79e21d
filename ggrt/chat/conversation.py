"""A chat: its history, and how that is kept within the context."""

import logging
from bisect import bisect_left
from collections import abc
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ggrt.chat.budget import BudgetGuide
from ggrt.chat.prompt import ChatPrompt, ChatRequest, prepare
from ggrt.chat.reasoning import mark_reasoning
from ggrt.chat.template import ChatTemplate
from ggrt.errors import ContextFullError, InputError, larger
from ggrt.generate.generator import Generator
from ggrt.generate.request import Finish
from ggrt.generate.stops import Piece, before_stop
from ggrt.runtime.state.prefixes import common_prefix
from ggrt.sampling.constraints.constraint import constraint
from ggrt.tokenizer.utf8 import to_text

# When turns must go, enough go to leave this share of the context free, or this many tokens if that is less.
_ROOM_SHARE = 1 / 4
_ROOM_TOKENS = 512
_PROMPT_END_TOKENS = 8  # enough to spell a mark that opens reasoning

_log = logging.getLogger("ggrt")


class Turn(NamedTuple):
    question: str
    reply: str


def messages_of(system: str | None, turns: Iterable[Turn]) -> list[dict[str, str]]:
    messages = [] if system is None else [{"role": "system", "content": system}]
    for question, reply in turns:
        messages += [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
    return messages


class Conversation:
    """A chat's history and its replies.

    All of it is rendered each time, since a template may rewrite earlier turns.
    """

    def __init__(
        self,
        generator: Generator,
        template: ChatTemplate,
        system: str | None = None,
        *,
        stops: Sequence[str] = (),
        keep: int | None = 0,
    ) -> None:
        """Start an empty conversation.

        Turns that begin in the first `keep` tokens, or with -1 the first turn, are the last to be dropped.
        With None, no turn is dropped.
        """
        self.system = system
        self.request = ChatRequest([])  # what each prompt asks for, besides its messages
        self.turns: list[Turn] = []
        self.dropped = range(0)  # the turns that the model no longer sees
        self._dropped_before: dict[int, range] = {}  # each turn, so that taking it back costs no others
        self._generator = generator
        self._template = template
        self._stops = [*stops] if generator.sampling.constrained else [*stops, *template.stops]
        self._keep = keep

    def restart(self, turns: Iterable[Turn] = ()) -> None:
        self.turns, self.dropped = list(turns), range(0)
        self._dropped_before.clear()

    def reply(self, question: str, max_tokens: int | None = None) -> abc.Generator[Piece, None, None]:
        """Stream the reply. If it is interrupted or closed early, the history keeps what was said."""
        dropped, said, finished = self.dropped, [], False
        try:
            for piece in self._reply_pieces(question, max_tokens):
                if not piece.control:
                    said.append(piece.text)
                yield piece
            finished = True
        finally:
            if said or finished:
                self._dropped_before[len(self.turns)] = dropped
                self.turns.append(Turn(question, "".join(said)))
            else:
                self.dropped = dropped

    def undo(self) -> Turn:
        if not self.turns:
            raise InputError("there is no reply yet", "send a message first")
        turn = self.turns.pop()
        self.dropped = self._dropped_before.get(len(self.turns), range(0))
        return turn

    def reply_again(self, max_tokens: int | None = None) -> abc.Generator[Piece, None, None]:
        """Generate the last reply again. The old one stays unless the new one says something."""
        dropped, last, count = self.dropped, self.undo(), len(self.turns)
        try:
            yield from self.reply(last.question, max_tokens)
        finally:
            if len(self.turns) == count:
                self.turns.append(last)
                self.dropped = dropped

    def prompt_for(self, question: str) -> list[int]:
        return self._prompt(self.dropped, question)

    def least_tokens(self, question: str) -> int:
        """Count the tokens of a question's prompt once every turn has been dropped."""
        return len(self._prompt(range(len(self.turns)), question))

    def _reply_pieces(self, question: str, max_tokens: int | None) -> Iterator[Piece]:
        self._generator.check_length(self.system or "", "the system message")
        self._generator.check_length(question, "this message")
        prompt, tokenizer = self._fitted_prompt(question, ()), self._generator.tokenizer
        if budget := self.request.budget:
            syntax = self._prepared(self.dropped, question).syntax
            answer = constraint(self._generator.sampling, tokenizer)
            self._generator.sampler.follow(BudgetGuide(budget, syntax, tokenizer, answer))
        ending = b"".join(tokenizer.piece(token, special=True) for token in prompt[-_PROMPT_END_TOKENS:])
        pieces = self._generator.pieces(self._reply_tokens(prompt, question, max_tokens))
        pieces = before_stop(pieces, self._stops)
        # What a grammar allows is the answer, even where the prompt has opened reasoning.
        return mark_reasoning(pieces, "" if self._generator.sampling.constrained else to_text(ending))

    def _reply_tokens(self, prompt: list[int], question: str, max_tokens: int | None) -> Iterator[int]:
        said: list[int] = []
        while True:
            left = None if max_tokens is None else max_tokens - len(said)
            for token in self._generator.tokens(prompt, left, resumed=bool(said)):
                said.append(token)
                yield token
            if self._generator.finish is not Finish.FULL or self._keep is None:
                return
            if len(self.dropped) == len(self.turns):
                return
            prompt = self._fitted_prompt(question, said)

    def _fitted_prompt(self, question: str, said: Sequence[int]) -> list[int]:
        """Return the prompt with the reply so far, dropping the oldest turns if it does not fit."""
        context, count = self._generator.context, len(self.turns)
        if (prompt := self._within(context - len(said), self.dropped, question)) is not None:
            return [*prompt, *said]
        if (alone := self.least_tokens(question)) > context:
            raise ContextFullError(
                f"this message makes a prompt of {alone} tokens, and the context holds {context}",
                "shorten it or the system message" if self.system else "shorten it",
                larger("context"),
            )
        if self._keep is None:
            raise ContextFullError(
                f"the context of {context} is full", "use /clear or /undo, or leave out --no-context-shift"
            )
        most = context - len(said) - min(int(context * _ROOM_SHARE), _ROOM_TOKENS)
        first = self.dropped.start if self.dropped else self._kept_turns(self._keep)
        if first and self._within(most, range(first, count), question) is None:
            first = 0
        ends = range(max(first, self.dropped.stop if self.dropped else 0), count)
        end = ends.start + bisect_left(
            ends, True, key=lambda end: self._within(most, range(first, end), question) is not None
        )
        lost, self.dropped = end - first - len(self.dropped), range(first, end)
        _log.warning(
            "the context is full, so the oldest %s dropped", f"{lost} turns were" if lost > 1 else "turn was"
        )
        return [*self._prompt(self.dropped, question), *said]

    def _kept_turns(self, tokens: int) -> int:
        count = len(self.turns)
        if tokens <= 0:
            return min(-tokens, count)
        whole = self._prompt(range(0), "")
        return bisect_left(
            range(count), tokens, key=lambda turn: common_prefix(self._prompt(range(turn, count), ""), whole)
        )

    def _within(self, most: int, dropped: range, question: str) -> list[int] | None:
        """Return the prompt, or None if it has over `most` tokens. A loaded history can be of any length."""
        try:
            prompt = self._prepared(dropped, question, max(most, 1)).tokens
        except ContextFullError:
            return None
        return prompt if len(prompt) <= most else None

    def _prompt(self, dropped: range, question: str) -> list[int]:
        return self._prepared(dropped, question).tokens

    def _prepared(self, dropped: range, question: str, most: int | None = None) -> ChatPrompt:
        messages = messages_of(self.system, self.turns[: dropped.start] + self.turns[dropped.stop :])
        request = replace(self.request, messages=[*messages, {"role": "user", "content": question}])
        return prepare(request, self._template, self._generator.tokenizer, self._generator.sampling, most)
