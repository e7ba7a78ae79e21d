"""The loop with one request at a time, over one sequence and one sampler: what `main` and `chat` run."""

import time
from collections.abc import Callable, Iterable, Iterator

from ggrt.errors import InputError, larger
from ggrt.generate import text
from ggrt.generate.loop import Loop, check_prompt
from ggrt.generate.marks import mark_turns
from ggrt.generate.prompt_cache import PromptCache
from ggrt.generate.request import Finish, Request, Timings
from ggrt.generate.stops import Piece
from ggrt.runtime.runner import Runner, Span
from ggrt.sampling.constraints import grammars
from ggrt.sampling.sampler import Sampler
from ggrt.sampling.settings import Sampling
from ggrt.tokenizer import Tokenizer


class Generator:
    """Generates for one prompt after another. Each reuses whatever start of it the sequence already holds."""

    def __init__(
        self,
        runner: Runner,
        sampling: Sampling,
        *,
        tokenizer: Tokenizer | None = None,
        cache: PromptCache | None = None,
        probabilities: bool = False,
        watch: Callable[[list[int]], None] | None = None,
    ) -> None:
        """Prepare to generate. A chat gives its template's `tokenizer`, which knows where a reply ends.

        `cache` serves the first prompt. `watch` is told the tokens of each prompt that are new.
        """
        self.runner, self.context, self.sequence = runner, runner.context, runner.open()
        self.tokenizer = tokenizer or runner.model.header.tokenizer
        self.sample_with(sampling)
        self.timings = Timings()
        self.finish: Finish | None = None  # why the last generation ended, if it ran to its end
        self.ending: int | None = None  # the token that it ended with, for Finish.END
        self._loop = Loop(runner)
        self._cache, self._watch = cache, watch
        self._logprobs = 0 if probabilities else None
        self._logprob: float | None = None  # of the latest token
        self._history: list[int] = []  # for penalties, which also count tokens that a shift has dropped

    def sample_with(self, sampling: Sampling) -> None:
        """Use these settings from the next generation on."""
        self.sampling, self.sampler = sampling, Sampler(sampling, self.tokenizer)

    def encode(self, parts: Iterable[tuple[str | bytes, bool]]) -> list[int]:
        return text.encode_prompt(self.tokenizer, parts)

    def check_length(self, content: str, name: str) -> None:
        text.check_length(content, name, self.tokenizer, self.context)

    def tokens(
        self, prompt: list[int], max_tokens: int | None = None, *, resumed: bool = False
    ) -> Iterator[int]:
        """Generate after a prompt. One that cannot run is refused at once. The ending token is not yielded.

        A `resumed` generation is the last one going on, after room was made in the context.
        """
        check_prompt(prompt, self.context)
        self.finish = self.ending = None
        if not resumed:
            self.sampler.start()
            self._history = list(prompt)
        request = Request(
            list(prompt),
            self.sampler,
            max_tokens,
            logprobs=self._logprobs,
            sequence=self.sequence,
            history=self._history,
            timings=self.timings,
            resumed=resumed,
        )
        return self._generate(request)

    def pieces(self, tokens: Iterable[int], *, ahead: bool = False) -> Iterator[Piece]:
        """Yield whole characters as soon as their tokens have come from this generator, or in bursts."""
        return text.pieces(self.tokenizer, ((token, self._logprob) for token in tokens), ahead=ahead)

    def check_whole(self, shown: str) -> None:
        """Refuse to call a text a success if it was cut short before it came to fit its JSON schema."""
        schema = self.sampling.json_schema
        if isinstance(schema, str) and not grammars.fits(shown, schema):
            remedies = {Finish.LIMIT: larger("max_tokens"), Finish.FULL: larger("context")}
            remedy = remedies.get(self.finish or Finish.STOP, "change the stop string")
            raise InputError("the reply was cut short, so it does not fit the JSON schema", remedy)

    def abandon(self) -> None:
        """Give up a generation that was left unfinished, so that the sequence holds no drafted token."""
        self._loop.clear()

    def prefill(self, prompt: list[int]) -> None:
        """Run all of a prompt but its last token, whose logits no cache would keep."""
        self.abandon()
        if self._cache:
            self._cache.load(self.runner, self.sequence, prompt[:-1])
        self.sequence.replace(prompt)
        mark_turns(self.sequence, self.tokenizer.end_of_generation, self.runner.plan.work.most_rows)
        self.sequence.truncate(max(len(prompt) - 1, 0))
        if size := len(self.sequence.pending):
            self._show_pending()
            start = time.perf_counter()
            self.runner.step([Span(self.sequence, size)])
            self.runner.programs.finish()
            self.timings.prompt.count(size, start)
        if self._cache:
            self._cache.save(self.sequence)
            self._cache = None

    def _generate(self, request: Request) -> Iterator[int]:
        self.abandon()
        if self._cache:
            self.prefill(request.tokens)
        self.sequence.replace(request.tokens)
        if not request.resumed:
            self._show_pending()
        self._loop.add(request)
        generated = request.generated
        for token in self._loop.tokens(request):
            self._logprob = generated.logprobs[-1] if generated.logprobs else None
            yield token
        self.finish, self.ending = generated.finish, generated.ending

    def _show_pending(self) -> None:
        if self._watch:
            self._watch(self.sequence.tokens[self.sequence.computed :])
