"""The one kind of request that every API's is translated to, and how it becomes requests for the loop."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, TypeAlias

from ggrt.chat.prompt import ChatPrompt, ChatRequest, prepare
from ggrt.errors import ContextFullError
from ggrt.generate.loop import check_prompt
from ggrt.generate.request import Request
from ggrt.generate.text import encode_prompt
from ggrt.runtime.state.sequence import checked_tokens
from ggrt.sampling.sampler import Sampler
from ggrt.sampling.settings import Sampling, reseeded
from ggrt.server.errors import BadRequest, PromptTooLong, blaming
from ggrt.server.limits import MAX_CHOICES, MAX_COUNTED, MAX_ECHOED_LOGPROBS
from ggrt.server.replies import Reply, TextParser
from ggrt.server.service import Service
from ggrt.tokenizer import Tokenizer

Prompt: TypeAlias = Sequence[str | int]  # texts and token ids, which are joined

SEEDS = 1 << 32


@dataclass(frozen=True)
class Form:
    """A grammar or a JSON schema that replies must follow, and the field of the request that gave it."""

    field: str
    grammar: str | None = None
    json_schema: Mapping[str, Any] | None = None


@dataclass(frozen=True, kw_only=True)
class Ask:
    """A chat to reply to, or prompts to continue. What it leaves open is taken from the server's defaults."""

    source: ChatRequest | Sequence[Prompt]
    source_field: str  # its name in the client's API
    sampling: Mapping[str, object] = field(default_factory=dict)  # fields of `Sampling`
    biases: Sequence[tuple[str | int, float]] = ()  # of a token, or of each token of a text
    form: Form | None = None
    max_tokens: int | None = None
    stops: Sequence[str] = ()
    choices: int = 1  # for each prompt
    logprobs: int | None = None  # alternatives for each token
    scores_prompt: bool = False  # whether the prompt's tokens get log-probabilities too
    cache_prompt: bool | None = None
    lora: Mapping[int, float] | None = None  # each adapter's scale
    reasoning_apart: bool | None = None


def replies_to(ask: Ask, service: Service) -> list[Reply]:
    """Make a reply for each choice of each prompt, or refuse. This tokenizes and compiles, so it blocks."""
    defaults, context = service.defaults, service.generator.context
    sampling, scales = _sampling(ask, service), _lora_scales(ask, service)
    samplings = [_for_choice(sampling, number) for number in range(ask.choices)]
    stops = [*(ask.stops or defaults.stops)]
    limits = [limit for limit in (ask.max_tokens, defaults.max_tokens) if limit is not None]

    def request(tokens: list[int], sampler: Sampler, endings: Sequence[str] = ()) -> Request:
        return Request(
            list(tokens),
            sampler,
            min(limits, default=None),
            [*stops, *endings],
            ask.logprobs,
            prompt_logprobs=ask.logprobs if ask.scores_prompt else None,
            cache_prompt=defaults.cache_prompt if ask.cache_prompt is None else ask.cache_prompt,
            lora_scales=scales,
        )

    with blaming(None):
        if isinstance(ask.source, ChatRequest):
            chat = _prepared(ask.source, ask.source_field, service, sampling, context)
            _check_fits(chat.tokens, ask.source_field, context)
            apart = defaults.reasoning_apart if ask.reasoning_apart is None else ask.reasoning_apart
            return [
                Reply(
                    request(chat.tokens, chat.sampler(each), chat.endings),
                    chat.parser(stops, reasoning_apart=apart),
                )
                for each in samplings
            ]
        tokenizer = service.model.tokenizer
        return [
            Reply(request(tokens, Sampler(each, tokenizer)), TextParser(tokenizer, stops, defaults.special))
            for tokens in _encoded_prompts(ask, ask.source, tokenizer, context)
            for each in samplings
        ]


def chat_prompt(ask: Ask, service: Service) -> ChatPrompt:
    """Return the prompt that a chat would have, even if it does not fit in the context. This blocks."""
    assert isinstance(ask.source, ChatRequest)
    most = max(MAX_COUNTED, service.engine.context)
    return _prepared(ask.source, ask.source_field, service, _sampling(ask, service), most)


def _prepared(chat: ChatRequest, name: str, service: Service, sampling: Sampling, context: int) -> ChatPrompt:
    """Render and tokenize a chat. One that is far too long for a `context` is refused without that work."""
    defaults = service.defaults
    # A request's own wish for reasoning is among its variables, which come before this.
    usual = chat.reasoning and not sampling.constrained if defaults.reasoning is None else defaults.reasoning
    variables = {**defaults.template_variables, **chat.variables}
    chat = replace(chat, reasoning=usual, variables=variables, budget=defaults.reasoning_budget)
    with blaming(name):
        try:
            return prepare(chat, service.template, service.model.tokenizer, sampling, context, name)
        except ContextFullError:
            raise PromptTooLong(name, None, service.engine.context) from None


def _encoded_prompts(
    ask: Ask, prompts: Sequence[Prompt], tokenizer: Tokenizer, context: int
) -> list[list[int]]:
    if len(prompts) * ask.choices > MAX_CHOICES:
        raise BadRequest("n", f"a request may have {MAX_CHOICES} choices over all its prompts; split it")
    names = [f"{ask.source_field}[{index}]" for index in range(len(prompts))]
    encoded = [
        _encoded(prompt, name if len(prompts) > 1 else ask.source_field, tokenizer, context)
        for prompt, name in zip(prompts, names, strict=True)
    ]
    scores = sum(map(len, encoded)) * ask.choices * (1 + (ask.logprobs or 0))
    if ask.scores_prompt and scores > MAX_ECHOED_LOGPROBS:
        raise BadRequest("logprobs", f"a request may echo {MAX_ECHOED_LOGPROBS:,} of them; split it")
    return encoded


def _encoded(prompt: Prompt, name: str, tokenizer: Tokenizer, context: int) -> list[int]:
    """Return a prompt's tokens. Its texts may spell control tokens, and only a text gets a BOS before it."""
    if len(prompt) > context:
        raise PromptTooLong(name, len(prompt), context)
    tokens: list[int] = []
    with blaming(name):
        for is_text, run in groupby(prompt, lambda item: isinstance(item, str)):
            if not is_text:
                tokens += checked_tokens(map(int, run), tokenizer.size)
            elif len(tokens) > context or tokenizer.far_exceeds(text := "".join(map(str, run)), context):
                raise PromptTooLong(name, None, context)
            elif tokens:
                tokens += tokenizer.encode(text, add_special=False, parse_special=True)
            else:
                tokens = encode_prompt(tokenizer, [(text, True)])
    _check_fits(tokens, name, context)
    return tokens


def _check_fits(tokens: list[int], name: str, context: int) -> None:
    if len(tokens) > context:
        raise PromptTooLong(name, len(tokens), context)
    with blaming(name):
        check_prompt(tokens, context)


def _sampling(ask: Ask, service: Service) -> Sampling:
    tokenizer, given = service.model.tokenizer, dict(ask.sampling)
    if ask.biases:
        given["logit_bias"] = biases = dict[int, float]()
        with blaming("logit_bias"):
            for key, bias in ask.biases:
                tokens = tokenizer.encode(key, add_special=False) if isinstance(key, str) else [key]
                biases |= dict.fromkeys(checked_tokens(tokens, tokenizer.size), bias)
    if ask.form:
        given |= {"grammar": ask.form.grammar, "json_schema": ask.form.json_schema}
    with blaming(ask.form.field if ask.form else None):
        return replace(service.defaults.sampling, **given)  # type: ignore[arg-type]


def _for_choice(sampling: Sampling, number: int) -> Sampling:
    """Give each choice a seed of its own. The first is then the reply that the request would get alone."""
    return reseeded(sampling, (sampling.seed + number) % SEEDS) if sampling.seed >= 0 else sampling


def _lora_scales(ask: Ask, service: Service) -> tuple[float, ...] | None:
    if not ask.lora:
        return None
    count = len(service.model.loras)
    if max(ask.lora) >= count:
        raise BadRequest("lora", f"there is no adapter {max(ask.lora)}; GET /lora-adapters lists them")
    return tuple(ask.lora.get(number, 0.0) for number in range(count))
