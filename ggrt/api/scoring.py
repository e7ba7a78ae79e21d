"""`Session.score`: how likely a model finds each continuation of a context."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from ggrt.api import arguments
from ggrt.api.arguments import Tokens
from ggrt.errors import ContextFullError, larger
from ggrt.evaluate.continuations import continued, score_continuations
from ggrt.evaluate.windows import broken_model
from ggrt.generate.loop import Loop
from ggrt.generate.text import check_length
from ggrt.runtime.state import sequence as state


@dataclass(frozen=True, kw_only=True)
class Score:
    logprob: float  # the natural log of a continuation's probability
    tokens: list[int] = field(hash=False)
    logprobs: list[float] = field(hash=False)  # of each of `tokens`, which add up to `logprob`


def scores(
    loop: Loop, sequence: state.Sequence, context: str | Tokens, continuations: Sequence[str | Tokens]
) -> list[Score]:
    runner, header = loop.runner, loop.runner.model.header

    def checked(name: str, value: str | Tokens) -> str | list[int]:
        if not isinstance(value, str):
            return state.checked_tokens(arguments.tokens(name, value), header.vocabulary_size)
        check_length(value, name, header.tokenizer, runner.context)
        return value

    listed = enumerate(arguments.many("continuations", continuations))
    endings = [checked(f"continuations[{index}]", each) for index, each in listed]
    passages = continued(header.tokenizer, checked("context", context), endings)
    for index, passage in enumerate(passages):
        if len(passage.tokens) > runner.context:
            raise ContextFullError(
                f"continuations[{index}] and what precedes it take {len(passage.tokens)} tokens, and the "
                f"context holds {runner.context}",
                "shorten them",
                larger("context"),
            )
    wanted = [passage for passage in passages if passage.scored]
    found = iter(score_continuations(loop, sequence, wanted) if wanted else ())
    results = []
    for index, passage in enumerate(passages):
        own = next(found) if passage.scored else None
        total, by_token = (0.0, []) if own is None else (float(own.sum()), own.tolist())
        if not math.isfinite(total):
            raise broken_model(header, f"continuations[{index}]")
        results.append(Score(logprob=total, tokens=passage.targets, logprobs=by_token))
    return results
