"""A budget ends reasoning, in a model that would never end it."""

import numpy as np
import pytest

from ggrt.chat.budget import Budget
from ggrt.sampling.settings import Sampling
from tests import scripted
from tests.chat.chatting import Chat

TURNS = "{{ messages[0].content }}{# </think> #}[assistant]"
HEADED = "{{ messages[0].content }}{# <|channel|><|message|><|end|> #}<|start|>assistant"


def reply(template, wishes, budget, control=None, **sampling):
    """What a model writes that wants to write these texts, going on to the next whenever it is overruled."""
    chat, settings = Chat(template, control), Sampling(temperature=0, **sampling)
    sampler = chat.prompt(sampling=settings, budget=budget).sampler(settings)
    written = []
    for index, wish in enumerate(wishes):
        wanted = [*chat.tokens(wish), scripted.END]
        while wanted and len(written) < 200:
            logits = np.zeros(chat.tokenizer.size, np.float32)
            logits[wanted[0]] = 1
            written.append(sampler.choose(logits, written))
            if written[-1] == wanted[0]:
                del wanted[0]
            elif index + 1 < len(wishes):
                break
        if not wanted:
            break
    return b"".join(chat.tokenizer.piece(each, special=True) for each in written[:-1]).decode()


@pytest.mark.parametrize("control", [[], ["<think>", "</think>"]])
@pytest.mark.parametrize(
    ("opened", "wishes", "budget", "expected"),
    [
        ("", ["<think>abcdef", "Z"], Budget(3), "<think>abc</think>Z"),
        ("", ["<think>abcdef", "Z"], Budget(3, " Enough."), "<think>abc Enough.</think>Z"),
        ("", ["<think>ab</think>A long answer"], Budget(3), "<think>ab</think>A long answer"),
        ("", ["No reasoning"], Budget(0), "No reasoning"),
        ("<think>", ["abcdef", "Z"], Budget(0), "</think>Z"),
        ("<think>", ["ab€cd", "Z"], Budget(3), "ab€</think>Z"),
    ],
)
def test_reasoning_ends_at_its_budget(control, opened, wishes, budget, expected):
    assert reply(TURNS + opened, wishes, budget, control) == expected


def test_the_answer_after_it_still_fits_its_grammar():
    found = reply(TURNS + "<think>", ["abcdef", "yes"], Budget(2), grammar='root ::= "yes"')
    assert found == "ab</think>yes"


def test_a_channel_is_closed():
    analysis, final = "<|channel|>analysis<|message|>", "<|start|>assistant<|channel|>final<|message|>Z"
    assert reply(HEADED, [f"{analysis}abcdef", final], Budget(2)) == f"{analysis}ab<|end|>{final}"
