"""Ctrl-C can come between any two lines. It must get through, and leave the session whole."""

import contextlib
import itertools
import sys
import threading
from inspect import CO_GENERATOR

import numpy as np
import pytest

import ggrt
from ggrt.graph.values import PAGE
from ggrt.runtime.runner import Runner
from tests.tiny.builder import TinyModel
from tests.tiny.hybrids import HybridModel

CONTEXT = 3 * PAGE
MODELS = {
    "full": TinyModel(context=CONTEXT),
    "window": TinyModel("gemma2", context=CONTEXT, tied=True, keys={"gemma2.attention.sliding_window": 20}),
    "recurrent": HybridModel(context=CONTEXT, blocks=2, pattern="RA"),
}
WATCHED = ("generate/loop.py", "runtime/runner.py", "runtime/programs.py", "runtime/state/")
SAMPLING = ggrt.Sampling(seed=1, ignore_eos=True)
PROMPTS = [[*range(5, 5 + length), index] for index, length in enumerate((3, PAGE + 6, PAGE + 6, 2 * PAGE))]


@pytest.fixture(scope="module", params=MODELS.values(), ids=MODELS)
def model(request):
    with ggrt.Model(request.param.path, gpu_layers=0, threads=1) as model:
        yield model


@contextlib.contextmanager
def interrupting(count):
    """Raise KeyboardInterrupt at that call or return in the watched files: Python looks for signals there."""
    events = itertools.count()

    def profile(frame, event, argument):
        code = frame.f_code
        # Python drops what a generator raises while it is being collected.
        watched = any(name in code.co_filename for name in WATCHED) and not code.co_flags & CO_GENERATOR
        if watched and event in ("call", "c_return") and next(events) == count:
            raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        yield events
    finally:
        sys.setprofile(None)


def moments(action, how_many):
    with interrupting(-1) as events:
        action()
    return np.linspace(0, next(events) * 0.9, how_many, dtype=int)


def in_another_thread(action):
    results = []
    thread = threading.Thread(target=lambda: results.append(action()), daemon=True)
    thread.start()
    thread.join(30)
    return results[0]


def test_many_prompts_can_be_interrupted_anywhere(model):
    def generate():
        streams = session.complete_many(PROMPTS, max_tokens=2, sampling=SAMPLING)
        return [("".join(stream), stream.tokens) for stream in streams]

    with ggrt.Session(model) as session:
        full, expected = session.feed([7] * CONTEXT), generate()
        session.feed([7] * CONTEXT)
        for moment in moments(generate, 60):
            session.truncate(0)
            session.feed([7] * CONTEXT)  # which needs every page
            with pytest.raises(KeyboardInterrupt), interrupting(moment):
                generate()
            assert in_another_thread(generate) == expected
        assert np.array_equal(session.feed([7] * CONTEXT), full)


@pytest.mark.parametrize("all_positions", [False, True])
def test_an_interrupted_feed_can_be_repeated(model, all_positions):
    def feed():
        return session.feed(PROMPTS[-1], all_positions=all_positions)

    with ggrt.Session(model) as session:
        session.feed([5, 6, 7])
        expected = feed()
        session.truncate(3)
        for moment in moments(feed, 30):
            session.truncate(3)
            with pytest.raises(KeyboardInterrupt), interrupting(moment):
                feed()
            assert session.tokens == [5, 6, 7]
            assert np.array_equal(in_another_thread(feed), expected)


def test_scoring_can_be_interrupted_anywhere(model):
    def score():
        return session.score(PROMPTS[1], [[8], [9] * 5, [10] * (CONTEXT - len(PROMPTS[1]))])

    with ggrt.Session(model) as session:
        expected = score()
        for moment in moments(score, 20):
            with pytest.raises(KeyboardInterrupt), interrupting(moment):
                score()
            session.truncate(0)
            session.feed([7] * CONTEXT)  # which needs every page
            assert in_another_thread(score) == expected


@pytest.mark.parametrize("error", [KeyboardInterrupt, ggrt.DeviceError])
def test_a_failed_step_ends_every_stream_though_text_is_held_back(model, monkeypatch, error):
    def fail(*_):
        raise error("failed")

    (letter,) = model.tokenize("aa", add_special=False)[-1:]
    sampling, stop = ggrt.Sampling(logit_bias={letter: 100}), model.detokenize([letter]) + "Z"
    with ggrt.Session(model) as session:
        first, second = session.complete_many([[5], [6]], stop=stop, sampling=sampling)
        next(first)
        monkeypatch.setattr(Runner, "step", fail)
        if error is not KeyboardInterrupt:
            next(first)  # what was held back
        with pytest.raises(error):
            next(first)
        monkeypatch.undo()
        with pytest.raises(ggrt.GgrtError):
            list(second)
