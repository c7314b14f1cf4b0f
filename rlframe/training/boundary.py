"""What a run does at each boundary, between an update and the next collection: evaluate, log, save, stop."""

import time
from typing import Self

from stable_baselines3.common.callbacks import BaseCallback

from rlframe.algos.base import StopLearning
from rlframe.callbacks.best_model import BestModel
from rlframe.callbacks.buffer_memory import BufferMemory, OutOfMemoryError
from rlframe.callbacks.checkpoint import Checkpointer
from rlframe.callbacks.evaluation import EarlyStop, Evaluation, MetricChecks, MetricError
from rlframe.callbacks.progress import Progress, Scalars
from rlframe.checkpoint.model import update_count
from rlframe.checkpoint.run import Run
from rlframe.checkpoint.state import RunState
from rlframe.errors import Interrupted
from rlframe.runs import lock
from rlframe.runs.inputs import recording
from rlframe.runs.status import OnProgress, Status
from rlframe.system.signals import StopRequest, TrialPruned

_SECONDS_AFTER_INTERRUPTION = 2.0
_SECONDS_BETWEEN_LOCK_CHECKS = 1.0


class Boundary:
    """Calls the built-in callbacks in order, and acts on signals. Make it once the run is restored."""

    def __init__(
        self,
        state: RunState,
        status: Status,
        stop: StopRequest,
        on_progress: OnProgress,
        late_steps: "StepsAfterInterruption",
    ) -> None:
        run, settings = state.run, state.run.settings.callbacks
        self._run, self._status, self._stop, self._late_steps = run, status, stop, late_steps
        self._best = best = BestModel(run, settings.best_model) if settings.best_model else None
        self._checkpointer = Checkpointer(state, settings.checkpoint) if settings.checkpoint else None
        self._progress = Progress(run, status, best, on_progress)
        in_order = (
            MetricChecks(run) if MetricChecks.is_needed(run.settings) else None,
            best,
            Evaluation(run, best, stop.check) if run.evaluator else None,
            EarlyStop(run, settings.early_stop) if settings.early_stop else None,
            Scalars(run),
            self._checkpointer,  # after all that writes history, so that it covers this boundary's
            self._progress,
            BufferMemory(run) if run.built.buffer and run.built.buffer.frame_bytes else None,
        )
        self._callbacks = [each.at_boundary for each in in_order if each]
        self._left_at = self._lock_checked_at = time.monotonic()

    def at_start(self, *, must_save: bool) -> None:
        """`must_save` is for a run that has loaded other runs' files, and should not need them again."""
        if not self._checkpointer:
            self._run.pool.journal.stop()
        elif must_save:
            self._checkpointer.save()
        if self._best:
            self._best.rescore_if_stale(self._stop.check)
        self._progress.refresh()
        self._status.write(self._run.folder.status_file)

    def before_collecting(self) -> None:
        if self._late_steps.interruption:
            return self._late_steps.at_boundary()
        is_quick = time.monotonic() - self._left_at < _SECONDS_AFTER_INTERRUPTION
        if not self._run.stopped_early:
            try:
                self._call_callbacks(is_last=False)
            except Interrupted as interruption:
                if not (self._checkpointer and is_quick and self._late_steps.are_useful(interruption)):
                    raise
                self._late_steps.begin(interruption)
        if self._run.stopped_early:
            raise StopLearning
        self._left_at = time.monotonic()
        return None

    def at_end(self) -> None:
        """The last checkpoint comes before the final evaluation, so that a longer run can start from it."""
        if self._best:
            self._best.at_boundary(self._run.model.num_timesteps, is_last=False)
        if self._checkpointer:
            self._checkpointer.save()
        self._call_callbacks(is_last=True)
        inexact = self._run.exactness.inexact_reasons
        inexact += [reason for reason in recording.data_changed_in_mid_run() if reason not in inexact]
        self._progress.refresh()
        self.close()

    def close(self) -> None:
        """Waits until old checkpoints are deleted."""
        if self._checkpointer:
            self._checkpointer.wait()

    def _call_callbacks(self, is_last: bool) -> None:
        run = self._run
        if time.monotonic() - self._lock_checked_at > _SECONDS_BETWEEN_LOCK_CHECKS:
            lock.check_still_held(run.folder.lock_file)
            self._lock_checked_at = time.monotonic()
        run.exactness.at_boundary()
        try:
            for at_boundary in self._callbacks:
                at_boundary(run.model.num_timesteps, is_last)
            if not is_last:
                self._stop.check()
        except (Interrupted, MetricError, OutOfMemoryError):
            if self._checkpointer:
                self._checkpointer.save()
            self._progress.refresh()
            raise


class StepsAfterInterruption(BaseCallback):
    """Once an interrupted run is saved, it trains on briefly and unlogged, and notes digests of its weights.

    The resume passes the same steps, and shows that it is exact by matching those digests. As a context
    manager around `learn`, this raises the interruption however `learn` ends.
    """

    def __init__(self, run: Run) -> None:
        super().__init__()
        self._run = run
        self.interruption: Interrupted | None = None
        self._deadline, self._updates_before, self._has_ended_an_episode = 0.0, 0, False
        self._log_writers: list = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_class: type[BaseException] | None, *details: object) -> None:
        if self.interruption:
            self._run.model.logger.output_formats = self._log_writers
            if error_class is None or issubclass(error_class, Exception):  # a resume will meet that error too
                raise self.interruption from None

    def are_useful(self, interruption: Interrupted) -> bool:
        run, exactness = self._run, self._run.exactness
        is_settled = exactness.inexact_reasons or exactness.digests.has_more_to_match or run.stopped_early
        will_resume_exactly = run.settings.env.restore != "reset" and not isinstance(
            interruption, TrialPruned
        )
        return will_resume_exactly and not is_settled

    def begin(self, interruption: Interrupted) -> None:
        model = self._run.model
        self.interruption, self._deadline = interruption, time.monotonic() + _SECONDS_AFTER_INTERRUPTION
        self._updates_before = update_count(model)
        self._log_writers, model.logger.output_formats = model.logger.output_formats, []
        self._run.pool.on_episode = self._note_episode

    def at_boundary(self) -> None:
        """An update and an episode's end are enough, since between them they use most of a run's state."""
        assert self.interruption is not None
        is_enough = self._has_ended_an_episode and update_count(self._run.model) > self._updates_before
        self._run.exactness.digests.at_boundary(always=is_enough)
        if is_enough:
            raise self.interruption

    def _on_step(self) -> bool:
        if self.interruption:
            is_at_total = self.num_timesteps >= self._run.settings.total_timesteps
            if is_at_total or time.monotonic() > self._deadline:
                raise self.interruption
        return True

    def _note_episode(self, episode: object) -> None:
        self._has_ended_an_episode = True
