"""Summaries of a few runs' scores and curves, with 95% intervals."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

_RESAMPLES = 2_000
_MAX_POINTS = 300


def interquartile_mean(values: ArrayLike, axis: int = 0) -> Any:
    """The mean of the middle half. Nothing is left out of fewer than four values."""
    return stats.trim_mean(values, 0.25, axis=axis)


def bootstrap_interval(values: ArrayLike, statistic: Callable[..., Any] = np.mean) -> tuple[Any, Any]:
    """By percentiles, over the first axis, and the same every time. NaN for a single value."""
    values = np.asarray(values, float)
    if len(values) < 2:
        return (np.full(values.shape[1:], np.nan)[()],) * 2
    result = stats.bootstrap(
        (values,), statistic, n_resamples=_RESAMPLES, batch=200, method="percentile", rng=0
    )
    return result.confidence_interval.low, result.confidence_interval.high


def mean_curve(xs: Sequence[np.ndarray], ys: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
    """x, the mean and its interval. A run that ended sooner holds its last value, as its policy does."""
    points = np.unique(np.concatenate(xs))
    points = points[points >= max(x[0] for x in xs)]
    if len(points) > _MAX_POINTS:
        points = np.linspace(points[0], points[-1], _MAX_POINTS)
    values = np.array([np.interp(points, x, y) for x, y in zip(xs, ys, strict=True)])
    return points, values.mean(axis=0), *bootstrap_interval(values)
