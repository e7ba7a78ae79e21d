"""A session: a model's cache, and the calls that run tokens through it."""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggrt import forking
from ggrt.api import arguments
from ggrt.api.arguments import Tokens
from ggrt.api.boundary import PublicCall
from ggrt.api.chatting import Messages, Reasoning, Tools, Variables, chat_prompt, steered
from ggrt.api.loaded import session_work
from ggrt.api.model import Model
from ggrt.api.reply import Prompt, Reply, ReplyLimits
from ggrt.api.resource import Resource, finish_closing, when_dropped
from ggrt.api.scoring import Score, scores
from ggrt.api.stream import Stream
from ggrt.chat.prompt import ChatRequest
from ggrt.errors import InputError, refuse
from ggrt.generate.loop import Loop
from ggrt.runtime.runner import Span
from ggrt.runtime.sharing import SharedModel
from ggrt.sampling.settings import Sampling
from ggrt.scheduler.work import Want


class _Open:
    """What a session holds until it is closed."""

    def __init__(self, shared: SharedModel, loop: Loop) -> None:
        self.shared, self.loop, self.runner = shared, loop, loop.runner
        self.sequence = loop.runner.open()
        self.replies: set[Reply] = set()  # of the streams that may go on
        self._readers: dict[weakref.ref[Stream], Reply] = {}
        self._dropped: list[weakref.ref[Stream]] = []

    def watch(self, stream: Stream, reply: Reply) -> Stream:
        """Let a stream be read until it is dropped. The callback is native, so it cannot swallow a Ctrl-C."""
        self.replies.add(reply)
        self._readers[weakref.ref(stream, self._dropped.append)] = reply
        return stream

    def cancel(self, reply: Reply | None) -> None:
        if reply in self.replies:
            self.replies.remove(reply)
            if not reply.request.generated.is_over:
                length = self.loop.asked_length(self.sequence)
                self.loop.remove(reply.request)
                self.sequence.truncate(length)

    def cancel_dropped(self) -> None:
        while self._dropped:
            self.cancel(self._readers.pop(self._dropped.pop(), None))

    def cancel_replies(self) -> None:
        """End every stream, and finish any change to the cache that a Ctrl-C cut short."""
        self.replies, self._readers, self._dropped = set(), {}, []
        length = self.loop.asked_length(self.sequence)
        self.loop.clear()
        self.sequence.truncate(length)


class Session(Resource):
    """A sequence of tokens and its cache, which can also serve many prompts at once. Threads take turns."""

    def __init__(self, model: Model, *, context: int | None = None, parallel: int | None = None) -> None:
        """Take all the memory that `parallel` times `context` tokens will need, or raise OutOfMemoryError."""
        if not isinstance(model, Model):
            refuse("model", model, "a ggrt.Model")
        self._model, loaded = model, model._loaded  # a model that is dropped would close
        self._context = arguments.optional_count("context", context) or model.context
        parallel = model.parallel if parallel is None else arguments.parallel(parallel)
        self._lock = forking.lock()
        finish_closing()
        with PublicCall(), loaded.lock:
            shared = loaded.shared
            work = session_work(shared.header.graph, shared.settings, self._context, parallel)
            runner = shared.open(shared.plan(work))
            self._open: _Open | None = _Open(shared, Loop(runner))
            self._finalizer = when_dropped(self, partial(shared.release, runner))
            loaded.sessions.add(self)
            shared.header.note_context(self._context)

    @property
    def context(self) -> int:
        """The most tokens that it holds."""
        return self._context

    @property
    def tokens(self) -> list[int]:
        """A copy of the tokens that it holds."""
        with self._locked() as held:
            return held.sequence.tokens[: held.loop.asked_length(held.sequence)]

    def feed(self, tokens: Tokens, *, all_positions: bool = False) -> NDArray[np.float32]:
        """Append tokens, and return the logits for the next one: (vocabulary,).

        With `all_positions`, return those that follow each of them: (tokens, vocabulary).
        """
        tokens = arguments.tokens("tokens", tokens)
        with self._locked() as held:
            held.cancel_replies()
            length = len(held.sequence.tokens)
            try:
                if not (all_positions and tokens):
                    return held.runner.feed(held.sequence, tokens)
                span = Span.appending(held.sequence, tokens, len(tokens))
                return held.runner.step([span], Want.LOGITS).logits()
            except BaseException:
                held.sequence.truncate(length)  # so that the call can be repeated
                raise

    def score(self, context: str | Tokens, continuations: Sequence[str | Tokens]) -> list[Score]:
        """Return how likely each continuation is after `context`, which runs once for them all.

        The context replaces what the session holds, and a common start is reused.
        """
        with self._locked() as held:
            held.cancel_replies()
            return scores(held.loop, held.sequence, context, continuations)

    def truncate(self, length: int) -> None:
        """Forget all but the first `length` tokens."""
        length = arguments.whole("length", length, 0)
        with self._locked() as held:
            held.cancel_replies()
            held.sequence.truncate(length)

    def complete(
        self,
        prompt: str | Tokens,
        *,
        max_tokens: int | None = None,
        stop: str | Sequence[str] = (),
        sampling: Sampling | None = None,
        logprobs: int | None = None,
    ) -> Stream:
        """Continue a text, or tokens. They replace what the session holds, and a common start is reused.

        With `logprobs`, the stream records each token's log-probability, and that many of the likeliest.
        """
        limits, sampling = ReplyLimits.checked(max_tokens, stop, logprobs), arguments.sampling(sampling)
        return self._start([self._completion("prompt", prompt)], limits, [sampling], alone=True)[0]

    def chat(
        self,
        messages: Messages,
        *,
        max_tokens: int | None = None,
        stop: str | Sequence[str] = (),
        sampling: Sampling | None = None,
        reasoning: Reasoning = None,
        logprobs: int | None = None,
        tools: Tools | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
        reasoning_budget: int | None = None,
        chat_template_kwargs: Variables | None = None,
    ) -> Stream:
        """Reply to a whole conversation, in which messages and tools have OpenAI's form.

        A common start is reused. By default the model may use `reasoning`, except under a grammar.
        """
        limits, sampling = ReplyLimits.checked(max_tokens, stop, logprobs), arguments.sampling(sampling)
        request = ChatRequest(messages, tools, tool_choice, parallel_tool_calls)
        request = steered(request, chat_template_kwargs, reasoning_budget)
        prompt = self._chat("messages", request, sampling, reasoning)
        return self._start([prompt], limits, [sampling], alone=True)[0]

    def complete_many(
        self,
        prompts: Sequence[str | Tokens],
        *,
        max_tokens: int | None = None,
        stop: str | Sequence[str] = (),
        sampling: Sampling | Sequence[Sampling] | None = None,
        logprobs: int | None = None,
    ) -> list[Stream]:
        """Continue several prompts together. Reading any of their streams generates for all of them.

        `sampling` is for all, or a list with one for each. The session holds no tokens afterwards.
        """
        limits, prompts = ReplyLimits.checked(max_tokens, stop, logprobs), arguments.many("prompts", prompts)
        samplings = arguments.samplings(sampling, len(prompts))
        encoded = [self._completion(f"prompts[{index}]", prompt) for index, prompt in enumerate(prompts)]
        return self._start(encoded, limits, samplings, alone=False)

    def chat_many(
        self,
        chats: Sequence[Messages],
        *,
        max_tokens: int | None = None,
        stop: str | Sequence[str] = (),
        sampling: Sampling | Sequence[Sampling] | None = None,
        reasoning: Reasoning = None,
        logprobs: int | None = None,
        tools: Tools | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
        reasoning_budget: int | None = None,
        chat_template_kwargs: Variables | None = None,
    ) -> list[Stream]:
        """Reply to several conversations together, as `complete_many` continues prompts."""
        limits, chats = ReplyLimits.checked(max_tokens, stop, logprobs), arguments.many("chats", chats)
        samplings = arguments.samplings(sampling, len(chats))
        asked = (ChatRequest(chat, tools, tool_choice, parallel_tool_calls) for chat in chats)
        requests = (steered(request, chat_template_kwargs, reasoning_budget) for request in asked)
        encoded = [
            self._chat(f"chats[{index}]", request, samplings[index], reasoning)
            for index, request in enumerate(requests)
        ]
        return self._start(encoded, limits, samplings, alone=False)

    def __repr__(self) -> str:
        if not (held := self._open):
            return "<ggrt.Session, closed>"
        return f"<ggrt.Session, {held.loop.asked_length(held.sequence)} of {self._context} tokens>"

    def _completion(self, name: str, prompt: str | Tokens) -> Prompt:
        with self._locked() as held:
            encoded = Prompt.of_completion(name, prompt, held.shared.header, self._context)
            return encoded.checked(name, self._context)

    def _chat(self, name: str, request: ChatRequest, sampling: Sampling, reasoning: Reasoning) -> Prompt:
        chat = chat_prompt(self._model._loaded, request, reasoning, sampling, self._context, name)
        with PublicCall():
            return Prompt(chat.tokens, chat.tokenizer, chat).checked(name, self._context)

    def _start(
        self, prompts: list[Prompt], limits: ReplyLimits, samplings: list[Sampling], *, alone: bool
    ) -> list[Stream]:
        """Queue a request for each prompt. One that is `alone` runs in the session's own sequence."""
        with self._locked() as held:
            replies = [
                Reply(held.loop, prompt, limits, each)
                for prompt, each in zip(prompts, samplings, strict=True)
            ]
            held.cancel_replies()
            if alone:
                replies[0].request.sequence = held.sequence
            else:
                held.sequence.clear()
            for reply in replies:
                held.loop.add(reply.request)
            return [held.watch(Stream(reply, self._reading, self._cancel), reply) for reply in replies]

    def _cancel(self, reply: Reply | None) -> None:
        with self._lock, PublicCall():
            if self._open:
                self._open.cancel(reply)

    @contextmanager
    def _reading(self, reply: Reply | None) -> Iterator[Reply]:
        with self._locked() as held:
            held.cancel_dropped()
            if reply is None or reply not in held.replies:
                raise InputError(
                    "this stream has failed or is closed, or its session has moved on", "start another"
                )
            try:
                yield reply
            except BaseException as error:
                held.replies.discard(reply)
                if error is not reply.request.generated.error:  # a step was cut short, with all its requests
                    held.cancel_replies()
                raise

    def _close(self) -> None:
        held, self._open = self._open, None
        if held:
            self._finalizer.detach()
            held.shared.release(held.runner)

    @contextmanager
    def _locked(self) -> Iterator[_Open]:
        with self._lock, PublicCall():
            if (held := self._open) is None:
                raise InputError("the session is closed", "open another")
            if forking.abandoned(self._lock):
                raise InputError(
                    "another thread was using the session when this process forked", "open another"
                )
            yield held
