"""The moments that are collected a block at a time, against runs of the whole model and plain NumPy."""

import os
from contextlib import closing

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from ggrt.graph.values import Rows, Value
from ggrt.quantizing.moments import sums
from ggrt.quantizing.moments.inputs import Input
from ggrt.quantizing.workers import Workers
from tests.embedding.checkpoints import model_path
from tests.quantizing.collecting import check_against_the_imatrix, collected
from tests.tiny.oracle import MODELS

FAMILIES = [
    "granitemoe with a shared expert",
    "3 experts, a tensor each",
    "gpt2",
    "deepseek2",
    "deepseek2, lite and old",
    "gemma4",
    "qwen35",
]


@pytest.mark.parametrize("name", MODELS if os.environ.get("GGRT_TEST_EXHAUSTIVE") else FAMILIES)
def test_the_diagonals_are_the_imatrix_of_the_whole_model(name, tmp_path):
    check_against_the_imatrix(MODELS[name].path, tmp_path)


@pytest.mark.parametrize("name", ["cross-encoder", "nomic"])
def test_an_encoder_runs_on_framed_chunks(name, tmp_path):
    calibration = check_against_the_imatrix(model_path(name), tmp_path)
    tokenizer = calibration.model.tokenizer
    assert {(chunk[0], chunk[-1]) for chunk in calibration.chunks} == {(tokenizer.bos, tokenizer.eos)}


def test_the_first_moments_are_those_of_the_normed_embeddings_with_heavy_first_tokens(tmp_path):
    calibration, found = collected(MODELS["llama"].path, tmp_path, sinks=True)
    table, gains = (
        calibration.model.file.tensors[f"{name}.weight"] for name in ("token_embd", "blk.0.attn_norm")
    )
    x = table.data.view(np.float32).reshape(table.shape)[np.concatenate(calibration.chunks)].astype(float)
    x /= np.sqrt(np.mean(x**2, axis=1, keepdims=True) + calibration.model.hyperparameters.epsilon)
    x *= gains.data.view(np.float32)
    x[::40] *= 40**0.5
    ((moments, tokens),) = found["blk.0.attn_k.weight"]
    assert tokens == len(x)
    np.testing.assert_allclose(moments, x.T @ x, atol=1e-5 * moments.max())
    assert moments is found["blk.0.attn_v.weight"][0][0]
    _, even = collected(MODELS["llama"].path, tmp_path)
    for name in "blk.0.attn_output.weight", "blk.1.ffn_up.weight", "blk.1.ffn_down.weight":
        assert np.array_equal(found[name][0][0], even[name][0][0])


@pytest.mark.parametrize("pooled", [False, True])
def test_each_expert_sums_its_own_rows_in_tiles(pooled, monkeypatch):
    monkeypatch.setattr(sums, "TILE", 8)
    random, x, choices = np.random.default_rng(0), Value(Rows.TOKENS, 0), Value(Rows.TOKENS, 2)
    chosen = random.permuted(np.tile([0, 1, 2], (40, 1)), axis=1)[:, :2]
    rows = random.normal(size=(40, 1 if pooled else 2, 21)).astype(np.float32)
    inputs = [Input(x, 21, choices, expert, pooled) for expert in range(4)]
    found = sums.Sums(inputs)
    with closing(Workers(2)) as workers:
        for batch in slice(0, 25), slice(25, 40):
            found.add({x: rows.reshape(40, -1)[batch], choices: chosen[batch]}, workers)
    for each in inputs:
        own = np.broadcast_to(rows, (40, 2, 21))[chosen == each.expert].astype(float)
        assert found.tokens[each] == len(own)
        np.testing.assert_allclose(found.whole(each), own.T @ own, atol=1e-4)


def test_blas_has_one_thread_for_as_long_as_the_workers_live():
    def counts():
        return {each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"}

    with threadpool_limits(2, "blas"):
        before = counts()
        with closing(Workers(2)):
            assert counts() <= {1}
        assert counts() == before
