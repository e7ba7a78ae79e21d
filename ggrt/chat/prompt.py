"""From a chat in OpenAI's form to a prompt, with the constraint and the parser for its reply."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any
from weakref import WeakKeyDictionary

from ggrt.chat.budget import Budget, BudgetGuide
from ggrt.chat.dialect import Entry
from ggrt.chat.families import MARKUP, STYLES
from ggrt.chat.guide import Grammars, ReplyGuide
from ggrt.chat.markup import Alphabet
from ggrt.chat.messages import checked_messages, checked_tools, chosen_tools, plain
from ggrt.chat.reader import Syntax, opened_by
from ggrt.chat.reply import ReplyParser
from ggrt.chat.reply_start import ReplyStart
from ggrt.chat.template import REASONING_SWITCH, ChatTemplate, Message, RefusedChatError
from ggrt.chat.tool_use import ToolUse
from ggrt.chat.tools import Tool
from ggrt.chat.trust import Parts, parts_of
from ggrt.errors import InputError, refuse
from ggrt.generate.text import check_length, encode_prompt
from ggrt.sampling.constraints.constraint import Constraint, Guide, constraint
from ggrt.sampling.constraints.lexicon import lexicon_of
from ggrt.sampling.sampler import Sampler
from ggrt.sampling.settings import Sampling
from ggrt.tokenizer import Tokenizer

_OWN_VARIABLES = {"messages", "tools", "add_generation_prompt", "bos_token", "eos_token"}


@dataclass(frozen=True)
class ChatRequest:
    """What a chat completion asks for, as in OpenAI's API. `prepare` checks it."""

    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Mapping[str, Any]] | None = ()
    tool_choice: str | Mapping[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning: bool = True
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template
    budget: Budget | None = None  # for reasoning


@dataclass(frozen=True)
class ChatPrompt:
    """A prompt, which can serve any number of replies."""

    tokens: list[int]
    text: str
    tokenizer: Tokenizer  # which knows where a reply ends
    endings: Sequence[str]  # strings with which the template ends a reply
    syntax: Syntax
    _guide: "partial[ReplyGuide] | None"
    _budget: Budget | None

    @property
    def is_guided(self) -> bool:
        """Whether a reply has parts under different rules, such as calls, or reasoning before a format."""
        return self._guide is not None or self._budget is not None

    def sampler(self, sampling: Sampling) -> Sampler:
        """Start a sampler for one reply. `sampling` has the grammar or schema that `prepare` was given."""
        answer = constraint(sampling, self.tokenizer)
        guide: Guide | None = self._guide(answer) if self._guide else answer
        if self._budget:
            guide = BudgetGuide(self._budget, self.syntax, self.tokenizer, guide)
        sampler = Sampler(sampling, self.tokenizer, guide)
        sampler.start()
        return sampler

    def parser(self, stops: Sequence[str] = (), *, reasoning_apart: bool = True) -> ReplyParser:
        return ReplyParser(self.syntax, self.tokenizer, stops, self.endings, reasoning_apart=reasoning_apart)


class _Profile:
    """What is known of one template and its model. Threads that race to learn something learn the same."""

    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        self.tokenizer = template.reply_tokenizer(tokenizer)
        self.before_answer, _ = template.around_a_reply(tokenizer)
        self.alphabet = Alphabet(MARKUP, tokenizer)
        self.styles = tuple(style for style in STYLES if style.sign in template.source)
        # The styles that this model is known to use, and so may open where a grammar holds.
        self.own_styles = tuple(each for each in self.styles if each.closing in template.source)
        self.tool_use: ToolUse | None = None

    @cached_property
    def grammars(self) -> Grammars:
        return Grammars(lexicon_of(self.tokenizer), self.alphabet)

    def reply_start(self, prompt: Parts) -> ReplyStart:
        syntax = Syntax(self.alphabet, self.styles, opened=opened_by(_text(prompt), self.styles))
        return ReplyStart(syntax, self.tokenizer, self.before_answer)


_profiles: WeakKeyDictionary[ChatTemplate, _Profile] = WeakKeyDictionary()


def prepare(
    request: ChatRequest,
    template: ChatTemplate,
    tokenizer: Tokenizer,
    sampling: Sampling,
    context: int | None = None,
    name: str = "messages",
) -> ChatPrompt:
    """Check a request and make its prompt. Any thread may call this.

    The grammar or schema of `sampling` is the format of the answer. A chat that is far too long for `context`
    is refused without being encoded. Errors call the messages by `name`.
    """
    messages, tools = checked_messages(name, request.messages), checked_tools(request.tools)
    callable_tools, variables = chosen_tools(request.tool_choice, tools), checked_variables(request)
    required = request.tool_choice not in ("auto", "none")
    profile = _profile_of(template, tokenizer)
    tokenizer = profile.tokenizer
    whole = "the chat" if name == "messages" else name
    if context:  # replies do not count yet, since the template may leave out most of them
        asked = {index: each["content"] for index, each in enumerate(messages) if each["role"] != "assistant"}
        for index, content in asked.items():
            check_length(content, f"{name}[{index}]", tokenizer, context)
        check_length("".join(asked.values()), whole, tokenizer, context)

    begun = (
        messages.pop() if messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1] else None
    )
    parts = _laid_out(
        _with_one_system(messages), tools if callable_tools else [], variables, template, profile
    )
    forced, reasoning = required or sampling.constrained, bool(variables[REASONING_SWITCH])
    start = profile.reply_start(parts)
    if begun:
        start.continue_from(begun, next(iter(profile.own_styles), None))
    if start.has_answer and sampling.constrained:
        raise InputError(
            "a final assistant message cannot be continued under a grammar or schema", "leave one of them out"
        )
    if sampling.constrained and not (reasoning or callable_tools):
        start.open_answer()
    elif forced and not reasoning:
        start.close_reasoning()
    parts, syntax = parts + parts_of(start.text), start.syntax
    if context:
        check_length(_text(parts), whole, tokenizer, context)

    calls: Constraint | None = None
    if callable_tools:
        layout = _tool_use(template, profile).layout
        parallel = request.parallel_tool_calls and not isinstance(request.tool_choice, Mapping)
        calls = profile.grammars.calls(layout, tuple(callable_tools), parallel)
        syntax = syntax._replace(layout=layout, tools=callable_tools)
    may_open = profile.own_styles if reasoning and not syntax.answering else ()
    guide = None
    if calls or (forced and (may_open or syntax.opened)):
        guide = partial(ReplyGuide, syntax, profile.grammars, calls, required=required, may_open=may_open)
    elif forced:
        syntax = syntax._replace(styles=())  # whatever the grammar allows is the answer
    endings = () if sampling.constrained else template.stops  # a grammar says where its text ends
    tokens = encode_prompt(tokenizer, parts)
    return ChatPrompt(tokens, _text(parts), tokenizer, endings, syntax, guide, request.budget)


def _profile_of(template: ChatTemplate, tokenizer: Tokenizer) -> _Profile:
    return _profiles.get(template) or _profiles.setdefault(template, _Profile(template, tokenizer))


def checked_variables(request: ChatRequest) -> dict[str, Any]:
    if not isinstance(request.parallel_tool_calls, bool):
        refuse("parallel_tool_calls", request.parallel_tool_calls, "true or false")
    variables: dict[str, Any] = {REASONING_SWITCH: request.reasoning} | plain(
        "chat_template_kwargs", request.variables
    )
    if own := sorted(_OWN_VARIABLES & variables.keys()):
        raise InputError(f"chat_template_kwargs cannot set {own[0]}", "leave it out")
    if not isinstance(variables[REASONING_SWITCH], bool):
        refuse(REASONING_SWITCH, variables[REASONING_SWITCH], "true or false")
    return variables


def _with_one_system(messages: list[Entry]) -> list[Entry]:
    """Join the system messages at the start, since many templates take only one."""
    texts = [each["content"] for each in itertools.takewhile(lambda each: each["role"] == "system", messages)]
    system = [{"role": "system", "content": "\n\n".join(texts)}] if texts else []
    return [*system, *messages[len(texts) :]] or [{"role": "user", "content": ""}]


def _laid_out(
    messages: list[Entry],
    tools: Sequence[Tool],
    variables: Mapping[str, Any],
    template: ChatTemplate,
    profile: _Profile,
) -> Parts:
    tokenizer = profile.tokenizer
    if not (tools or any(each["role"] == "tool" or "tool_calls" in each for each in messages)):
        return _render(template, tokenizer, messages, (), variables)
    use = _tool_use(template, profile)
    if use.lists_tools and tools:
        try:
            return _render(template, tokenizer, use.adapted(messages, tools, tokenizer), tools, variables)
        except RefusedChatError:  # many templates fail on a schema that lacks a type or a description
            use = replace(use, lists_tools=False)
    return _render(template, tokenizer, use.adapted(messages, tools, tokenizer), (), variables)


def _tool_use(template: ChatTemplate, profile: _Profile) -> ToolUse:
    def render(messages: list[Entry], tools: Sequence[Tool]) -> str:
        try:
            return _text(_render(template, profile.tokenizer, messages, tools, {}))
        except RefusedChatError:
            return ""

    profile.tool_use = profile.tool_use or ToolUse.probe(render, template.source)
    return profile.tool_use


def _render(
    template: ChatTemplate,
    tokenizer: Tokenizer,
    entries: list[Entry],
    tools: Sequence[Tool],
    variables: Mapping[str, Any],
) -> Parts:
    messages = [Message(entry["role"], entry["content"], entry) for entry in entries]
    listed = [tool.definition for tool in tools] or None
    return template.render(messages, tokenizer, tools=listed, variables=variables)


def _text(parts: Parts) -> str:
    return "".join(text for text, _ in parts)
