"""Ending a run whose env does not report a metric that the settings go by."""

from rlframe.checkpoint.run import Run
from rlframe.config.schema import Settings
from rlframe.errors import RunError
from rlframe.policy.evaluate import Scores

_KEPT = "The run is saved, and the same command goes on from here once the env or the setting is mended."


class MetricError(RunError):
    """Raised at a boundary, so that the run can be saved."""


class MetricChecks:
    def __init__(self, run: Run) -> None:
        self._run, self._success_key = run, _key_that_goes_by_success(run.settings)

    @staticmethod
    def is_needed(settings: Settings) -> bool:
        return bool(settings.env.metrics or _key_that_goes_by_success(settings))

    def at_boundary(self, step: int, is_last: bool) -> None:
        metrics, model = self._run.pool.metrics, self._run.model
        if metrics and (problem := metrics.problem()):
            raise _error(self._run, problem)
        has_ended_an_episode = self._run.pool.episodes.envs and model.tracks_success
        if self._success_key and has_ended_an_episode and not model.ep_success_buffer:
            raise _error(self._run, no_success(self._success_key))


def check_evaluation(run: Run, scores: Scores) -> None:
    """A key that training has seen may be one that a good policy never causes, such as a collision."""
    assert run.evaluator is not None
    if run.pool.metrics and (problem := run.evaluator.metrics.problem(known=run.pool.metrics.reported)):
        raise _error(run, problem)
    is_given_at_ends = scores.are_all_cut and run.model.ep_success_buffer
    if (key := _key_that_goes_by_success(run.settings)) and not (scores.successes or is_given_at_ends):
        raise _error(run, no_success(key, scores.are_all_cut))


def no_success(key: str, are_all_cut: bool = False) -> str:
    cut = " No episode ended within callbacks.eval.max_steps, so you may only need to raise that."
    fix = f"Add it there, or set {key}=return.{cut * are_all_cut}"
    return f"{key}=success_rate, but the env's last info has no is_success. {fix}"


def _error(run: Run, problem: str) -> MetricError:
    return MetricError(f"{problem}\n{_KEPT}" if run.settings.callbacks.checkpoint else problem)


def _key_that_goes_by_success(settings: Settings) -> str | None:
    return next((key for key, metric in settings.deciding_metrics.items() if metric == "success_rate"), None)
