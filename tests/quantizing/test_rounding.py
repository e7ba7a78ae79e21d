"""Calibrated rounding, judged on inputs that it has not seen, with the `gguf` package to decode."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ggrt.cpu.isa import available_isas
from ggrt.formats.blocks import TensorType
from ggrt.quantizing.encoders import encode, launching
from ggrt.quantizing.rounding import (
    encode_calibrated,
    encode_heads,
    factor_heads,
    factor_moments,
    factoring_bytes,
)
from tests.quantizing.test_encoders import decoded, sample

Q4_0, Q4_K = TensorType.Q4_0, TensorType.Q4_K
# One for each way of coding, and for each size of group and of run.
KINDS = [TensorType[name] for name in ("Q4_0", "Q4_K", "Q3_K", "MXFP4", "IQ3_XXS", "IQ2_XS", "IQ1_S")]


def inputs(tokens, columns=512, seed=0):
    """Draw from one distribution, in which columns differ in size and a few directions dominate."""
    fixed = np.random.default_rng(columns)
    mixing = fixed.normal(size=(columns, columns)) / np.arange(1, columns + 1)[:, None] ** 0.7
    mixing *= fixed.lognormal(0, 0.5, columns)
    return (np.random.default_rng([seed, tokens]).normal(size=(tokens, columns)) @ mixing).astype(np.float32)


def factored(x, prior=None):
    return factor_moments(x.T @ x, len(x), prior)


def loss(weights, encoded, tensor_type, x):
    return np.square((decoded(encoded.data, tensor_type) - weights) @ x.T).sum()


def regularised(x, factors):
    """Return the moments that were factored. They were scaled, and their diagonal became the importances."""
    moments = (x.T @ x).astype(np.float64)
    moments *= factors.costs[-1, 0, 1] / moments[factors.order[-32], factors.order[-31]]
    np.fill_diagonal(moments, factors.importance)
    return moments


def textbook_gptq(weights, moments):
    """Round to Q4_0's grid as the paper does: from left to right, by the inverse's Cholesky factor."""
    factor, left = np.linalg.cholesky(np.linalg.inv(moments)).T, weights.astype(np.float64)
    for i in range(len(factor)):
        if i % 32 == 0:
            group = left[:, i : i + 32]
            step = group[np.arange(len(group)), abs(group).argmax(axis=1)] / -8
        miss = left[:, i] - np.rint(left[:, i] / step).clip(-8, 7) * step
        left[:, i:] -= np.outer(miss / factor[i, i], factor[i, i:])
    return left


@pytest.mark.parametrize("tensor_type", KINDS, ids=repr)
def test_products_with_unseen_inputs_lose_far_less_than_with_an_imatrix(tensor_type):
    (weights, _), x, unseen = sample(), inputs(4096), inputs(512)
    plain = encode(weights, tensor_type, np.square(x).sum(axis=0))
    calibrated = encode_calibrated(weights, tensor_type, factored(x))
    assert loss(weights, calibrated, tensor_type, unseen) < 0.4 * loss(weights, plain, tensor_type, unseen)


def test_it_loses_less_than_the_textbook_method_does_with_the_same_damping():
    (weights, _), x, unseen = sample(), inputs(4096), inputs(512)
    factors = factored(x)
    theirs = np.square((textbook_gptq(weights, regularised(x, factors)) - weights) @ unseen.T).sum()
    assert loss(weights, encode_calibrated(weights, Q4_0, factors), Q4_0, unseen) < 0.9 * theirs


@pytest.mark.parametrize(
    ("tensor_type", "columns"), [(Q4_0, 32), (Q4_0, 608), (Q4_K, 768), (TensorType.Q3_K, 768)], ids=repr
)
def test_the_misses_of_the_targets_add_up_to_the_cost_of_the_bytes(tensor_type, columns):
    """This holds only if every error was passed on in the right shares, at all three levels."""
    (weights, _), x = sample(columns=columns), inputs(1024, columns)
    factors = factored(x)
    data, error, energy = encode_calibrated(weights, tensor_type, factors)
    errors = decoded(data, tensor_type) - weights
    assert error == pytest.approx((errors @ regularised(x, factors) * errors).sum(), rel=1e-4)
    assert energy == pytest.approx((weights.astype(np.float64) ** 2 @ factors.importance).sum(), rel=1e-5)


@pytest.mark.parametrize("tokens", [1, 8, 64, 512])
def test_few_tokens_do_no_harm_even_to_unrelated_inputs(tokens):
    (weights, _), random = sample(), np.random.default_rng(1)
    x, unseen = (random.normal(size=(count, 512)).astype(np.float32) for count in (tokens, 512))
    blind = loss(weights, encode(weights, Q4_K, None), Q4_K, unseen)
    assert loss(weights, encode_calibrated(weights, Q4_K, factored(x)), Q4_K, unseen) < 1.2 * blind


@pytest.mark.parametrize("tokens", [0, 3])
def test_an_expert_that_saw_next_to_nothing_leans_on_the_prior(tokens):
    (weights, _), x, pooled, unseen = sample(), inputs(tokens), inputs(4096), inputs(512)
    alone, helped = (
        loss(weights, encode_calibrated(weights, Q4_K, factored(x, prior)), Q4_K, unseen)
        for prior in (None, pooled.T @ pooled / len(pooled))
    )
    assert alone < 1.1 * loss(weights, encode(weights, Q4_K, None), Q4_K, unseen)
    assert helped < 0.5 * alone


@pytest.mark.parametrize("tensor_type", [Q4_0, Q4_K], ids=repr)
def test_degenerate_inputs_bend_the_weights_little_more_than_their_imatrix_does(tensor_type):
    (weights, _), x, column = sample(), inputs(2048), np.arange(512)
    cases = {
        "zeros": x * 0,
        "tiny": x * 1e-22,
        "huge": x * 1e16,
        "one direction": np.tile(x[:, :1], 512),
        "mostly dead": x * (column % 16 == 0),
        "a massive column": np.where(column == 3, 1e5, x),
    }
    for name, case in cases.items():
        calibrated = encode_calibrated(weights, tensor_type, factored(case))
        plain = encode(weights, tensor_type, np.square(case, dtype=np.float64).mean(axis=0))
        ours, theirs = (loss(weights, each, tensor_type, np.eye(512)) for each in (calibrated, plain))
        assert ours < 2 * theirs, name


def test_a_token_with_massive_activations_is_served_without_undoing_the_gain_for_the_rest():
    (weights, _), x, unseen = sample(), inputs(2048), inputs(512)
    x[0, [3, 300]] = 1e4
    plain, calibrated = (
        encode(weights, Q4_K, np.square(x).sum(axis=0)),
        encode_calibrated(weights, Q4_K, factored(x)),
    )
    for judged_on in x, unseen:
        assert loss(weights, calibrated, Q4_K, judged_on) < loss(weights, plain, Q4_K, judged_on)


@pytest.mark.parametrize("tensor_type", KINDS, ids=repr)
def test_weights_of_any_size_stay_finite(tensor_type):
    scales = np.array([0, *10.0 ** np.arange(-44, 7, 2)])
    weights = (sample(rows=len(scales))[0] * scales[:, None]).astype(np.float32)
    values = decoded(encode_calibrated(weights, tensor_type, factored(inputs(1024))).data, tensor_type)
    assert np.all(abs(values - weights).max(axis=1) <= 2 * abs(weights).max(axis=1) + 1e-6)


@pytest.mark.parametrize(("tensor_type", "size"), [(Q4_K, 64), (Q4_0, 40), (TensorType.IQ1_S, 64)], ids=repr)
def test_a_heads_rows_make_up_for_each_other_along_its_main_directions(tensor_type, size):
    def gradients(tokens):
        """Each of two heads has the directions of the other, mirrored."""
        own = inputs(tokens, size).astype(np.float64)
        return np.stack([own, own[:, ::-1]])

    def cost(encoded):
        errors = (decoded(encoded.data, tensor_type) - weights).reshape(2, size, -1)
        return np.square(gradients(256) @ errors @ inputs(256).T).sum()

    (weights, _), factors, seen = sample(rows=2 * size), factored(inputs(4096)), gradients(2048)
    together = encode_heads(weights, tensor_type, factors, factor_heads(seen.mT @ seen, 2048))
    assert cost(together) < 0.6 * cost(encode_calibrated(weights, tensor_type, factors))


def test_rows_without_a_gradient_are_rounded_as_if_alone():
    (weights, _), factors = sample(rows=64), factored(inputs(1024))
    together = encode_heads(weights, Q4_0, factors, factor_heads(np.zeros((2, 32, 32)), 1))
    assert together[1:] == pytest.approx(encode_calibrated(weights, Q4_0, factors)[1:], rel=1e-3)


def test_threads_and_instruction_sets_give_the_same_bytes(monkeypatch):
    (weights, _), factors = sample(), factored(inputs(1024))
    expected = encode_calibrated(weights, Q4_0, factors).data
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: encode_calibrated(weights, Q4_0, factors).data, range(8)))
    monkeypatch.setattr(launching, "chosen_isa", lambda: available_isas()[-1])
    results.append(encode_calibrated(weights, Q4_0, factors).data)
    assert all(np.array_equal(data, expected) for data in results)


def test_factoring_keeps_its_arguments_and_its_promise_of_memory():
    x = inputs(64, 1024)
    sums = x.T @ x
    sums.flags.writeable = False
    tracemalloc.start()
    factor_moments(sums, len(x), sums)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak <= factoring_bytes(1024)


def test_rows_that_no_block_fits_can_still_be_floats():
    weights, _ = sample(columns=40)
    data = encode_calibrated(weights, TensorType.F16, factored(inputs(64, 40))).data
    assert np.array_equal(data.view(np.float16), weights.astype(np.float16))


@pytest.mark.parametrize(("columns", "factored_columns"), [(288, 288), (256, 512)])
def test_what_the_kernel_would_read_past_is_refused(columns, factored_columns):
    with pytest.raises(ValueError, match="cannot encode"):
        encode_calibrated(sample(columns=columns)[0], Q4_K, factored(inputs(8, factored_columns)))
