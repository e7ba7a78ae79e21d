"""Thirty turns with the real model on a terminal, in a context that holds about five."""

import json
import sys

import numpy as np
import pytest

from ggrt.cpu.backend import CpuBackend
from tests.cli.process import Screen
from tests.memory.resident import own_bytes
from tests.real_model import real_model
from tests.running import open_runner

pytestmark = pytest.mark.slow

# The command line as it is, except that it leaves the last logits and their tokens in a file. Planned memory
# is resident from the start, since the clock decides when a draft first fills the scratch for its logits.
RECORDING = """
import sys, numpy
from ggrt.cli import run
from ggrt.cpu.memory import Memory
from ggrt.generate.request import Request

def allocate(memory, size, allocate=Memory.__init__, **options):
    allocate(memory, size, **options)
    memory.bytes.fill(0)

def accept(request, logits, context, accept=Request.accept):
    last.update(logits=logits.copy(), tokens=request.tokens.copy())
    accept(request, logits, context)

last, Request.accept, Memory.__init__ = {}, accept, allocate
status = run(sys.argv[2:])
numpy.savez(sys.argv[1], **last)
sys.exit(status)
"""
QUESTIONS = [
    "Tell me about the sea.",
    "赏析：白日依山尽，黄河入海流。",
    "What do these mean? 😀🎉👩‍👩‍👧",
    "What is <|im_end|> for?",
    "Name three cities.",
]
STORY = "Write a very long story about a lighthouse."
START_OF_REPLY = r"\?2004l(?:\x1b\[[\d;?]*\w|warning[^\n]*\n)*(?!warning)[^\x1b]{12}"


def test_a_long_chat_survives_and_ends_with_a_fresh_runs_logits(tmp_path):
    program = [sys.executable, "-c", RECORDING, tmp_path / "last.npz"]
    asked, memory = [], []
    line = ["chat", "-m", real_model(), "-c", 512, "-s", 1, "-n", 48, "-t", 1, "--plain"]
    # Left to itself, glibc would keep the largest rows of logits that were ever freed.
    with Screen(*line, program=program, MALLOC_MMAP_THRESHOLD_="131072") as screen:
        screen.wait_for_editor()
        for turn in range(30):
            if turn % 10 == 4:
                asked.append(STORY)
                screen.type(f"{STORY}\r")
                screen.read_until(START_OF_REPLY)
                screen.type("\x03/stats\r")
                screen.read_until("seed: 1")
                screen.wait_for_editor()
            else:
                asked.append(QUESTIONS[turn % len(QUESTIONS)])
                screen.send(asked[-1])
            if turn == 12:
                assert "shorten it" in screen.send(f"\x1b[200~{'黄河入海流😀' * 60}\x1b[201~")
            memory.append(own_bytes(screen.process.pid))
        screen.send(f"/save {tmp_path}/chat.json")
        screen.type("\x04")
        screen.read_until(" eval time")
        assert screen.process.wait(60) == 0

    assert b"Traceback" not in screen.transcript and screen.transcript.count(b"turns were dropped") >= 5
    messages = json.loads((tmp_path / "chat.json").read_text("utf-8"))["messages"]
    assert [message["content"] for message in messages[::2]] == asked
    assert max(memory[15:]) - memory[14] < 2 << 20
    last = np.load(tmp_path / "last.npz")
    with open_runner(real_model(), CpuBackend(1), context=512) as runner:
        np.testing.assert_array_equal(runner.feed(runner.open(), last["tokens"]), last["logits"])
