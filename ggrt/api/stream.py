"""A stream: one reply's text as it is generated, with its tokens and their log-probabilities."""

import copy
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from ggrt.api.reply import FinishReason, Reply
from ggrt.chat.reply import Delta
from ggrt.errors import InputError, refuse
from ggrt.printable import one_line

if TYPE_CHECKING:
    from pydantic import BaseModel

Parsed = TypeVar("Parsed", bound="BaseModel")


@dataclass(frozen=True, kw_only=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int  # of those, which did not have to run
    completion_tokens: int
    # These differ from run to run on the CPU, where the length of a draft follows the clock.
    drafted_tokens: int = field(default=0, compare=False)
    accepted_tokens: int = field(default=0, compare=False)  # of those, which were kept


class Stream(Iterator[str]):
    """Text that is generated as it is read. Only a `Session` makes one.

    It can be left unfinished. It cannot be read on once its session has been given other tokens.
    """

    def __init__(
        self,
        reply: Reply,
        reading: Callable[[Reply | None], AbstractContextManager[Reply]],
        cancel: Callable[[Reply | None], None],
    ) -> None:
        self._reply = weakref.ref(reply)  # the session owns it, so that closing frees everything
        self._reading, self._cancel = reading, cancel
        self._generated = reply.request.generated
        self._finish_reason: FinishReason | None = None
        self._is_chat, self._only_content = reply.parser is not None, reply.is_guided
        self._deltas: deque[Delta] = deque()  # that have yet to be read
        self._message: dict[str, Any] = {}
        self._texts: list[str] = []  # of a completion

    @property
    def finish_reason(self) -> FinishReason | None:
        """Why the text ended, or None until it has.

        That is the model's own "end", a "stop" string, "max_tokens" or a full "context".
        """
        return self._finish_reason

    @property
    def tokens(self) -> list[int]:
        """The ids that have been generated so far, without the one that ends the text."""
        return self._generated.tokens.copy()

    @property
    def logprobs(self) -> list[float]:
        """The model's log-probability of each of `tokens`, before any sampling, if `logprobs` was given."""
        return self._generated.logprobs.copy()

    @property
    def top_logprobs(self) -> list[dict[int, float]]:
        """The `logprobs` likeliest ids at each of `tokens`, with their log-probabilities, likeliest first."""
        return [each.copy() for each in self._generated.top_logprobs]

    @property
    def usage(self) -> Usage:
        generated = self._generated
        return Usage(
            prompt_tokens=generated.prompt_tokens,
            cached_tokens=generated.cached_tokens,
            completion_tokens=len(generated.tokens),
            drafted_tokens=generated.drafts.drafted,
            accepted_tokens=generated.drafts.kept,
        )

    def close(self) -> None:
        """Stop generating for this stream, and leave its room to the others. Dropping it does the same."""
        self._cancel(self._reply())

    def deltas(self) -> Iterator[Delta]:
        """Read the rest of a chat's reply as pieces of reasoning, content and tool calls."""
        if not self._is_chat:
            raise InputError("a completion is only text", "iterate over its stream, or use chat")
        return iter(self._next_delta, None)

    def message(self) -> dict[str, Any]:
        """Read a chat's reply to its end, and return all of it as a message to append to the conversation."""
        deque(self.deltas(), maxlen=0)
        return copy.deepcopy(self._message)

    def parse(self, kind: type[Parsed]) -> Parsed:
        """Read the reply to its end, and return all of its answer as an instance of a Pydantic model."""
        from pydantic import BaseModel, ValidationError

        if not (isinstance(kind, type) and issubclass(kind, BaseModel)):
            refuse("kind", kind, "a subclass of pydantic.BaseModel")
        deque(self, maxlen=0)
        try:
            return kind.model_validate_json(self._message.get("content") or "".join(self._texts))
        except ValidationError as error:
            if self._finish_reason in ("max_tokens", "context"):
                raise InputError(
                    f"the reply was cut short before it was a whole {kind.__name__}",
                    f"use a larger {self._finish_reason}",
                ) from error
            fault = error.errors()[0]
            cause = ": ".join([*map(str, fault["loc"]), fault["msg"]])
            raise InputError(
                one_line(f"the reply is no {kind.__name__} ({cause:.200})"),
                f"ask with Sampling(json_schema={kind.__name__})",
                "try again",
            ) from error

    def __next__(self) -> str:
        if self._only_content:
            return next(delta.text for delta in self.deltas() if delta.kind == "content")
        text = self._read()
        self._deltas.clear()
        if text is None:
            raise StopIteration
        return text

    def _next_delta(self) -> Delta | None:
        while not (self._deltas or self._finish_reason):
            self._read()
        return self._deltas.popleft() if self._deltas else None

    def _read(self) -> str | None:
        """Generate the next piece of text, if there is one, and parse up to there."""
        if self._finish_reason:
            return None
        with self._reading(self._reply()) as reply:
            text = next(reply.texts, None)
            self._deltas += reply.parse(finished=text is None)
            if text is None:
                self._message = reply.parser.message if reply.parser else {}
                self._finish_reason = reply.finish_reason
            elif not self._is_chat:
                self._texts.append(text)
            return text
