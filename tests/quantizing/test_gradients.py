from contextlib import closing

import numpy as np
import pytest

from ggrt.embedding.inputs import Framer
from ggrt.formats.blocks import TensorType
from ggrt.graph import ops
from ggrt.graph.graph import LOGITS
from ggrt.quantizing.gradients import attention, backpropagation, products, recurrent, routing
from ggrt.quantizing.gradients.backpropagation import Tape, backpropagate
from ggrt.quantizing.gradients.rule import Run
from ggrt.quantizing.gradients.sensitivity import no_sensitivities
from ggrt.quantizing.matrices import matrices_of
from ggrt.quantizing.samples import as_used, embedding_noise, fisher_noise, score_noise
from ggrt.quantizing.workers import Workers
from ggrt.runtime.header import Header
from tests.convert.quantizing import floats
from tests.embedding.checkpoints import QUERY, TEXTS, model_path, recorded
from tests.tiny import oracle
from tests.tiny.builder import TinyModel
from tests.tiny.families import TinyLatent, TinyMixture

# Other types would only compile more decoders.
NAMES = [name for name, model in oracle.MODELS.items() if model.weight_type is TensorType.F32]
# With this seed no two experts nearly tie, so a small step changes no choice.
TOKENS = np.random.default_rng(1).integers(0, 12, 20, np.int32)


@pytest.fixture
def workers(monkeypatch):
    """With tiles so small that tiny models have several."""
    monkeypatch.setattr(products, "STRIP", 48)
    monkeypatch.setattr(products, "STRIDE", 64)
    monkeypatch.setattr(attention, "QUERY_TILE", 16)
    monkeypatch.setattr(recurrent, "SCAN_TILE", 8)
    with closing(Workers(1)) as pool:
        yield pool


def result(part, run, *inputs):
    """Return the last output of a part: its logits, or the one value that it hands on."""
    tape = Tape(part, run, dict(zip(part.inputs, inputs, strict=True)))
    return tape.outputs[part.results.get(LOGITS, part.outputs[-1])]


def logits_of(model, tokens, workers, first_output=0):
    return result(model.graph, Run(tokens, first_output, workers, {})).astype(np.float64)


@pytest.mark.parametrize("name", NAMES)
def test_the_way_forward_is_llama_cpps(name, workers):
    tokens, expected = oracle.recorded(name)
    logits = logits_of(Header.read(oracle.MODELS[name].path), np.array(tokens, np.int32), workers)
    scores = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    errors = scores[np.arange(len(expected)), tokens[1 : len(expected) + 1]] - expected
    assert np.sqrt(np.mean(errors**2)) <= oracle.tolerance(name, half=False)


@pytest.mark.parametrize("name", NAMES)
def test_the_way_back_is_the_derivative(name, workers):
    graph, random = Header.read(oracle.MODELS[name].path).graph, np.random.default_rng(2)
    run, cuts = Run(TOKENS, 7, workers, {}), graph.inseparable()
    for segments in (cuts[1], range(cuts[-2].start, cuts[-1].stop)):
        part, made = graph.part(segments), Tape(graph.part(range(segments.start)), run, {}).outputs
        given = {value: made[value] for value in part.inputs}
        (start, *_), (hidden, *others) = given, given.values()
        step = (random.standard_normal(hidden.shape) * hidden.std() * 3e-4).astype(np.float32)
        change = (result(part, run, hidden + step, *others) - result(part, run, hidden - step, *others)) / 2
        # The residual's own share would hide a fault in a branch.
        direction = change - step if change.shape == step.shape else change
        end = part.results.get(LOGITS, part.outputs[-1])
        found = np.vdot(Tape(part, run, given).rewind({end: direction})[start], step)
        assert abs(found - np.vdot(direction, change)) <= 5e-3 * np.vdot(direction, direction)


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("token_embd.weight", TinyModel()),
        ("output.weight", TinyModel()),
        ("blk.0.attn_qkv.weight", TinyModel("phi3")),
        ("blk.0.ffn_down_exps.weight", TinyModel(experts=3, feed_forward=32)),
        (
            "blk.0.ffn_gate_up_exps.weight",
            TinyMixture(blocks=1, dense_blocks=0, expert_width=8, fused_experts=True),
        ),
        (
            "blk.0.attn_kv_b.weight",
            TinyLatent(blocks=1, head_size=12, rotated=4, value_size=5, latent=16, one_matrix=True),
        ),
    ],
)
def test_the_sums_are_of_each_weights_squared_derivative(name, model, workers, tmp_path):
    header, seed = Header.read(model.path), np.random.default_rng(2).standard_normal((13, 320), np.float32)
    matrix = next(matrix for matrix in matrices_of(header) if matrix.name == name)
    run = Run(TOKENS, 7, workers, no_sensitivities([matrix]))
    backpropagate(header.graph, run, lambda _: seed, tapes=1, folder=tmp_path, on_step=lambda _: None)
    rows, columns, *_ = run.found[matrix]

    held = header.holding(matrix.tensors)
    weights = held.file.tensors[name].data.view(np.float32).reshape(matrix.experts, matrix.rows, -1)[-1]
    assert np.array_equal(weights, floats(matrix.tensors[0]).reshape(matrix.experts, matrix.rows, -1)[-1])

    def squared_derivative(row, column):
        results = []
        for step in (2e-3, -4e-3):
            weights[row, column] += step
            results.append(np.vdot(logits_of(held, TOKENS, workers, 7), seed))
        weights[row, column] += 2e-3
        return ((results[0] - results[1]) / 4e-3) ** 2

    row = int(TOKENS[0]) if name.startswith("token") else matrix.rows - 1
    by_row = sum(squared_derivative(row, column) for column in range(matrix.columns))
    assert rows[-1, row] == pytest.approx(by_row, rel=0.01)
    assert columns.sum(axis=1) == pytest.approx(rows.sum(axis=1), rel=1e-4)
    if matrix.rows <= 96:
        by_column = sum(squared_derivative(row, matrix.columns - 1) for row in range(matrix.rows))
        assert columns[-1, -1] == pytest.approx(by_column, rel=0.01)


def test_memory_and_threads_change_no_bit(tmp_path, monkeypatch):
    monkeypatch.setattr(backpropagation, "_LOGITS_AT_ONCE", 5 * 320)
    model, results = Header.read(TinyModel(experts=3, blocks=3).path), []
    for tapes, threads in ((0, 1), (2, 3), (9, 2)):
        with closing(Workers(threads)) as workers:
            run, shares = Run(TOKENS, 7, workers, no_sensitivities(matrices_of(model))), []
            backpropagate(model.graph, run, np.tanh, tapes=tapes, folder=tmp_path, on_step=shares.append)
        assert sum(shares) == pytest.approx(1)
        results.append(b"".join(part.tobytes() for found in run.found.values() for part in found))
    assert len(set(results)) == 1


def test_the_noise_has_the_covariance_of_the_logits_fisher_information():
    logits = np.array([2, 0, -1, 1, -90], np.float32)
    p = np.exp(logits) / np.exp(logits).sum()
    noise = fisher_noise(np.tile(logits, (40_000, 1)), np.random.default_rng(0))
    np.testing.assert_allclose(noise.T @ noise / len(noise), np.diag(p) - np.outer(p, p), atol=0.003)


@pytest.mark.parametrize("name", ["nomic", "cross-encoder"])
def test_an_encoder_gives_transformers_results_and_their_derivative(name, workers, tmp_path):
    def seed(rows):
        results.append(rows[0] if ranks else rows.mean(axis=0))
        return (
            np.ones_like(rows) * direction * (np.arange(len(rows))[:, None] == 0 if ranks else 1 / len(rows))
        )

    def measure(step):
        weights[0] += step
        run = Run(text.tokens, 0, workers, no_sensitivities([matrix]))
        options = {"first_size": text.first_size, "tapes": 0, "folder": tmp_path, "on_step": lambda _: None}
        backpropagate(held.graph, run, seed, **options)
        return run.found[matrix].rows[0, 0]

    model, ranks, results = as_used(Header.read(model_path(name), any_kind=True)).model, "cross" in name, []
    framer, matrix = Framer(model, 512), next(each for each in matrices_of(model) if each.block == 0)
    text = framer.pair(QUERY, TEXTS[0], "") if ranks else framer.text(TEXTS[0], "")
    held, expected = model.holding(matrix.tensors), recorded(name)[0]
    matrix = next(each for each in matrices_of(held) if each.name == matrix.name)
    weights = held.file.tensors[matrix.name].data.view(np.float32).reshape(matrix.rows, -1)
    direction, steps = np.sign(expected).astype(np.float32), 5e-3 * np.eye(matrix.columns, dtype=np.float32)
    found = measure(0)
    np.testing.assert_allclose(results[0], expected, atol=2e-3)
    for step in steps:
        measure(step)
    assert found == pytest.approx(np.square(np.diff(np.array(results) @ direction) / 5e-3).sum(), rel=0.1)


@pytest.mark.parametrize("mean", [False, True])
def test_an_embeddings_noise_measures_cosine_distance(mean):
    random = np.random.default_rng(0)
    states, change = random.standard_normal((2, 5, 16)) * [[[3]], [[0.01]]]
    one, other = (rows.mean(axis=0) if mean else rows[0] for rows in (states, states + change))
    squares = [np.vdot(embedding_noise(states, random, mean=mean), change) ** 2 for _ in range(2000)]
    cosine = one @ other / np.linalg.norm(one) / np.linalg.norm(other)
    assert np.mean(squares) / 2 == pytest.approx(1 - cosine, rel=0.1)


def test_a_scores_noise_measures_its_squared_change():
    random, change = np.random.default_rng(0), np.array([[3.0, 1.0], [9.0, 9.0]])
    squares = [np.vdot(score_noise(change, random, asks=False), change) ** 2 for _ in range(500)]
    assert np.mean(squares) == pytest.approx(3**2 + 1**2, rel=0.1)
    assert np.vdot(score_noise(change, random, asks=True), change) == 3 - 1


@pytest.mark.parametrize("sigmoid", [False, True])
def test_the_noise_of_a_router_prices_the_choices_that_an_error_changes(sigmoid):
    """With a unit gradient that is at right angles to any change of the gains, flips are all the cost."""
    op, random = ops.Route(2, renormalise=True, sigmoid=sigmoid), np.random.default_rng(0)
    scores, errors = random.standard_normal((2, 20_000, 8), np.float32)
    run, errors = Run(TOKENS, 0, None, {}, random), 0.13 * errors
    (choices, gains), backward = routing.route(op, run, scores)
    flipped = (np.sort(routing.route(op, run, scores + errors).outputs[0]) != np.sort(choices)).any(axis=1)
    (noise,) = backward(np.ones_like(gains))
    assert np.square(np.vecdot(noise, errors)).sum() / 2 == pytest.approx(
        np.square(gains[flipped, -1]).sum(), rel=0.35
    )
