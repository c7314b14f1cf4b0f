"""Comparing methods across tasks, on scores that are normalised for each task.

Scores are scaled to the range of the compared runs, or to the reference scores in a CSV file.
"""

import csv
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from rlframe.errors import UsageError, about
from rlframe.results import lineage, statistics
from rlframe.results.groups import Group, Scoring
from rlframe.text import plural

_MOST_METHODS = 7
_THRESHOLDS = 101
_MOST_STEP_RATIO = 1.05  # up to which two methods count as having trained equally long
_FAR_OUTSIDE = 2.5  # how far from 0.5 a normalised score suggests a mistake in the references
_STATISTICS = {
    "iqm": statistics.aggregate_iqm,
    "mean": statistics.aggregate_mean,
    "median": statistics.aggregate_median,
}

Methods = dict[str, dict[str, Group]]
"""For each method, its group of runs on each task."""


References = Mapping[str, tuple[float, float]]
"""By env id, the scores that count as 0 and as 1."""

_COLUMNS = ("env", "low", "high")
_SEPARATORS = ",;\t|"
_MOST_BYTES = 1 << 20
_TO_PYTHON_SYNTAX = str.maketrans({"\N{MINUS SIGN}": "-", "\N{EN DASH}": "-", ",": "."})
_PLAIN_NUMBER = re.compile(r"\D?\d+(\.\d*)?")
_AMBIGUOUS_NUMBER = re.compile(r"\D?[1-9]\d{0,2}([,.])\d{3}")


@dataclass(frozen=True)
class Aggregate:
    """The tables of the comparison across tasks."""

    scores: pd.DataFrame
    """A row for each method, best first."""
    profiles: pd.DataFrame
    """The share of each method's runs that score above each threshold."""
    improvements: pd.DataFrame
    """The probability of improvement for each pair of methods."""


def aggregate(
    groups: Sequence[Group], scoring: Scoring, references: References | None
) -> tuple[Aggregate | None, list[str]]:
    """Returns the comparison, or None if there is nothing to compare, and notes for the report.

    Without references a comparison needs two tasks, and leaves out a task on which all runs tie, since that
    task has no scale.
    """
    by_method: Methods = defaultdict(dict)
    for group in groups:
        if group.counted:
            by_method[group.label.method][group.label.task] = group
    if max(map(len, by_method.values()), default=0) < (2 if references is None else 1):
        return None, []
    outdated = [] if scoring.any_code else _drop_outdated(by_method)
    if outdated and max(map(len, by_method.values())) < 2:
        return None, outdated
    tied = _tied_tasks(by_method) if references is None else []
    comparable = _comparable(_without(by_method, tied))
    tied += _tied_tasks(comparable) if references is None else []
    comparable = _without(comparable, tied)
    tie_notes = [f"Left out, since all runs tie on it: {task}." for task in tied]
    if not (common_tasks := next(iter(comparable.values()))):
        return None, outdated + tie_notes
    if references and len(comparable) > 1:
        tie_notes = [f"All runs tie on {task}, so it ranks no method." for task in _tied_tasks(comparable)]
    compared = {method: list(by_task.values()) for method, by_task in comparable.items()}
    scores = _normalised(compared, scoring, references)
    best = sorted(scores, key=lambda method: -statistics.aggregate_iqm(*scores[method]))[:_MOST_METHODS]
    notes = [
        f"The tasks are {'; '.join(common_tasks)}.",
        *outdated,
        *tie_notes,
        _describe_scale(scoring, references, {group.env_id for group in common_tasks.values()}),
    ]
    if incomplete := sorted(by_method.keys() - compared.keys()):
        listed = "; ".join(incomplete[:_MOST_METHODS]) + ("; …" if len(incomplete) > _MOST_METHODS else "")
        notes.append(f"Left out, since they lack a comparable score on each task: {listed}.")
    if hidden := len(scores) - len(best):
        notes.append(f"Left out for scoring lower: {plural(hidden, 'method')}.")
    scores = {method: scores[method] for method in best}
    on_each_task = zip(*([group.steps[1] for group in compared[method]] for method in best), strict=True)
    if any(max(steps) > _MOST_STEP_RATIO * min(steps) for steps in on_each_task):
        notes.append("The methods did not all train for the same number of steps.")
    if any(abs(np.mean(task) - 0.5) > _FAR_OUTSIDE for tasks in scores.values() for task in tasks):
        notes.append("Some scores lie far outside the references. Check that those were read as you meant.")
    if any(len(task) < 2 for tasks in scores.values() for task in tasks):
        notes.append("An interval needs at least two seeds on every task.")
    return Aggregate(_score_table(scores), _profile_table(scores), _improvement_table(scores)), notes


def _drop_outdated(by_method: Methods) -> list[str]:
    """Removes a method's groups whose code is older than its newest group's. Returns a note for each."""
    notes = []
    for method, by_task in by_method.items():
        tasks = sorted(by_task, key=lambda task: -max(each.recency for each in by_task[task].inputs))
        found = lineage.outdated_by(lineage.shared_across_envs(by_task[task].inputs) for task in tasks)
        for task, changes in zip(tasks, found, strict=True):
            if changes:
                del by_task[task]
                notes.append(
                    f"Not compared across envs: {method} on {task}, as {lineage.why_left_out(changes)}."
                )
    return notes


def _comparable(by_method: Methods) -> Methods:
    """Keeps the methods that have the same kind of score on all tasks of the method with the most tasks."""
    most_tasks = max(by_method.values(), key=len)
    return {
        method: {task: by_task[task] for task in most_tasks}
        for method, by_task in by_method.items()
        if all(task in by_task and by_task[task].source == most_tasks[task].source for task in most_tasks)
    }


def _tied_tasks(by_method: Methods) -> list[str]:
    """The tasks on which all scores are the same, up to the rounding of a mean."""
    scores: dict[str, list[float]] = defaultdict(list)
    for by_task in by_method.values():
        for task, group in by_task.items():
            scores[task].extend(group.scores)
    return [task for task, each in scores.items() if np.allclose(each, each[0], rtol=1e-9, atol=0)]


def _without(by_method: Methods, tasks: list[str]) -> Methods:
    return {
        method: {task: group for task, group in by_task.items() if task not in tasks}
        for method, by_task in by_method.items()
    }


def _normalised(
    compared: dict[str, list[Group]], scoring: Scoring, references: References | None
) -> dict[str, list[np.ndarray]]:
    """For each method, its scores on each task, scaled so that 0 is bad and 1 is good."""
    scores: dict[str, list[np.ndarray]] = {method: [] for method in compared}
    for on_task in zip(*compared.values(), strict=True):
        env_id, raw = on_task[0].env_id, [group.scores for group in on_task]
        if references is None:
            pooled = np.concatenate(raw)
            low, high = (
                (pooled.min(), pooled.max()) if scoring.mode == "max" else (pooled.max(), pooled.min())
            )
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
            scores[method].append((each - low) / (high - low))
    return scores


def _describe_scale(scoring: Scoring, references: References | None, env_ids: set[str]) -> str:
    if references:
        scales = (f"{references[env][0]:g} and {references[env][1]:g} on {env}" for env in sorted(env_ids))
        return f"The references that count as 0 and 1 are {'; '.join(scales)}."
    return (
        f"On each task, the {'lowest' if scoring.mode == 'max' else 'highest'} score of these runs is 0 "
        "and the best is 1, so the figures compare only with each other. --references gives a fixed scale."
    )


def _estimate(name: str, tasks: list[np.ndarray], statistic: Any) -> dict[str, Any]:
    """A statistic and the ends of its interval, as the columns NAME, NAME_low and NAME_high."""
    low, high = statistics.stratified_interval(tasks, statistic)
    return {name: statistic(*tasks), f"{name}_low": low, f"{name}_high": high}


def _score_table(scores: dict[str, list[np.ndarray]]) -> pd.DataFrame:
    rows = []
    for method, tasks in scores.items():
        rows.append({"label": method, "tasks": len(tasks), "seeds": min(map(len, tasks))})
        for name, statistic in _STATISTICS.items():
            rows[-1] |= _estimate(name, tasks, statistic)
    return pd.DataFrame(rows)


def _profile_table(scores: dict[str, list[np.ndarray]]) -> pd.DataFrame:
    every = np.concatenate([task for tasks in scores.values() for task in tasks])
    low, high = min(0, every.min()), max(1, every.max())
    thresholds = np.linspace(low - (high - low) / (_THRESHOLDS - 1), high, _THRESHOLDS + 1)
    profile = partial(statistics.performance_profile, thresholds)
    return pd.concat(
        pd.DataFrame({"label": method, "threshold": thresholds} | _estimate("share", tasks, profile))
        for method, tasks in scores.items()
    )


def _improvement_table(scores: dict[str, list[np.ndarray]]) -> pd.DataFrame:
    return pd.DataFrame(
        [
            {"label": ours, "against": theirs}
            | _estimate("probability", scores[ours] + scores[theirs], statistics.probability_of_improvement)
            for ours, theirs in itertools.combinations(scores, 2)
        ],
        columns=["label", "against", "probability", "probability_low", "probability_high"],
    )


# The file of --references


def read_references(path: Path) -> References:
    with about(f"--references {path}"):
        try:
            if path.stat().st_size > _MOST_BYTES:
                raise UsageError("it is over 1 MB, and should have one line for each env.")
            lines = path.read_text("utf-8-sig").splitlines(keepends=True)
            return _parse_references(lines, *_find_header(lines))
        except OSError as error:
            raise UsageError(f"it cannot be read: {error.strerror}.") from None
        except (UnicodeDecodeError, csv.Error) as error:
            raise UsageError(f"it is not a CSV file in UTF-8 ({error}).") from None


def _find_header(lines: list[str]) -> tuple[int, str]:
    """Returns the header's line index and its separator. A title or Excel's `sep=` line may precede it."""
    for (index, line), separator in itertools.product(enumerate(lines), _SEPARATORS):
        if set(_COLUMNS) <= {name.lower() for name in next(_rows([line], separator))}:
            return index, separator
    raise UsageError("no line names the columns env, low and high. Start the file with env,low,high.")


def _rows(lines: list[str], separator: str) -> Iterator[list[str]]:
    for row in csv.reader(lines, delimiter=separator, skipinitialspace=True):
        yield [cell.strip() for cell in row]


def _parse_references(lines: list[str], header_index: int, separator: str) -> References:
    header, *rows = _rows(lines[header_index:], separator)
    names = [name.lower() for name in header]
    if repeated := [name for name in _COLUMNS if names.count(name) > 1]:
        raise UsageError(f"two columns are named {repeated[0]}. Keep one.")
    references: dict[str, tuple[float, float]] = {}
    for number, row in enumerate(rows, header_index + 2):
        cells = dict(zip(names, row, strict=False))
        env, low, high = (cells.get(name, "") for name in _COLUMNS)
        if row == header or not (env and (low or high)):  # an empty line, units or a footnote
            continue
        with about(f"line {number}"):
            if any(row[max(names.index(name) for name in names if name) + 1 :]):
                raise UsageError(f"{env} has more cells than the header. Write its numbers as in -1200.5.")
            if separator == ",":
                _refuse_split_thousands(row, [names.index("low"), names.index("high")])
            scale = _parse_number(low, separator), _parse_number(high, separator)
            if not all(map(math.isfinite, scale)) or scale[0] == scale[1]:
                raise UsageError(
                    f"{env} needs two different numbers, written as in -1200.5, and has {low!r} and {high!r}."
                )
            if references.setdefault(env, scale) != scale:
                raise UsageError(f"{env} is in it twice. Keep one line.")
    if not references:
        raise UsageError("no line below the header has an env id and scores. Add one for each env.")
    return references


def _refuse_split_thousands(row: list[str], columns: list[int]) -> None:
    """A comma in 1,200 splits the cell, and pushes a score into the column after those of the scores."""
    after = max(columns) + 1
    if after < len(row) and _PLAIN_NUMBER.fullmatch(row[after]):
        for first, second in (row[column : column + 2] for column in columns):
            if _AMBIGUOUS_NUMBER.fullmatch(f"{first},{second.partition('.')[0]}"):
                raise UsageError(
                    f"{first},{second} can be read in two ways. Write {first}{second} if it is one number, "
                    f"or {first}.0,{second} if it is two."
                )


def _parse_number(text: str, separator: str) -> float:
    """Returns NaN for text that is not a number. In locales that use semicolons, 1.200 may mean 1200."""
    if (match := _AMBIGUOUS_NUMBER.fullmatch(text)) and (match[1] == "," or separator == ";"):
        whole, decimal = text.replace(match[1], ""), text.replace(",", ".")
        raise UsageError(f"{text} can be read in two ways. Write {whole} or {decimal}0.")
    try:
        return float(text.translate(_TO_PYTHON_SYNTAX))
    except ValueError:
        return math.nan
