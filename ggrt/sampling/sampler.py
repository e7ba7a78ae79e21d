"""Choose the next token, through llama.cpp's chain of filters."""

import functools
import itertools
import math
import random
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from ggrt.errors import InputError
from ggrt.graph.ops import BEST_COUNT
from ggrt.sampling import filters, repetition, shortlist
from ggrt.sampling.constraints.constraint import Guide, constraint
from ggrt.sampling.filters import Candidates
from ggrt.sampling.mirostat import Mirostat
from ggrt.sampling.settings import Sampling, settled
from ggrt.sampling.stages import working_stages
from ggrt.scheduler.remote_logits import Best, Logits
from ggrt.tokenizer import Tokenizer

_Step: TypeAlias = Callable[[Candidates, Sequence[int]], Candidates]

_KEEP_THE_BEST = ("top_n_sigma", "top_k", "top_p", "min_p")
_ONE_BY_ONE = ("penalties", "dry")  # which change each logit without a look at the others


class Sampler:
    def __init__(self, settings: Sampling, tokenizer: Tokenizer, guide: Guide | None = None) -> None:
        """Prepare to sample. A `guide` takes the place of the settings' grammar or schema."""
        self.seed = settings.seed if settings.seed >= 0 else random.SystemRandom().getrandbits(32)
        self._settings = settings = settled(settings)
        self.tokenizer = tokenizer
        self._random = random.Random(self.seed)
        self._vocabulary = _all_tokens(tokenizer.size)
        self._bias = _bias(settings, tokenizer)
        self._constraint = guide or constraint(settings, tokenizer)
        self._mirostat = Mirostat(settings, tokenizer.size) if settings.mirostat else None
        stages = _needed_stages(settings)
        split = stages.index("top_k") if "top_k" in stages else len(stages)
        self._shortlist = (
            shortlist.Shortlist(settings) if shortlist.covers(stages[split:], settings) else None
        )
        chain = [self._step(name) for name in (stages[:split] if self._shortlist else stages)]
        leading = len(list(itertools.takewhile(_ONE_BY_ONE.__contains__, stages)))
        self._penalties, self._filters = chain[:leading], chain[leading:]
        self._whole_chain = _whole_chain(stages, settings, self._bias, tokenizer)
        self._finalists = _finalists(stages[:leading], stages[leading:], settings)
        self._favoured = np.empty(0, np.intp) if self._bias is None else (self._bias > 0).nonzero()[0]

    def follow(self, guide: Guide) -> None:
        """Take another guide for the next reply."""
        self._constraint = guide

    def start(self) -> None:
        """Begin a reply: the grammar and mirostat start afresh, and the random numbers go on."""
        for state in (self._constraint, self._mirostat):
            if state:
                state.start()

    def wait_for(self, logits: Logits) -> None:
        """Bring from a GPU as much of its logits as `choose` is sure to read."""
        if not isinstance(logits, np.ndarray):
            _ = logits.best if self._finalists else logits.whole

    def choose(self, logits: Logits, history: Sequence[int]) -> int:
        """Choose the next token, and advance the constraint and mirostat past it.

        Logits past the vocabulary are padding, and are never chosen. Those on a GPU give the same token as
        they would on the host, and are read whole only if their best leave room for doubt.
        """
        whole = None
        if self._whole_chain and isinstance(logits, np.ndarray):
            token = self._whole_chain.draw(logits[: len(self._vocabulary)], self._random.random(), history)
        else:
            candidates = None
            if self._finalists and not isinstance(logits, np.ndarray):
                candidates = self._among_best(logits.best, history)
            if not candidates:
                candidates = whole = self._among_all(logits, history)
            token, finalists = self._draw(candidates, history)
        # As in llama.cpp, the whole vocabulary meets the grammar only if the first draw does not fit it.
        if self._constraint and not self._constraint.allows(token):
            candidates = whole or self._among_all(logits, history)
            candidates = candidates.keep(self._constraint.allowed() & (candidates.logits > -math.inf))
            if not len(candidates.tokens):
                return self._forced_end(self._constraint)
            token, finalists = self._draw(candidates, history)
        if self._constraint:
            self._constraint.advance(token)
        if self._mirostat:
            self._mirostat.observe(finalists, token)
        return token

    def _among_all(self, logits: Logits, history: Sequence[int]) -> Candidates:
        row = (logits if isinstance(logits, np.ndarray) else logits.whole)[: len(self._vocabulary)]
        if not math.isfinite(row[row.argmax()]):
            raise filters.broken_logits()
        return self._penalised(self._vocabulary, row if self._bias is None else row + self._bias, history)

    def _among_best(self, best: Best, history: Sequence[int]) -> Candidates | None:
        """Return candidates that hold all the finalists of the whole row, or None if that is not certain.

        An unlisted token has at most the last listed logit, and only a bias can raise it.
        """
        order = best.tokens.argsort()
        order = order[best.tokens[order] < len(self._vocabulary)]
        if not (len(order) and math.isfinite(best.logits[0])):
            return None
        tokens, logits, ceiling = best.tokens[order], best.logits[order], best.logits[-1]
        if self._bias is not None:
            logits += self._bias[tokens]
            ceiling += self._bias[np.setdiff1d(self._favoured, tokens, assume_unique=True)].max(initial=0)
        candidates = self._penalised(tokens, logits, history)
        return candidates if np.count_nonzero(candidates.logits > ceiling) >= self._finalists else None

    def _penalised(
        self, tokens: NDArray[np.intp], logits: NDArray[np.float32], history: Sequence[int]
    ) -> Candidates:
        candidates = Candidates(tokens, logits)
        for step in self._penalties:
            candidates = step(candidates, history)
        return candidates

    def _draw(self, candidates: Candidates, history: Sequence[int]) -> tuple[int, Candidates]:
        """Run the filters and draw a token. Return it with the candidates that it was drawn from."""
        for step in self._filters:
            candidates = step(candidates, history)
        if self._mirostat:
            candidates = self._mirostat.truncate(candidates)
        if self._shortlist:
            index = self._shortlist.draw(candidates.logits, self._random.random())
        else:
            index = candidates.draw(self._random.random()) if len(candidates.tokens) > 1 else 0
        return int(candidates.tokens[index]), candidates

    def _forced_end(self, grammar: Guide) -> int:
        """End a text to which the grammar lets nothing be added, even if its ending token was banned."""
        if not grammar.satisfied:
            raise InputError(
                "every token that the grammar allows next is banned or would end the text",
                "change the grammar or the logit bias",
            )
        return min(self.tokenizer.end_of_generation)

    def _step(self, name: str) -> _Step:
        settings, chance = self._settings, self._random.random
        if name == "dry":
            return repetition.Dry(settings, self.tokenizer)
        if name == "temperature" and settings.dynatemp_range and not settings.mirostat:
            return lambda tokens, _: filters.dynamic_temperature(
                tokens, settings.temperature, settings.dynatemp_range, settings.dynatemp_exponent
            )
        steps: dict[str, _Step] = {
            "penalties": lambda tokens, history: repetition.penalties(tokens, history, settings),
            "top_n_sigma": lambda tokens, _: filters.top_n_sigma(tokens, settings.top_n_sigma),
            "top_k": lambda tokens, _: filters.top_k(tokens, settings.top_k),
            "typ_p": lambda tokens, _: filters.typical(tokens, settings.typical_p),
            "top_p": lambda tokens, _: filters.top_p(tokens, settings.top_p),
            "min_p": lambda tokens, _: filters.min_p(tokens, settings.min_p),
            "xtc": lambda tokens, _: (
                filters.xtc(tokens, settings.xtc_threshold) if chance() < settings.xtc_probability else tokens
            ),
            "temperature": lambda tokens, _: filters.temperature(tokens, settings.temperature),
        }
        return steps[name]


@functools.lru_cache(4)
def _all_tokens(size: int) -> NDArray[np.intp]:
    """Return every id, in one array for all the samplers of a vocabulary."""
    return np.arange(size)


def _needed_stages(settings: Sampling) -> list[str]:
    """List the stages to run. Just before a greedy choice, filters that keep the best token are left out."""
    stages = working_stages(settings)
    if "temperature" not in stages or settings.temperature > 0 or settings.dynatemp_range:
        return stages
    del stages[stages.index("temperature") :]
    while stages and stages[-1] in _KEEP_THE_BEST:
        stages.pop()
    return [*stages, "temperature"]


def _whole_chain(
    stages: list[str], settings: Sampling, bias: NDArray[np.float32] | None, tokenizer: Tokenizer
) -> shortlist.Shortlist | None:
    """Return one native call for the bias and all the stages, if they are the usual ones."""
    penalised = stages[:1] == ["penalties"]
    rest = stages[penalised:]
    if settings.mirostat or not (shortlist.covers(rest, settings) or shortlist.is_greedy(rest, settings)):
        return None
    return shortlist.Shortlist(settings, bias, tokenizer.size * penalised)


def _finalists(penalties: list[str], rest: list[str], settings: Sampling) -> int:
    """Return how many tokens the chain first cuts a row down to; 0 if the best logits cannot show which."""
    rewards = min(settings.repeat_penalty - 1, settings.presence_penalty, settings.frequency_penalty) < 0
    if not rest or (rewards and "penalties" in penalties):
        return 0
    if rest[0] == "top_k":
        return settings.top_k if settings.top_k < BEST_COUNT else 0
    return int(shortlist.is_greedy(rest[:1], settings))


def _bias(settings: Sampling, tokenizer: Tokenizer) -> NDArray[np.float32] | None:
    biases = {**settings.logit_bias, **dict.fromkeys(tokenizer.suppressed, -math.inf)}
    if settings.ignore_eos:
        biases |= dict.fromkeys(tokenizer.end_of_generation, -math.inf)
    if not biases:
        return None
    if max(biases) >= tokenizer.size:
        raise InputError(
            f"the logit bias names token {max(biases)}, but this model's ids are 0 to {tokenizer.size - 1}",
            "find a token's id with `ggrt tokenize`",
        )
    bias = np.zeros(tokenizer.size, np.float32)
    bias[list(biases)] = list(biases.values())
    if bias.max() == -math.inf:
        raise InputError("the logit bias bans every token", "leave at least one")
    return bias
