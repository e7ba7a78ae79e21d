"""From the keywords of a chat to its prompt."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, TypeAlias, TypedDict, get_args

from ggrt.api import arguments
from ggrt.api.loaded import Loaded
from ggrt.chat.budget import Budget
from ggrt.chat.messages import checked_messages, checked_tools
from ggrt.chat.prompt import ChatPrompt, ChatRequest, checked_variables, prepare
from ggrt.chat.template import REASONING_SWITCH, ChatTemplate, Message
from ggrt.errors import refuse
from ggrt.generate.text import encode_prompt
from ggrt.sampling.settings import Sampling

Messages: TypeAlias = Sequence[Mapping[str, Any]]
Tools: TypeAlias = Sequence[Mapping[str, Any]]
Variables: TypeAlias = Mapping[str, Any]
Effort: TypeAlias = Literal["low", "medium", "high"]
Reasoning: TypeAlias = bool | Effort | None

_EFFORT = "reasoning_effort"


class ChatKeywords(TypedDict, total=False):
    add_generation_prompt: bool
    tools: Tools | None
    reasoning: Reasoning
    chat_template_kwargs: Variables | None


def steered(request: ChatRequest, variables: Variables | None, budget: int | None = None) -> ChatRequest:
    """Add `chat_template_kwargs` and a `reasoning_budget` to a request."""
    if not isinstance(variables, Mapping | None):
        refuse("chat_template_kwargs", variables, "a dict of the template's variables")
    limit = None if budget is None else Budget(arguments.whole("reasoning_budget", budget, 0))
    return replace(request, variables=variables or {}, budget=limit)


def chat_prompt(
    loaded: Loaded,
    request: ChatRequest,
    reasoning: Reasoning,
    sampling: Sampling,
    context: int | None = None,
    name: str = "messages",
) -> ChatPrompt:
    """Make the prompt that asks for a reply."""
    with loaded.chat_template() as template:
        request = _with_reasoning(request, reasoning, template, sampling.constrained)
        return prepare(request, template, loaded.shared.header.tokenizer, sampling, context, name)


def transcript(loaded: Loaded, request: ChatRequest, reasoning: Reasoning) -> tuple[str, list[int]]:
    """Lay a chat out as a dataset's is, with no start of a reply. Return its text and its tokens."""
    with loaded.chat_template() as template:
        tokenizer = template.reply_tokenizer(loaded.shared.header.tokenizer)
        variables = checked_variables(_with_reasoning(request, reasoning, template, False))
        if reasoning is None and REASONING_SWITCH not in request.variables:
            del variables[REASONING_SWITCH]
        entries = checked_messages("messages", request.messages)
        messages = [Message(entry["role"], entry["content"], entry) for entry in entries]
        tools = [tool.definition for tool in checked_tools(request.tools)] or None
        parts = template.render(messages, tokenizer, reply=False, tools=tools, variables=variables)
        return "".join(text for text, _ in parts), encode_prompt(tokenizer, parts)


def _with_reasoning(
    request: ChatRequest, reasoning: Reasoning, template: ChatTemplate, constrained: bool
) -> ChatRequest:
    if isinstance(reasoning, bool | None):
        return replace(request, reasoning=template.reasoning_switch(reasoning, constrained))
    if not isinstance(reasoning, str) or reasoning not in get_args(Effort):
        refuse("reasoning", reasoning, 'True, False, None, "low", "medium" or "high"')
    if _EFFORT not in template.source:
        logging.getLogger("ggrt").warning(
            "this chat template has no levels of reasoning, so %r only asks for some; give True", reasoning
        )
    return replace(request, reasoning=True, variables={_EFFORT: reasoning, **request.variables})
