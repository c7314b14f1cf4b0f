"""Stopping weak trials early, by the rule of Optuna's PercentilePruner.

That rule looks only at completed trials, which do not change during a round. Each job therefore carries its
thresholds, and needs neither the study nor a running submitter. Here the percentile is the share of trials
that is stopped, whereas in Optuna it is the share that is kept.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated
from zipfile import BadZipFile

import numpy as np
from pydantic import Field

from rlframe.config.values import Count, Real, Section, Share
from rlframe.loggers.evaluations import mean_by_evaluation
from rlframe.runs.folder import RunFolder
from rlframe.runs.status import Status
from rlframe.system.signals import StopRequest, TrialPruned
from rlframe.text import format_return

Curve = dict[int, float]
"""The metric's mean at each evaluated step, in order."""


class PruningOptions(Section):
    enabled: bool = True
    percentile: Annotated[Real, Field(ge=0, le=100)] = 50
    after_trials: Count = 5
    after_share: Share = 1 / 3


def read_evaluation_curve(folder: RunFolder, metric: str = "return") -> Curve:
    """Empty if the run has no readable evaluations."""
    try:
        with np.load(folder.evaluations_file) as saved:
            return dict(zip(saved["timesteps"].tolist(), mean_by_evaluation(saved, metric), strict=True))
    except (OSError, ValueError, KeyError, EOFError, BadZipFile):
        return {}


@dataclass
class PercentilePruner:
    """Stops a run whose best score so far is worse than the threshold for its step."""

    thresholds: Curve
    after_share: float
    metric: str = "return"
    mode: str = "max"
    _checked_step: int | None = None

    def __call__(self, folder: RunFolder, stop: StopRequest, status: Status) -> None:
        step = status.eval_step
        if step is None or step == self._checked_step:
            return
        self._checked_step = step
        threshold = _latest(self.thresholds, step)
        if threshold is None or not self.after_share <= step / status.total_timesteps < 1:
            return
        pick, worse = (max, "below") if self.mode == "max" else (min, "above")
        best = pick(read_evaluation_curve(folder, self.metric).values(), default=threshold)
        if pick(best, threshold) != best:
            scores = f"{format_return(best)}, {worse} {format_return(threshold)}"
            stop.request(TrialPruned(f"its best score by step {step:,} was {scores}"))


def make_pruner(
    completed: Sequence[Curve], options: PruningOptions, metric: str = "return", mode: str = "max"
) -> PercentilePruner | None:
    """Computes the thresholds from the completed trials' curves. None if no trial may be pruned yet."""
    if not options.enabled or len(completed) < options.after_trials:
        return None
    thresholds, percentile = {}, options.percentile if mode == "max" else 100 - options.percentile
    # Trials with other rollout sizes evaluate at other steps, so each counts with its latest score.
    for step in sorted(set().union(*completed)):
        scores = [score for curve in completed if (score := _latest(curve, step)) is not None]
        thresholds[step] = float(np.percentile(scores, percentile))
    return PercentilePruner(thresholds, options.after_share, metric, mode)


def _latest(curve: Curve, step: int) -> float | None:
    """The last score at or before `step`."""
    return next((score for at, score in reversed(curve.items()) if at <= step), None)
