"""The generation loop. A step takes a token from each running request, then pieces of prompts."""

import itertools
import math
import time
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from ggrt.errors import ContextFullError, InputError, larger
from ggrt.generate.adapter_turns import AdapterTurns
from ggrt.generate.drafts.speculator import Speculator
from ggrt.generate.pacing import Pace, share
from ggrt.generate.request import Finish, Request
from ggrt.generate.roster import Roster
from ggrt.generate.scores import PromptScores
from ggrt.runtime.runner import Results, Runner, Span
from ggrt.runtime.state.cache import cache_is_full
from ggrt.runtime.state.sequence import Sequence, checked_tokens
from ggrt.scheduler.remote_logits import Logits
from ggrt.scheduler.work import MAX_DRAFT, MAX_SEQUENCES


class _Step(NamedTuple):
    """A step that has been launched, and whose tokens have yet to be chosen."""

    spans: dict[Request, Span]
    results: Results
    start: float


class Loop:
    """Generates for many requests at once. Each waits until the cache has room for its tokens.

    If the running ones outgrow the cache, the newest is paused: it waits, and later goes on.
    Where GPUs run a step by themselves, the next is launched at once, so that text is shown while it runs.
    A step with drafts makes several rows of logits for a request. They are still sampled one at a time, so
    a reader that stops early leaves the sampler and the sequence as it would without drafts.
    """

    def __init__(
        self, runner: Runner, *, most_running: int = MAX_SEQUENCES, pace: Pace | None = None
    ) -> None:
        """Without a `pace`, prompts fill a whole micro-batch, and no clock decides the size of one."""
        self.runner, self.most_running, self._pace = runner, most_running, pace
        self._ahead: _Step | None = None
        self._turns = AdapterTurns(runner) if runner.model.header.switches_adapters else None
        drafts = runner.plan.work.drafts
        self._speculator = Speculator(runner, drafts) if drafts else None
        self._unused: dict[Request, list[Logits]] = {}  # the rows that follow a drafted token that was kept
        self._roster = Roster(runner, partial(_forget_drafts, self._unused, self._speculator))
        self.waiting, self.running = self._roster.waiting, self._roster.running

    @property
    def pauses(self) -> int:
        """How often a running request has had to wait for room."""
        return self._roster.pauses

    def add(self, request: Request) -> None:
        check_prompt(request.tokens, self.runner.context)
        if self._turns:
            self._turns.prepare(request)
        elif request.lora_scales:
            raise InputError("no LoRA adapter is loaded", "give no scales")
        if request.prompt_logprobs is not None:
            vocabulary, beyond = request.sampler.tokenizer.size, self.runner.plan.graph.long_rope_beyond
            request.generated.prompt_scores = PromptScores(
                checked_tokens(request.tokens, vocabulary),
                min(request.prompt_logprobs, vocabulary),
                bytes([len(request.tokens) > (beyond or math.inf)]) + request.variant,
            )
        if request.max_tokens == 0 and request.sequence:
            request.generated.finish = Finish.LIMIT
            request.sequence.replace(request.tokens)
        else:
            self._roster.add(request)

    def step(self) -> None:
        if self._unused:
            for request, rows in list(self._unused.items()):
                request.count_time(1, time.perf_counter())
                self._choose_token(request, rows)
        elif not self._step_alone():
            step, self._ahead = self._ahead or self._launch(), None
            self._choose_tokens(step)
        if self.running and not self._unused and self.runner.runs_in_background:
            self._ahead = self._launch()

    def asked_length(self, sequence: Sequence) -> int:
        """Count a sequence's tokens, less any that a step has taken before anyone asked for the next."""
        if self._speculator and (sure := self._speculator.sure_length(sequence)) is not None:
            return sure
        ahead = self._ahead.spans if self._ahead else ()
        taken = any(self.running.get(request) is sequence and request.generated.tokens for request in ahead)
        return len(sequence.tokens) - taken

    def tokens(self, request: Request) -> Iterator[int]:
        """Yield a request's tokens. The loop steps only when the next is wanted and is not there yet."""
        generated, count = request.generated, 0
        while count < len(generated.tokens) or not generated.is_over:
            if count == len(generated.tokens):
                self._step_or_fail()
            else:
                yield generated.tokens[count]
                count += 1
        if generated.error:
            raise generated.error

    def remove(self, request: Request) -> None:
        """Take out a request that is waiting or running."""
        self._roster.remove(request)

    def clear(self) -> None:
        """Take out every request. This also mends whatever a Ctrl-C left half done."""
        self._ahead = None
        self._roster.clear()

    def idle_sequences(self) -> Iterator[Sequence]:
        """Lend the sequences that no request has. Clear each before the next step."""
        return self._roster.idle_sequences()

    def pause_all(self) -> None:
        """Make every running request wait. After a step that failed, each can then go on from its tokens."""
        self._ahead = None
        for request in list(self.running):
            self._roster.pause(request, sound=False)

    def _step_or_fail(self) -> None:
        """Step. If that fails, it does so for every request, since some may have lost their logits."""
        try:
            self.step()
        except Exception as error:
            for request in (*self.running, *self.waiting):
                request.generated.error = error
            self.clear()

    def _step_alone(self) -> bool:
        """Make the next token of a lone reply in its caller's sequence, if there is nothing to decide.

        That is most steps of a chat. Scheduling them, with caches cold, would slow a small model by 2%.
        """
        if len(self.running) != 1 or self.waiting or self.runner.runs_in_background:
            return False
        ((request, sequence),) = self.running.items()
        if not (request.sequence and request.generated.tokens) or sequence.computed < len(sequence.tokens):
            return False
        if self._speculator and not self._speculator.sits_out(request):
            return False
        sequence.mark_progress()
        span, start = Span.appending(sequence, request.tokens[sequence.computed :], 1), time.perf_counter()
        (row,) = self.runner.step([span]).rows()
        request.count_time(span.size, start)
        request.accept(row, self.runner.context)
        if request.generated.is_over:
            self.remove(request)
        return True

    def _launch(self) -> _Step:
        for request, sequence in self.running.items():
            if request.sequence and request.generated.tokens:
                sequence.mark_progress()
            sequence.extend(request.tokens[len(sequence.tokens) :])
        self._roster.settle(self.most_running)
        if not self.running:
            raise cache_is_full()
        spans, start = self._schedule(), time.perf_counter()
        if self._speculator:
            spans = self._speculator.extend(spans)
        return _Step(spans, self.runner.step(list(spans.values())), start)

    def _choose_tokens(self, step: _Step) -> None:
        speculator = self._speculator
        rows = speculator.rows(step.spans, step.results) if speculator else step.results.rows()
        for request, span in step.spans.items():
            own = itertools.islice(rows, span.outputs)
            if request in self.running:  # unless it was taken out while the step ran
                self._use_rows(request, span, own, step.start)
            for _ in own:  # the next request's come after these
                pass
        if self._pace:
            self._pace.count(sum(span.size for span in step.spans.values()), time.perf_counter() - step.start)

    def _use_rows(self, request: Request, span: Span, rows: Iterator[Logits], start: float) -> None:
        generated = request.generated
        while request.unfinished_scores and not generated.error and (row := next(rows, None)) is not None:
            request.score(row)
        own = [] if generated.error else list(rows)
        if own:  # the wait is the step's time, and not the sampler's
            request.sampler.wait_for(own[0])
        decodes = self._speculator and self._speculator.decodes(request)
        request.count_time(1 if decodes else span.size, start)
        if own and not generated.tokens:  # a window needs less room for a reply than for a prompt
            self._roster.note_room()
        if own:
            self._choose_token(request, own)
        elif generated.error:
            self.remove(request)

    def _choose_token(self, request: Request, rows: list[Logits]) -> None:
        """Sample from the first of a request's rows. The others are of use only while its draft is right."""
        request.accept(rows[0], self.runner.context)
        if self._speculator and self._speculator.confirm(request):
            self._unused[request] = rows[1:]
        else:
            self._unused.pop(request, None)
        if request.generated.is_over:
            try:
                if self._speculator:
                    self._speculator.catch_up(request)
            finally:
                self.remove(request)

    def _schedule(self) -> dict[Request, Span]:
        """Fill a step: first the replies that need their next token, then pieces of prompts."""
        sizes, room = {}, self.runner.plan.work.most_rows
        prompts: dict[Request, int] = {}
        for request in self._turns.take(self.running) if self._turns else self.running:
            sequence = self.running[request]
            size = min(len(sequence.pending), sequence.until_mark(sequence.computed))
            # A recurrent state that was taken back with a draft is a few tokens behind.
            if len(sequence.pending) > (1 + MAX_DRAFT if request.generated.tokens else 1):
                prompts[request] = size
            elif size := min(size, room):
                sizes[request], room = size, room - size
        if prompts:
            if self._pace:
                taken = sum(sizes.values())
                room = self._pace.rows(taken) - taken
            wanted = {request: prompts[request] for request in sorted(prompts, key=lambda each: each.arrival)}
            sizes |= share(room, wanted, {request: self._tokens_left(request) for request in prompts})
        ordered = sorted(sizes.items(), key=lambda item: item[1] > 1)
        return {request: self._span(request, size) for request, size in ordered}

    def _tokens_left(self, request: Request) -> int:
        """Count the tokens until a prompt has run, or as much of it as another is waiting for."""
        return self._roster.awaited.get(request, len(request.tokens)) - self.running[request].computed

    def _span(self, request: Request, size: int) -> Span:
        sequence, scores = self.running[request], request.unfinished_scores
        first_wanted = scores.known if scores else len(sequence.tokens) - 1
        return Span(sequence, size, min(size, max(0, sequence.computed + size - first_wanted)))


def _forget_drafts(
    unused: dict[Request, list[Logits]], speculator: Speculator | None, request: Request
) -> None:
    """Take back a request's draft. This is no method of the loop, whose roster would then make a cycle."""
    unused.pop(request, None)
    if speculator:
        speculator.forget(request)


def check_prompt(prompt: list[int], context: int) -> None:
    if not prompt:
        raise InputError("the prompt is empty, and this model has no token to start from", "give one")
    if len(prompt) > context:
        raise ContextFullError(
            f"a prompt of {len(prompt)} tokens does not fit in a context of {context}",
            "shorten it",
            larger("context"),
        )
