"""Summaries of a few runs' scores and curves, on one task or across several, with 95% intervals.

Those across tasks follow Agarwal et al., "Deep Reinforcement Learning at the Edge of the Statistical
Precipice" (2021). They take one array of scores for each task, with the seeds along the last axis. Every
task counts alike, however many seeds it has.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

_RESAMPLES, _AT_ONCE = 2_000, 200
_MAX_POINTS = 300


def interquartile_mean(values: ArrayLike, axis: int = 0) -> Any:
    """The mean of the middle half. Nothing is left out of fewer than four values."""
    ordered = np.moveaxis(np.sort(values, axis), axis, 0)
    return ordered[len(ordered) // 4 : len(ordered) - len(ordered) // 4].mean(axis=0)


def bootstrap_interval(values: ArrayLike, statistic: Callable[..., Any] = np.mean) -> tuple[Any, Any]:
    """By percentiles, over the first axis, and the same every time. NaN for a single value."""
    values = np.asarray(values, float)
    if len(values) < 2:
        return (np.full(values.shape[1:], np.nan)[()],) * 2
    if values.ndim > 1 and statistic is np.mean:  # of curves, where a product is far quicker
        counts = np.array([np.bincount(picks, minlength=len(values)) for picks in _resamples(len(values))])
        estimates = counts @ values / len(values)
    else:
        batches = np.split(_resamples(len(values)), _RESAMPLES // _AT_ONCE if len(values) > _AT_ONCE else 1)
        estimates = np.concatenate([statistic(values[picks], axis=1) for picks in batches])
    low, high = np.percentile(estimates, [2.5, 97.5], axis=0)
    return low, high


@lru_cache(maxsize=8)
def _resamples(count: int) -> np.ndarray:
    """SciPy's bootstrap is slow to set up, and a report may have thousands of groups."""
    return np.random.default_rng(0).integers(count, size=(_RESAMPLES, count), dtype=np.int32)


def mean_curve(seeds: Sequence[Sequence[tuple[np.ndarray, np.ndarray]]]) -> tuple[np.ndarray, ...]:
    """x, the mean and its interval, from the x and y of each fork of each seed.

    A run that ended sooner holds its last value, as its policy does.
    """
    xs = [x for forks in seeds for x, _ in forks]
    points = np.unique(np.concatenate(xs))
    points = points[points >= max(x[0] for x in xs)]
    if len(points) > _MAX_POINTS:
        points = np.linspace(points[0], points[-1], _MAX_POINTS)
    values = np.array([sum(np.interp(points, x, y) for x, y in forks) / len(forks) for forks in seeds])
    return points, values.mean(axis=0), *bootstrap_interval(values)


def stratified_interval(tasks: Sequence[np.ndarray], statistic: Callable[..., Any]) -> tuple[Any, Any]:
    """The seeds of each task are resampled among themselves. NaN if a task has only one."""
    from scipy import stats  # which takes a second to import

    if min(map(len, tasks)) < 2:
        return (np.full(np.shape(statistic(*tasks)), np.nan)[()],) * 2
    result = stats.bootstrap(
        tasks,
        lambda *samples, axis: statistic(*samples),
        n_resamples=_RESAMPLES,
        batch=_AT_ONCE,
        vectorized=True,
        method="percentile",
        rng=0,
    )
    return result.confidence_interval.low, result.confidence_interval.high


def aggregate_iqm(*tasks: np.ndarray) -> Any:
    scores = np.concatenate(tasks, axis=-1)
    weights = np.concatenate([np.full(task.shape[-1], 1 / task.shape[-1] / len(tasks)) for task in tasks])
    order, cut = scores.argsort(axis=-1), len(weights) // 4 / len(weights)
    kept = np.diff(weights[order].cumsum(axis=-1).clip(cut, 1 - cut), prepend=cut)
    return (np.take_along_axis(scores, order, -1) * kept).sum(axis=-1) / (1 - 2 * cut)


def aggregate_mean(*tasks: np.ndarray) -> Any:
    return np.mean([task.mean(axis=-1) for task in tasks], axis=0)


def aggregate_median(*tasks: np.ndarray) -> Any:
    return np.median([task.mean(axis=-1) for task in tasks], axis=0)


def performance_profile(thresholds: np.ndarray, *tasks: np.ndarray) -> np.ndarray:
    """The share of runs above each threshold, along the first axis."""
    return sum(np.less.outer(thresholds, task).mean(axis=-1) for task in tasks) / len(tasks)  # type: ignore[return-value]


def probability_of_improvement(*tasks: np.ndarray) -> Any:
    """That a run of one method beats a run of another on a random task. The first half are the one's."""
    from scipy import stats

    chances = []
    for ours, theirs in zip(tasks[: len(tasks) // 2], tasks[len(tasks) // 2 :], strict=True):
        m, n = ours.shape[-1], theirs.shape[-1]
        ranks = stats.rankdata(np.concatenate([ours, theirs], axis=-1), axis=-1)
        chances.append((ranks[..., :m].sum(axis=-1) - m * (m + 1) / 2) / (m * n))  # a tie counts half
    return np.mean(chances, axis=0)
