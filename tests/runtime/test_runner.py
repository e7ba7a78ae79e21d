"""What a runner promises whatever runs it: here the reference backend."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ggrt.errors import ContextFullError, InputError
from ggrt.formats.blocks import TensorType
from ggrt.graph import ops
from ggrt.graph.graph import HIDDEN
from ggrt.runtime.header import Header
from ggrt.runtime.model import Model
from ggrt.runtime.runner import Runner, Span
from ggrt.scheduler.placement import Offload
from ggrt.scheduler.plan import Planner
from ggrt.scheduler.work import Want, Work
from tests.reference.backend import NumpyBackend
from tests.running import plan_for
from tests.scheduler.strategies import MODELS, offloads
from tests.tiny.builder import TinyModel

TOKENS = np.random.default_rng(0).integers(0, 320, 100).tolist()


def start(tiny=MODELS[0], offload=None, **work):
    header = Header.read(tiny.path)
    plan = plan_for(
        header, NumpyBackend("CPU"), offload, key_type=TensorType.F32, value_type=TensorType.F32, **work
    )
    return Runner(Model(header, plan.weights), plan)


def fresh(tokens, tiny=MODELS[0]):
    runner = start(tiny)
    return runner.feed(runner.open(), tokens)


def assert_same(actual, expected):
    """Values are stored as f32 between ops, and nothing else is rounded."""
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-5, equal_nan=False)


def exercise(runner):
    """Run every pass, with batches on both sides of the streaming thresholds."""
    first, second = runner.open(), runner.open()
    spans = [Span.appending(second, TOKENS[:50], 36), Span.appending(first, TOKENS[50:53], 3)]
    hidden = runner.step(spans, Want.LOGITS)[HIDDEN]
    second.shift(3, 20)
    logits = [runner.feed(second, TOKENS[:1]), runner.feed(first, TOKENS[:34]), *runner.logits(hidden)]
    return np.concatenate([*logits, runner.log_probabilities(hidden, TOKENS[: len(hidden)])])


@settings(max_examples=15)
@given(st.sampled_from(MODELS), offloads())
def test_every_placement_gives_the_same_bits(tiny, offload):
    expected = exercise(start(tiny, parallel=2))
    assert np.isfinite(expected).all()
    assert np.array_equal(exercise(start(tiny, offload, parallel=2)), expected)


def test_only_a_large_batch_passes_through_the_streaming_gpu():
    gpu = NumpyBackend("GPU")
    runner = start(offload=Offload(streaming=gpu))
    runner.feed(sequence := runner.open(), TOKENS[:32])
    assert not gpu.ran
    runner.feed(sequence, TOKENS[:33])
    assert any(isinstance(op, ops.MatMul) for op in gpu.ran)


@pytest.mark.parametrize("micro_batch", [1, 7, 64, 512])
def test_all_ways_to_the_logits_agree(micro_batch):
    stepped = start()
    sequence = stepped.open()
    expected = np.array([stepped.feed(sequence, [token]) for token in TOKENS[:70]])
    runner = start(micro_batch=micro_batch)
    sequence = runner.open()
    hidden = runner.step([Span.appending(sequence, TOKENS[:70], 67)], Want.LOGITS)[HIDDEN]
    assert_same(runner.logits(hidden), expected[3:])
    scores = expected[np.arange(70), TOKENS[1:71]] - np.logaddexp.reduce(expected.astype(float), axis=1)
    assert_same(runner.log_probabilities(hidden, TOKENS[4:71]), scores[3:])
    sequence.truncate(0)
    assert_same(runner.feed(sequence, np.array(TOKENS[:70])), expected[-1])


ACTIONS = st.tuples(
    st.sampled_from(["feed", "spans", "truncate", "shift"]),
    st.integers(0, 2),
    st.integers(0, 9),
    st.integers(1, 12),
)


@settings(max_examples=25)
@given(st.lists(ACTIONS, min_size=4, max_size=12))
def test_any_history_equals_a_fresh_run_of_the_tokens_that_remain(actions):
    """With one block a cached key depends only on its token and position, so this holds for shifts too."""
    yarn = {"llama.rope.scaling.type": "yarn", "llama.rope.scaling.factor": 4.0}
    tiny = TinyModel(blocks=1, rope_freqs=True, keys=yarn)
    runner, kept = start(tiny, parallel=3, micro_batch=5), [[], [], []]
    sequences = [runner.open() for _ in kept]
    for action, index, first, count in [("spans", 0, 0, 12), *actions]:
        sequence, tokens = sequences[index], TOKENS[first : first + count]
        if action == "feed":
            runner.feed(sequence, tokens)
            kept[index] += tokens
        elif action == "spans":
            runner.step(
                [Span.appending(each, tokens, count) for each in sequences[index:] + sequences[:index]]
            )
            kept = [some + tokens for some in kept]
        elif action == "truncate":
            sequence.truncate(first)
            del kept[index][first:]
        elif first + count <= len(kept[index]):
            sequence.shift(first, count)
            del kept[index][first : first + count]
    for sequence, tokens in zip(sequences, kept, strict=True):
        assert sequence.tokens == tokens
        assert_same(runner.feed(sequence, [5]), fresh([*tokens, 5], tiny))


def test_a_part_runs_from_the_values_of_the_parts_before():
    whole = start(MODELS[1], Offload((NumpyBackend("GPU"),), 2), wants=Want.LOGITS, micro_batch=4)
    planner, values = Planner(whole.plan.graph, whole.plan.placement, whole.plan.work), {}
    for segments in (range(1), range(1, 3), range(3, 5)):
        plan = planner.plan(segments)
        runner = Runner(Model(whole.model.header, plan.weights), plan)
        results = runner.step([Span.appending(runner.open(), TOKENS[:9], 1)], Want.LOGITS, values)
        values |= results.values
    assert_same(results.logits()[0], fresh(TOKENS[:9], MODELS[1]))


def test_nothing_in_gives_nothing_out():
    runner = start()
    sequence = runner.open()
    hidden = runner.step([Span.appending(sequence, TOKENS[:3])], Want.LOGITS)[HIDDEN]
    assert hidden.shape == runner.step([], Want.LOGITS)[HIDDEN].shape == (0, 64)
    assert runner.logits(hidden).shape == (0, 320) and runner.log_probabilities(hidden, []).shape == (0,)
    assert sequence.tokens == TOKENS[:3] and not sequence.pending


ROWS = np.zeros((2, 64), np.float32)
MISTAKES = {
    "no tokens": (lambda r, s: r.feed(s, []), "no tokens"),
    "a token too large": (lambda r, s: r.feed(s, [1, 2, 3, 4, 5, 320]), "no token 320"),
    "a negative token": (lambda r, s: r.feed(s, [-1]), "no token -1"),
    "a fraction of a token": (lambda r, s: r.feed(s, [1.5]), "no token 1.5"),
    "a vast token": (lambda r, s: s.extend([1, 2**40]), "no token"),
    "a full context": (lambda r, s: r.feed(s, [1] * 11), "21 tokens do not fit in a context of 20"),
    "a sequence too many": (lambda r, s: [r.open(), r.open()], "no more sequences"),
    "a sequence twice": (lambda r, s: r.step([Span(s, 0), Span(s, 0)]), "the same sequence"),
    "a negative length": (lambda r, s: s.truncate(-1), "cannot keep -1"),
    "a shift past the end": (lambda r, s: s.shift(5, 6), "cannot keep 5 and discard 6"),
    "a shift backwards": (lambda r, s: s.shift(5, -1), "cannot keep 5 and discard -1"),
    "narrow hidden states": (lambda r, s: r.logits(ROWS[:, :63]), "rows of 64"),
    "hidden states of one axis": (lambda r, s: r.logits(ROWS[0]), "rows of 64"),
    "too few targets": (lambda r, s: r.log_probabilities(ROWS, [1]), "1 targets for 2 rows"),
    "a bad target": (lambda r, s: r.log_probabilities(ROWS, [1, 320]), "no token 320"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_refused_and_changes_nothing(name):
    mistake, cause = MISTAKES[name]
    runner = start(context=20, parallel=2, micro_batch=4)
    runner.feed(sequence := runner.open(), TOKENS[:10])
    with pytest.raises(ContextFullError if name == "a full context" else InputError, match=cause):
        mistake(runner, sequence)
    assert sequence.tokens == TOKENS[:10] and not sequence.pending
    assert_same(runner.feed(sequence, TOKENS[10:20]), fresh(TOKENS[:20]))


@pytest.mark.parametrize(
    "options",
    [{"context": -1}, {"context": 2**24 + 1}, {"micro_batch": 0}, {"parallel": 0}, {"sequences": 5000}],
    ids=str,
)
def test_sizes_out_of_range_are_refused(options):
    with pytest.raises(InputError, match="out of range"):
        start(**options)


@pytest.mark.parametrize("cache_type", [TensorType.MXFP4, TensorType.Q4_K], ids=repr)
def test_a_cache_type_without_kernels_is_refused(cache_type):
    with pytest.raises(InputError, match="use one of F32, F16, BF16, Q8_0"):
        Work(64, key_type=cache_type, value_type=cache_type)


def test_a_closed_runner_says_so():
    with start() as runner:
        runner.feed(sequence := runner.open(), [1])
    with pytest.raises(InputError, match="closed"):
        runner.feed(sequence, [1])
    runner.close()


def test_after_an_interruption_the_cache_holds_what_it_claims(monkeypatch):
    runner = start(micro_batch=4)
    host, sequence = runner.plan.placement.host, runner.open()
    evaluate = host.evaluate

    def interrupted(op, inputs, batch, caches):
        results = evaluate(op, inputs, batch, caches)
        if isinstance(op, ops.CacheShift) or (isinstance(op, ops.Attention) and 9 in batch.positions):
            raise KeyboardInterrupt
        return results

    with monkeypatch.context() as patch:
        patch.setattr(host, "evaluate", interrupted)
        with pytest.raises(KeyboardInterrupt):
            runner.feed(sequence, TOKENS[:12])
        assert sequence.computed == 8
        with pytest.raises(KeyboardInterrupt):
            sequence.shift(2, 3)
        assert sequence.computed == 2
    assert_same(runner.feed(sequence, [5]), fresh([*TOKENS[:2], *TOKENS[5:12], 5]))
