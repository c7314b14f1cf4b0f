"""Means and intervals over a few runs."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from rlframe.results import statistics
from rlframe.results.statistics import bootstrap_interval, interquartile_mean, mean_curve


@given(st.lists(st.floats(-1e6, 1e6), min_size=2, max_size=12))
def test_an_interval_lies_within_the_scores(scores):
    low, high = bootstrap_interval(scores)
    assert min(scores) - 1e-6 <= low <= high <= max(scores) + 1e-6


def test_the_interquartile_mean_ignores_outliers():
    assert interquartile_mean([-1000, 1, 2, 3, 4, 5, 6, 1000]) == 3.5


def test_a_mean_curve_starts_with_the_last_run_and_holds_one_that_stopped():
    x, mean, _, _ = mean_curve(
        [[(np.array([0, 2]), np.array([0, 2]))], [(np.array([1, 4]), np.array([10, 40]))]]
    )
    assert (x.tolist(), mean.tolist()) == ([1, 2, 4], [5.5, 11, 21])


SCORES = st.lists(st.integers(-5, 5), min_size=1, max_size=6).map(lambda each: np.array(each, float))


def test_intervals_are_scipys():
    values = np.random.default_rng(1).normal(size=(7, 3))
    for ours, theirs in {
        np.mean: np.mean,
        interquartile_mean: lambda x, axis: stats.trim_mean(x, 0.25, axis),
    }.items():
        expected = stats.bootstrap((values,), theirs, n_resamples=2000, method="percentile", rng=0)
        assert np.allclose(bootstrap_interval(values, ours), expected.confidence_interval)


@given(st.integers(1, 5), st.integers(1, 6), st.integers(0, 99))
def test_with_equal_seeds_the_aggregate_iqm_is_that_of_all_runs(tasks, seeds, seed):
    scores = np.random.default_rng(seed).normal(size=(tasks, seeds))
    assert statistics.aggregate_iqm(*scores) == pytest.approx(stats.trim_mean(scores, 0.25, axis=None))


def test_a_task_with_more_seeds_counts_no_more():
    tasks = np.zeros(2), np.ones(14)
    assert statistics.aggregate_iqm(*tasks) == pytest.approx(0.5)
    assert statistics.performance_profile(np.array([-1, 0, 1]), *tasks).tolist() == [1, 0.5, 0]


@given(st.lists(st.tuples(SCORES, SCORES), min_size=1, max_size=3))
def test_the_probability_of_improvement_counts_pairs(pairs):
    expected = np.mean([(np.sign(np.subtract.outer(*pair)).mean() + 1) / 2 for pair in pairs])
    ours, theirs = zip(*pairs, strict=True)
    assert statistics.probability_of_improvement(*ours, *theirs) == pytest.approx(expected)


def test_a_stratified_interval_never_mixes_tasks():
    assert statistics.stratified_interval([np.zeros(3), np.ones(3)], statistics.aggregate_mean) == (0.5, 0.5)
