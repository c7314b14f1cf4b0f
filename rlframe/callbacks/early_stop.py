"""Ending a run before its total. It decides from the history alone, so a resume changes nothing."""

import numpy as np

from rlframe.checkpoint.run import Run
from rlframe.config.schema import EarlyStopSettings


def reason_to_stop(
    means: list[float], settings: EarlyStopSettings, values: list[float] | None = None
) -> str | None:
    """Of the evaluations so far, `means` are the mean returns, and `values` the metric if it is another."""
    values, sign = means if values is None else values, 1 if settings.mode == "max" else -1
    name = "" if settings.metric == "return" else f"{settings.metric} "
    goals = [("", means[-1], settings.reward_threshold, 1), (name, values[-1], settings.threshold, sign)]
    goals = [goal for goal in goals if goal[2] is not None]
    if goals and all(sign * value >= sign * (threshold or 0) for _, value, threshold, sign in goals):
        reached = (
            f"{name}{value:g}, and the threshold is {threshold:g}" for name, value, threshold, _ in goals
        )
        return f"the evaluation reached {'; and '.join(reached)}"
    best, waited = -np.inf, 0
    for value in values:
        best, waited = (sign * value, 0) if sign * value > best + settings.min_delta else (best, waited + 1)
    if settings.patience and waited >= settings.patience and len(values) >= settings.min_evaluations:
        return f"{waited} evaluations brought no improvement on {name}{sign * best:g}"
    return None


class EarlyStop:
    def __init__(self, run: Run, settings: EarlyStopSettings) -> None:
        self._run, self._settings = run, settings

    def at_boundary(self, step: int, is_last: bool) -> None:
        evaluations = self._run.history.evaluations
        if not is_last and evaluations.last_step == step:
            values = evaluations.means_of(self._settings.metric)
            self._run.stopped_early = reason_to_stop(evaluations.means, self._settings, values)
