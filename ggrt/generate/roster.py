"""Decide which requests run, which wait, and which must give way when the cache is full."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterator
from operator import attrgetter

from ggrt.generate.marks import mark_tail, mark_turns
from ggrt.generate.request import Request
from ggrt.generate.scores import RecentScores
from ggrt.runtime.runner import Runner
from ggrt.runtime.state.prefixes import common_prefix
from ggrt.runtime.state.sequence import Sequence

_MOST_OVERTAKING = 16  # requests that may start while an older one waits for room
_MOST_SKIPPED = 64  # waiting requests that a step looks past
_WORTH_WAITING = 8  # tokens that another prompt is about to run
_MARKS = 4  # checkpoints that a prompt's turns and its reply's end take, as a rule

_age = attrgetter("arrival")


class Roster:
    """The requests of a loop. Each runs in a sequence once the cache has room for its prompt.

    None can starve: only so many may overtake one that waits, and the oldest is never the one to be paused.
    """

    def __init__(self, runner: Runner, on_leaving: Callable[[Request], None]) -> None:
        """`on_leaving` is called before a running request gives up its sequence."""
        self.waiting: list[Request] = []  # the oldest first
        self.running: dict[Request, Sequence] = {}
        self.awaited: dict[Request, int] = {}  # how far each must get before a waiting one can share it
        self.pauses = 0
        self._runner, self._cache, self._on_leaving = runner, runner.cache, on_leaving
        self._sequences: list[Sequence] = []  # that it has opened, to lend to requests that bring none
        self._too_long = math.inf  # the fewest tokens that have found no room, since some was last freed
        self._scores, self._arrivals = RecentScores(), itertools.count()

    def add(self, request: Request) -> None:
        request.arrival = next(self._arrivals)
        self.waiting.append(request)

    def remove(self, request: Request, *, sound: bool = True) -> None:
        """Take out a request that is waiting or running. If it is not `sound`, no checkpoint is taken."""
        self.awaited.pop(request, None)
        if request not in self.running:
            self.waiting.remove(request)
        elif request.sequence:
            self._on_leaving(request)
            del self.running[request]
        else:
            self._release(request, checkpoint=sound)
        self.note_room()

    def pause(self, request: Request, *, sound: bool = True) -> None:
        """Make a running request wait. Whatever the cache has lost of it by its next turn runs again."""
        self._release(request, checkpoint=sound)
        bisect.insort(self.waiting, request, key=_age)
        self.note_room()

    def idle_sequences(self) -> Iterator[Sequence]:
        """Yield the sequences that no request has, and open more as they are taken, while it can."""
        busy = set(self.running.values())
        yield from (sequence for sequence in self._sequences.copy() if sequence not in busy)
        while self._cache.unused:
            self._sequences.append(self._runner.open())
            yield self._sequences[-1]

    def clear(self) -> None:
        """Take out every request, and empty any idle sequence that a borrower has left full."""
        self.waiting.clear()
        for request in list(self.running):
            self.remove(request, sound=False)
        for sequence in self._sequences:
            if sequence.tokens:
                sequence.clear()

    def note_room(self) -> None:
        """Note that the cache may have more room than it had."""
        self._too_long = math.inf

    def settle(self, most_running: int) -> None:
        """Pause the newest requests until the others' pending tokens fit, and start those that can."""
        while not self._has_room():
            self.pause(max(self.running, key=_age))
            self.pauses += 1
        self.awaited = {}
        if self.waiting:
            self._admit_some(most_running)

    def _admit_some(self, most_running: int) -> None:
        overtaken: list[Request] = []  # those that have found no room
        skipped = 0
        for request in self.waiting[: most_running + _MOST_SKIPPED]:
            has_waited = any(each.overtaken >= _MOST_OVERTAKING for each in overtaken)
            if len(self.running) >= most_running or skipped >= _MOST_SKIPPED or has_waited:
                return
            if not (sequence := request.sequence or next(self.idle_sequences(), None)):
                return
            if self._will_find_more(request):
                skipped += 1
            elif self._admit(request, sequence):
                for each in overtaken:
                    each.overtaken += 1
            else:
                overtaken.append(request)
                skipped += 1

    def _admit(self, request: Request, sequence: Sequence) -> bool:
        if self.running and len(request.tokens) >= self._too_long:
            return False
        if (scores := request.unfinished_scores) and request.cache_prompt:
            self._scores.fill(scores)
        self.running[request] = sequence
        self.waiting.remove(request)
        sequence.replace(request.tokens, request.reusable, request.variant)
        if not self._has_room():
            self.pause(request, sound=False)
            self._too_long = len(request.tokens)
            return False
        if request.sequence or self._can_spare(request, _MARKS):
            mark_turns(
                sequence, request.sampler.tokenizer.end_of_generation, self._runner.plan.work.most_rows
            )
        elif self._can_spare(request, 1):
            mark_tail(sequence)
        if not request.has_run:
            request.generated.cached_tokens = sequence.computed
        if scores:
            self._scores.keep(scores)
        return True

    def _release(self, request: Request, *, checkpoint: bool) -> None:
        self._on_leaving(request)
        sequence = self.running[request]
        if checkpoint and self._can_spare(request, _MARKS):
            sequence.mark(sequence.computed)
        sequence.clear()  # first, so that after a Ctrl-C the loop can still find its pages
        del self.running[request]

    def _can_spare(self, request: Request, checkpoints: int) -> bool:
        """Say whether a request should have so many for its next turn. A prompt that is scored has no next.

        If all had more, they would push out each other's, and a shared prefix's.
        """
        needed = checkpoints * (len(self.running) + len(self.waiting))
        return needed <= self._cache.checkpoints.count and request.prompt_logprobs is None

    def _has_room(self) -> bool:
        return self._cache.has_room({each.number: each.pending for each in self.running.values()})

    def _will_find_more(self, request: Request) -> bool:
        """Say whether a running prompt is about to run tokens that this one could share.

        That prompt is asked for a checkpoint at the end of them.
        """
        for other, sequence in self.running.items():
            following = slice(sequence.computed, sequence.computed + 1)
            if request.tokens[following] != sequence.tokens[following]:
                continue
            shared = _shareable(request, other)
            if shared > sequence.computed and shared >= other.generated.cached_tokens + _WORTH_WAITING:
                sequence.mark(shared)
                self.awaited[other] = min(shared, self.awaited.get(other, shared))
                return True
        return False


def _shareable(request: Request, other: Request) -> int:
    """Count the tokens that a request will not have to run, once another has."""
    if not request.cache_prompt or request.variant != other.variant:
        return 0
    if ours := request.unfinished_scores:
        return ours.shared_with(theirs) if (theirs := other.unfinished_scores) else 0
    return min(common_prefix(request.tokens, other.tokens), len(request.tokens) - 1)
