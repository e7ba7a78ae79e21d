"""The expected p-values are those of SciPy 1.17's `ttest_rel` and `binomtest`."""

import numpy as np
import pytest

from ggrt.evaluate.paired import accuracy_difference, mean_difference

GAPS = np.array([0.9, 1.4, -0.2, 0.7, 2.1, 0.3, 1.1, -0.6, 0.8])


@pytest.mark.parametrize(
    ("chunks", "expected"),
    [(2, 0.13627526364), (3, 0.27672158017), (4, 0.12719729172), (8, 0.05386023533), (9, 0.02889283556)],
)
def test_chunks_of_one_size_get_the_paired_t_test(chunks, expected):
    for sign in (1, -1):
        found = mean_difference(sign * 255 * GAPS[:chunks], np.full(chunks, 255))
        assert found.p_value == pytest.approx(expected, abs=1e-10) and found.is_significant == (chunks == 9)
        assert found.figure.value == pytest.approx(sign * GAPS[:chunks].mean())


def test_equal_models_differ_by_chance_once_in_twenty_though_a_chunks_tokens_go_together():
    rng, trials = np.random.default_rng(0), 2000
    counts = rng.integers(20, 400, (trials, 40))
    sums = counts * rng.normal(size=counts.shape) + np.sqrt(counts) * rng.normal(size=counts.shape)
    alarms = sum(found.is_significant for found in map(mean_difference, sums, counts))
    assert 0.035 < alarms / trials < 0.07


def test_one_chunk_or_no_difference_proves_nothing():
    assert mean_difference(np.array([5.0]), np.array([10])).p_value == 1
    assert mean_difference(np.zeros(3), np.full(3, 10)).p_value == 1


@pytest.mark.parametrize(
    ("wins", "losses", "expected"),
    [(5, 0, 0.0625), (2, 10, 0.03857421875), (7, 7, 1), (0, 0, 1), (900, 1000, 0.023108845108901193)],
)
def test_accuracies_get_mcnemars_exact_test(wins, losses, expected):
    first = np.repeat([True, False, True, False], [wins, losses, 30, 20])
    second = np.repeat([False, True, True, False], [wins, losses, 30, 20])
    found = accuracy_difference(first, second)
    assert found.p_value == pytest.approx(expected, rel=1e-12)
    assert found.figure.value == pytest.approx((wins - losses) / len(first))
