"""Which tokens of a chat are the assistant's, with templates that have the habits of real ones."""

import json

import pytest

from ggrt.datasets.corpus import Corpus
from ggrt.errors import InputError
from ggrt.evaluate.replies import scored_replies
from ggrt.runtime.header import Header
from tests.tiny.builder import TinyModel
from tests.tiny.vocabulary import CHAT_TEMPLATE

# As Qwen3's: only the last reply has its reasoning, or else an empty pair of tags.
REASONS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}:"
    "{% if loop.last and m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}{% for call in m.tool_calls or [] %}[{{ call.function.name }}]{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
)
# As Mistral's: the system prompt goes with the last message, and only if that is the user's.
MOVES_SYSTEM = (
    "{% for m in messages[1:] %}{% if m.role == 'user' %}[{{ messages[0].content if loop.last }}"
    "{{ m.content }}]{% else %} {{ m.content }}</s>{% endif %}{% endfor %}"
)
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "the end"},
    {"role": "assistant", "content": "the end", "reasoning_content": "so"},
    {"role": "user", "content": "and"},
    {"role": "assistant", "content": "of <|im_end|> in"},
    {"role": "user", "content": "more"},
]
CALL = {"role": "assistant", "tool_calls": [{"name": "row", "arguments": {}}]}


@pytest.fixture
def scored(tmp_path):
    def texts(template, chats, context=276, most=None):
        """The scored text of each passage of each chat."""
        header = Header.read(TinyModel(tokenizer="bpe", keys={"tokenizer.chat_template": template}).path)
        (path := tmp_path / "chats.json").write_text(json.dumps([{"messages": chat} for chat in chats]))
        return [
            [b"".join(header.tokenizer.piece(t, special=True) for t in each.targets).decode() for each in own]
            for _, own in scored_replies(header, Corpus([path]), context, most)
        ]

    return texts


@pytest.mark.parametrize(
    ("template", "chat", "passages"),
    [
        (CHAT_TEMPLATE, CHAT, ["the end<|im_end|>of <|im_end|> in<|im_end|>"]),
        (CHAT_TEMPLATE, CHAT[2:4], ["the end<|im_end|>"]),
        (REASONS, CHAT, ["so</think>the end<|im_end|>", "of <|im_end|> in<|im_end|>"]),
        (REASONS, [CHAT[1], CALL, {"role": "tool", "content": "ok"}], ["[row]<|im_end|>"]),
        (MOVES_SYSTEM, CHAT, [" the end</s> of <|im_end|> in</s>"]),
    ],
    ids=["plain", "the assistant first", "reasoning", "a call", "a moving system prompt"],
)
def test_a_reply_is_scored_as_it_was_generated_with_the_token_that_ends_it(scored, template, chat, passages):
    assert scored(template, [chat]) == [passages]


def test_what_is_left_out_is_reported(scored, caplog):
    chats = [CHAT[1:], CHAT[:2], CHAT, CHAT[1:]]
    assert scored(CHAT_TEMPLATE, chats, context=27, most=3) == [["the e"]]
    assert [message[:20] for message in caplog.messages] == ["2 of 3 chats are lon", "2 of 3 chats have no"]
    with pytest.raises(InputError, match="first 5 tokens; use a larger context"):
        scored(CHAT_TEMPLATE, chats, 5)
    with pytest.raises(InputError, match="no chat has a turn"):
        scored(CHAT_TEMPLATE, [CHAT[:2]])
