"""Ending a run before its total. It decides from the history alone, so a resume changes nothing."""

import numpy as np

from rlframe.checkpoint.run import Run
from rlframe.config.schema import EarlyStopSettings


def reason_to_stop(means: list[float], settings: EarlyStopSettings) -> str | None:
    """`means` are the mean returns of the evaluations so far."""
    if settings.reward_threshold is not None and means[-1] >= settings.reward_threshold:
        return f"the evaluation reached {means[-1]:g}, and the threshold is {settings.reward_threshold:g}"
    best, waited = -np.inf, 0
    for mean in means:
        best, waited = (mean, 0) if mean > best + settings.min_delta else (best, waited + 1)
    if settings.patience and waited >= settings.patience and len(means) >= settings.min_evaluations:
        return f"{waited} evaluations brought no improvement on {best:g}"
    return None


class EarlyStop:
    def __init__(self, run: Run, settings: EarlyStopSettings) -> None:
        self._run, self._settings = run, settings

    def at_boundary(self, step: int, is_last: bool) -> None:
        evaluations = self._run.history.evaluations
        if not is_last and evaluations.last_step == step:
            self._run.stopped_early = reason_to_stop(evaluations.means, self._settings)
