"""Lay a dataset's chats out with a model's template, and find the tokens that the assistant wrote."""

from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import suppress
from types import MappingProxyType
from typing import NamedTuple

from ggrt.chat.dialect import REASONING
from ggrt.chat.template import REASONING_SWITCH, ChatTemplate, Message, has_template
from ggrt.chat.trust import Parts
from ggrt.datasets import chats
from ggrt.datasets.chats import Chat
from ggrt.datasets.documents import Document
from ggrt.errors import InputError, ModelError, use
from ggrt.formats.metadata import Metadata
from ggrt.generate.text import encode_prompt
from ggrt.runtime.state.prefixes import common_prefix
from ggrt.tokenizer import Tokenizer

_OTHER_REPLY = chats.Turn("assistant", "\x01", {})  # which starts as no real one does


class Reply(NamedTuple):
    """One of the assistant's turns."""

    tokens: list[int]  # of the chat up to its end
    start: int


def template_of(metadata: Metadata) -> ChatTemplate:
    if not has_template(metadata):
        raise InputError(f"{metadata.source} has no chat template to lay chats out with", "give plain text")
    return ChatTemplate(metadata)


def laid_out(
    chat: Chat,
    template: ChatTemplate,
    tokenizer: Tokenizer,
    variables: Mapping[str, object] = MappingProxyType({}),
) -> Parts:
    messages = [Message(*turn) for turn in chat.turns]
    try:
        parts = template.render(messages, tokenizer, reply=False, tools=chat.tools, variables=variables)
    except ModelError as error:
        raise InputError(f"{chat.place}: {error.cause}", "mend or remove that chat") from None
    # Many templates skip a role that they do not know, and raise no error.
    for turn in chat.speakers:
        if turn.content.strip() not in "".join(text for text, _ in parts):
            raise InputError(
                f"{chat.place}: the chat template has no place for the role {turn.role!r:.60}",
                "name it system, user, assistant or tool",
            )
    return parts


def replies_in(
    documents: Iterable[Document], metadata: Metadata, tokenizer: Tokenizer
) -> Generator[tuple[str, Iterator[Reply]], None, None]:
    """Yield each chat's place and its replies, which are laid out as they are taken."""
    with template_of(metadata) as template:
        for document in documents:
            if not isinstance(document, Chat):
                raise InputError(
                    "the input has plain text, in which there are no assistant's turns",
                    "give only chats",
                    use("leave out", assistant_only=None),
                )
            yield document.place, _replies(document, template, tokenizer)


def _replies(chat: Chat, template: ChatTemplate, tokenizer: Tokenizer) -> Iterator[Reply]:
    """Lay each reply out as the chat's last, which is how it was generated.

    Templates rewrite earlier turns, for instance to drop their reasoning.
    """
    switch = {REASONING_SWITCH: True} if any(REASONING in turn.fields for turn in chat.turns) else {}
    endings = template.reply_tokenizer(tokenizer).end_of_generation

    def encoded(turns: list[chats.Turn], **variables: object) -> list[int]:
        parts = laid_out(chat._replace(turns=turns), template, tokenizer, switch | variables)
        return encode_prompt(tokenizer, parts)

    for index, turn in enumerate(chat.turns):
        if turn.role != "assistant":
            continue
        before = chat.turns[:index]
        tokens = encoded([*before, turn])
        # A reply starts where another would part from it, and after its prompt. Either test alone can come
        # too early, since some templates move the system prompt, and some treat calls and answers apart.
        start = max(1, common_prefix(tokens, encoded([*before, _OTHER_REPLY])))
        with suppress(InputError):  # some templates refuse a prompt with no question in it
            prompt = encoded(before, add_generation_prompt=True) if before else []
            start = max(start, common_prefix(tokens, prompt))
        end = next((at + 1 for at in range(start, len(tokens)) if tokens[at] in endings), len(tokens))
        yield Reply(tokens[:end], start)
