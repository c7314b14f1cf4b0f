"""A run's evaluations as a curve, and the rule by which a weak one is stopped.

The rule is that of Optuna's PercentilePruner, which looks only at completed trials. Those do not change
during a round, so each job carries its bar with it, and needs neither the journal nor a living submitter.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from zipfile import BadZipFile

import numpy as np

from rlframe.runs.folder import RunFolder
from rlframe.runs.status import Status
from rlframe.sweeps.options import PruningOptions
from rlframe.system.signals import StopRequest, TrialPruned
from rlframe.text import format_return

Curve = dict[int, float]
"""The mean return at each evaluated step, in order."""


def read_curve(folder: RunFolder) -> Curve:
    try:
        with np.load(folder.path / "evaluations.npz") as saved:
            return dict(
                zip(saved["timesteps"].tolist(), np.nanmean(saved["results"], 1).tolist(), strict=True)
            )
    except (OSError, ValueError, KeyError, EOFError, BadZipFile):
        return {}


@dataclass
class Bar:
    heights: Curve
    after_share: float
    _judged_step: int | None = None

    def __call__(self, folder: RunFolder, stop: StopRequest, status: Status) -> None:
        step = status.eval_step
        if step is None or step == self._judged_step:
            return
        self._judged_step = step
        height = _latest(self.heights, step)
        if height is None or not self.after_share <= step / status.total_timesteps < 1:
            return
        if (best := max(read_curve(folder).values(), default=height)) < height:
            scores = f"{format_return(best)}, below {format_return(height)}"
            stop.request(TrialPruned(f"its best score by step {step:,} was {scores}"))


def make_bar(completed: Sequence[Curve], options: PruningOptions) -> Bar | None:
    if not options.enabled or len(completed) < options.after_trials:
        return None
    heights = {}
    # Trials with other rollout sizes evaluate at other steps, so each counts with its latest score.
    for step in sorted(set().union(*completed)):
        scores = [score for curve in completed if (score := _latest(curve, step)) is not None]
        heights[step] = float(np.percentile(scores, options.percentile))
    return Bar(heights, options.after_share)


def _latest(curve: Curve, step: int) -> float | None:
    return next((score for at, score in reversed(curve.items()) if at <= step), None)
