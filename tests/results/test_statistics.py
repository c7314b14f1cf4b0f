"""Means and intervals over a few runs."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rlframe.results.statistics import bootstrap_interval, interquartile_mean, mean_curve


@given(st.lists(st.floats(-1e6, 1e6), min_size=2, max_size=12))
def test_an_interval_lies_within_the_scores(scores):
    low, high = bootstrap_interval(scores)
    assert min(scores) - 1e-6 <= low <= high <= max(scores) + 1e-6


def test_the_interquartile_mean_ignores_outliers():
    assert interquartile_mean([-1000, 1, 2, 3, 4, 5, 6, 1000]) == 3.5


def test_a_mean_curve_starts_with_the_last_run_and_holds_one_that_stopped():
    x, mean, _, _ = mean_curve([np.array([0, 2]), np.array([1, 4])], [np.array([0, 2]), np.array([10, 40])])
    assert (x.tolist(), mean.tolist()) == ([1, 2, 4], [5.5, 11, 21])
