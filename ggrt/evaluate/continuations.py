"""Score the continuations of a context: where they start among the tokens, and how they share a cache."""

import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any

from numpy.typing import NDArray

from ggrt.errors import InputError
from ggrt.evaluate.passages import Passage, log_probabilities
from ggrt.generate.loop import Loop
from ggrt.generate.text import encode_prompt
from ggrt.graph.graph import HIDDEN
from ggrt.runtime.runner import Span
from ggrt.runtime.state.prefixes import common_prefix
from ggrt.runtime.state.sequence import Sequence
from ggrt.scheduler.work import Want
from ggrt.tokenizer import Tokenizer


def continued(
    tokenizer: Tokenizer, context: str | list[int], endings: list[str] | list[str | list[int]]
) -> list[Passage]:
    """Tokenize a context with each of its continuations. All are scored from the same place.

    Two texts are tokenized as one, which is how a model has seen them. So the last spaces of the context
    belong to the next word, and a token that spans the join is scored. Given tokens are kept as they are.
    """
    if isinstance(context, str) and len(texts := [e for e in endings if isinstance(e, str)]) == len(endings):
        start = encode_prompt(tokenizer, [(context.rstrip(" "), False)])
        wholes = [encode_prompt(tokenizer, [(context + text, False)]) for text in texts]
    else:
        start = encode_prompt(tokenizer, [(context, False)]) if isinstance(context, str) else context
        wholes = [start + (_after(tokenizer, start, e) if isinstance(e, str) else e) for e in endings]
    if first := min((common_prefix(start, whole) for whole in wholes), default=1):
        return [Passage(whole, first) for whole in wholes]
    # Nothing predicts a first token, so one goes before it, as in lm-evaluation-harness.
    if (opening := tokenizer.eos if tokenizer.bos is None else tokenizer.bos) is None:
        raise InputError("the context is too short, and this model has no token to start from", "lengthen it")
    return [Passage([opening, *whole], 1) for whole in wholes]


def score_continuations(loop: Loop, sequence: Sequence, passages: list[Passage]) -> list[NDArray[Any]]:
    """Return the log-probabilities of the targets of passages that `continued` made, each with at least one.

    Their common start runs once, in `sequence`, which is left holding it. The loop must be idle.
    """
    # Its last token predicts the first targets, so that one runs with each continuation.
    *shared, last = passages[0].tokens[: passages[0].first_scored]
    sequence.replace(shared, reusable=len(shared))
    if sequence.pending:
        loop.runner.step([Span(sequence, len(sequence.pending))], Want.SCORES)
    scores = list(_scores(loop, sequence, deque(passages)))
    sequence.extend([last])
    return scores


def _scores(loop: Loop, sequence: Sequence, waiting: deque[Passage]) -> Iterator[NDArray[Any]]:
    """Run as many at once as the cache has room for, each in a fork, or else one in `sequence` itself."""
    runner, shared = loop.runner, len(sequence.tokens)

    def next_span(own: Sequence) -> Span:
        return Span.appending(own, waiting[0].tokens[shared:-1], len(waiting[0].scored))

    def run(spans: list[Span], passages: list[Passage]) -> list[NDArray[Any]]:
        return log_probabilities(runner, runner.step(spans, Want.SCORES)[HIDDEN], passages)

    while waiting:
        spans, taken = list[Span](), list[Passage]()
        for idle in itertools.islice(loop.idle_sequences(), len(waiting)):
            wider = [*spans, next_span(sequence.fork(idle))]
            if not runner.cache.has_room({each.number: each.pending for each, _, _ in wider}):
                idle.clear()
                break
            spans, taken = wider, [*taken, waiting.popleft()]
        scores = run(spans, taken) if spans else []
        loop.clear()
        if not scores:
            sequence.mark(shared)  # a recurrent state can go back only to a checkpoint
            scores = run([next_span(sequence)], [waiting.popleft()])
            sequence.truncate(shared)
        yield from scores


def _after(tokenizer: Tokenizer, tokens: list[int], text: str) -> list[int]:
    """Tokenize a text that follows some tokens. Alone, SentencePiece would put a space before it."""
    last = [tokenizer.piece(token, special=True) for token in tokens[-1:]]
    for anchor in (*last, b"\n") if last else ():
        own = tokenizer.encode_parts([(anchor, True)], add_special=False)
        both = tokenizer.encode_parts([(anchor, True), (text, False)], add_special=False)
        if both[: len(own)] == own:
            return both[len(own) :]
    return tokenizer.encode(text, add_special=False)
