"""Comparing methods across envs, on scores that are normalised for each env."""

import csv
import itertools
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from rlframe.errors import UsageError, about
from rlframe.results import statistics
from rlframe.results.groups import Group, Scoring
from rlframe.text import plural

MOST_METHODS = 7
_MOST_REFERENCE_BYTES = 1 << 20
_THRESHOLDS = 101
_DECIMAL_COMMA = re.compile(r",(?!\d{3}$)")  # in 1,200 it may separate thousands
_SAME_STEPS = 1.05
_FAR_OUTSIDE = 2.5  # from the middle of a scale of 0 to 1
_STATISTICS = {
    "iqm": statistics.aggregate_iqm,
    "mean": statistics.aggregate_mean,
    "median": statistics.aggregate_median,
}

References = Mapping[str, tuple[float, float]]
"""By env id, the scores that count as 0 and as 1."""


@dataclass(frozen=True)
class Aggregate:
    scores: pd.DataFrame
    """A row for each method, best first."""
    profiles: pd.DataFrame
    improvements: pd.DataFrame
    notes: list[str]


def read_references(path: Path) -> References:
    with about(f"--references {path}"):
        try:
            if path.stat().st_size > _MOST_REFERENCE_BYTES:
                raise UsageError("it is over 1 MB, and should have one line for each env.")
            table = pd.read_csv(
                path, sep=None, engine="python", dtype=str, header=None, encoding="utf-8-sig"
            ).dropna(how="all")
        except OSError as error:
            raise UsageError(f"it cannot be read: {error.strerror}.") from None
        except (ValueError, csv.Error) as error:
            raise UsageError(f"it is not a CSV file in UTF-8 ({str(error).strip()}).") from None
        rows = table.dropna(axis=1, how="all").fillna("").map(str.strip).to_numpy().tolist()
        if not rows or not {"env", "low", "high"} <= set(names := [name.lower() for name in rows[0]]):
            raise UsageError("its first line must name the columns env, low and high.")
        references: dict[str, tuple[float, float]] = {}
        for row in (dict(zip(names, row, strict=True)) for row in rows[1:]):
            texts = [_DECIMAL_COMMA.sub(".", row[name]) for name in ("low", "high")]
            low, high = pd.to_numeric(texts, errors="coerce").astype(float)
            if not np.isfinite([low, high]).all() or low == high:
                raise UsageError(f"{row['env']} needs two different numbers, written as in -1200.5.")
            if references.setdefault(row["env"], (low, high)) != (low, high):
                raise UsageError(f"{row['env']} is in it twice. Keep one line.")
        return references


def aggregate(groups: Sequence[Group], scoring: Scoring, references: References | None) -> Aggregate | None:
    """None with fewer than two tasks, unless there are references."""
    by_method: dict[str, dict[str, Group]] = defaultdict(dict)
    for group in (group for group in groups if group.counted):
        by_method[group.label.method][group.label.task] = group
    widest = max(by_method.values(), key=len, default={})
    if len(widest) < (2 if references is None else 1):
        return None
    # A mean over other envs, or over training returns, would be another measure.
    compared = {
        method: [own[task] for task in widest]
        for method, own in by_method.items()
        if all(task in own and own[task].source == widest[task].source for task in widest)
    }
    scores = _normalised(compared, scoring, references)
    best = sorted(scores, key=lambda method: -statistics.aggregate_iqm(*scores[method]))[:MOST_METHODS]
    notes = [
        f"The tasks are {'; '.join(widest)}.",
        _scale(scoring, references, {group.env_id for group in widest.values()}),
    ]
    if partial_ones := sorted(by_method.keys() - compared.keys()):
        listed = "; ".join(partial_ones[:MOST_METHODS]) + "; …" * (len(partial_ones) > MOST_METHODS)
        notes.append(f"Left out for want of a comparable score on each task: {listed}.")
    if hidden := len(scores) - len(best):
        notes.append(f"Left out for scoring lower: {plural(hidden, 'method')}.")
    scores = {method: scores[method] for method in best}
    on_each_task = zip(*([group.steps[1] for group in compared[method]] for method in best), strict=True)
    if any(max(steps) > _SAME_STEPS * min(steps) for steps in on_each_task):
        notes.append("The methods did not all train for the same number of steps.")
    if any(abs(np.mean(task) - 0.5) > _FAR_OUTSIDE for tasks in scores.values() for task in tasks):
        notes.append("Some scores lie far outside the references. Check that those were read as you meant.")
    if any(len(task) < 2 for tasks in scores.values() for task in tasks):
        notes.append("An interval needs at least two seeds on every task.")
    return Aggregate(_scores(scores), _profiles(scores), _improvements(scores), notes)


def _normalised(
    compared: dict[str, list[Group]], scoring: Scoring, references: References | None
) -> dict[str, list[np.ndarray]]:
    scores: dict[str, list[np.ndarray]] = {method: [] for method in compared}
    for on_task in zip(*compared.values(), strict=True):
        env_id, raw = on_task[0].env_id, [group.scores for group in on_task]
        if references is None:
            low, high = (np.min(np.concatenate(raw)), np.max(np.concatenate(raw)))[:: scoring.sign]
        elif env_id in references:
            low, high = references[env_id]
            if (high - low) * scoring.sign < 0:
                raise UsageError(
                    f"--references: high is the good score, and with --mode {scoring.mode} {env_id}'s "
                    f"{high:g} is worse than its low, {low:g}. Swap the two, or change --mode."
                )
        else:
            raise UsageError(
                f"--references has no line for {env_id}. Add one, with the id written in just that way."
            )
        for method, each in zip(compared, raw, strict=True):
            scores[method].append((each - low) / (high - low) if high != low else np.ones(len(each)))
    return scores


def _scale(scoring: Scoring, references: References | None, env_ids: set[str]) -> str:
    if references:
        scales = (f"{references[env][0]:g} and {references[env][1]:g} on {env}" for env in sorted(env_ids))
        return f"The references that count as 0 and 1 are {'; '.join(scales)}."
    return (
        f"On each task, the {'lowest' if scoring.mode == 'max' else 'highest'} score of these runs is 0 "
        "and the best is 1, so the figures compare only with each other. --references gives a fixed scale."
    )


def _estimate(name: str, tasks: list[np.ndarray], statistic: Any) -> dict[str, Any]:
    low, high = statistics.stratified_interval(tasks, statistic)
    return {name: statistic(*tasks), f"{name}_low": low, f"{name}_high": high}


def _scores(scores: dict[str, list[np.ndarray]]) -> pd.DataFrame:
    rows = []
    for method, tasks in scores.items():
        rows.append({"label": method, "tasks": len(tasks), "seeds": min(map(len, tasks))})
        for name, statistic in _STATISTICS.items():
            rows[-1] |= _estimate(name, tasks, statistic)
    return pd.DataFrame(rows)


def _profiles(scores: dict[str, list[np.ndarray]]) -> pd.DataFrame:
    every = np.concatenate([task for tasks in scores.values() for task in tasks])
    low, high = min(0, every.min()), max(1, every.max())
    thresholds = np.linspace(low - (high - low) / (_THRESHOLDS - 1), high, _THRESHOLDS + 1)
    profile = partial(statistics.performance_profile, thresholds)
    return pd.concat(
        pd.DataFrame({"label": method, "threshold": thresholds} | _estimate("share", tasks, profile))
        for method, tasks in scores.items()
    )


def _improvements(scores: dict[str, list[np.ndarray]]) -> pd.DataFrame:
    return pd.DataFrame(
        [
            {"label": ours, "against": theirs}
            | _estimate("probability", scores[ours] + scores[theirs], statistics.probability_of_improvement)
            for ours, theirs in itertools.combinations(scores, 2)
        ],
        columns=["label", "against", "probability", "probability_low", "probability_high"],
    )
