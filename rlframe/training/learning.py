"""SB3's own `learn`, with a stop at each boundary."""

from collections.abc import Callable

from stable_baselines3.common.callbacks import BaseCallback, CallbackList

from rlframe.algos.hooks import call_at_boundaries
from rlframe.checkpoint.checkpoint import LiveRun
from rlframe.checkpoint.model import refuse_if_diverged
from rlframe.errors import RlframeError
from rlframe.training.observers import Observers


def learn(run: LiveRun, begin: Callable[[], Observers]) -> None:
    """`begin` is called once SB3 has set itself up, which would undo anything restored sooner."""
    total, boundaries = run.settings.total_timesteps, _Boundaries(run, begin)
    callback = CallbackList([*run.callbacks.values(), boundaries])
    try:
        run.model.learn(total, callback, log_interval=None)  # type: ignore[arg-type]
    except _StopEarly:
        callback.on_training_end()
    except Exception as error:
        if not isinstance(error, RlframeError):
            refuse_if_diverged(run.model)  # torch reports NaN as a puzzling ValueError
        raise
    if run.model.num_timesteps < total and not run.stopped_early:
        run.stopped_early = "a callback returned False"
    boundaries.observers.at_boundary(is_last=True)


class _StopEarly(Exception):
    """Leaves `learn` at a boundary."""


class _Boundaries(BaseCallback):
    def __init__(self, run: LiveRun, begin: Callable[[], Observers]) -> None:
        super().__init__()
        self._run, self._begin = run, begin

    def _on_training_start(self) -> None:
        self.observers = self._begin()
        call_at_boundaries(self._run.model, self._at_boundary)

    def _on_step(self) -> bool:
        return True

    def _at_boundary(self) -> None:
        if not self._run.stopped_early:
            self.observers.at_boundary(is_last=False)
        if self._run.stopped_early:
            raise _StopEarly
