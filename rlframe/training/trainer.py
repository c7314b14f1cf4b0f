"""One run from top to bottom: build, restore, learn, finish."""

import itertools
import logging
import os
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial

from stable_baselines3.common.callbacks import BaseCallback

from rlframe.algos.base import StopLearning
from rlframe.callbacks.best_model import BestModel
from rlframe.callbacks.buffer_memory import BufferMemory, OutOfMemoryError
from rlframe.callbacks.checkpoint import Checkpointer
from rlframe.callbacks.early_stop import EarlyStop
from rlframe.callbacks.evaluation import Evaluation
from rlframe.callbacks.metrics import MetricChecks, MetricError
from rlframe.callbacks.own import OwnCallbacks
from rlframe.callbacks.played_actions import PlayedActions
from rlframe.callbacks.progress import Progress
from rlframe.callbacks.reset_steps import ResetSteps
from rlframe.callbacks.scalars import Scalars
from rlframe.checkpoint.model import refuse_if_diverged, update_count
from rlframe.checkpoint.resume import Checkpoint, newest_good_checkpoint
from rlframe.checkpoint.run import Run
from rlframe.config.job import Job
from rlframe.envs.watchdog import came_from_an_env, watching_envs
from rlframe.errors import Interrupted, RlframeError, RunError, UsageError
from rlframe.policy.files import write_policy
from rlframe.runs import lock, provenance, store
from rlframe.runs.folder import RunFolder
from rlframe.runs.inputs import recording
from rlframe.runs.repeating import set_unresumable_progress_aside
from rlframe.runs.retention import set_damage_aside
from rlframe.runs.status import OnProgress, Status
from rlframe.system.signals import StopRequest, TrialPruned
from rlframe.training.build import build, own_callbacks
from rlframe.training.summary import notes_on_envs, opening_summary
from rlframe.warmstart.extend import Extension, UnfitTwinError, choose_extension
from rlframe.warmstart.start import WarmStart
from rlframe.warmstart.twin import STOPPED_BY_A_CALLBACK

log = logging.getLogger(__name__)

_SECONDS_FOR_EVIDENCE = 2.0
_SECONDS_FOR_A_SIGNAL = 0.2  # SLURM signals a job's processes one by one, and a simulator may be first
_SECONDS_BETWEEN_LOCK_CHECKS = 1.0


def train(job: Job, folder: RunFolder, status: Status, stop: StopRequest, on_progress: OnProgress) -> None:
    """Starts again from the last checkpoint when an env fails, as often as `env.max_restarts` allows."""
    env = job.settings.env
    for restart in itertools.count(1):
        try:
            with watching_envs(stop, env.step_timeout, partial(_leave, folder, status)):
                return _train(job, folder, status, stop, on_progress)
        except Exception as error:
            if isinstance(error, UsageError) or not came_from_an_env(error):
                raise
            time.sleep(_SECONDS_FOR_A_SIGNAL)
            if restart > env.max_restarts and not stop.interruption:
                raise
            log.debug("An env failed.", exc_info=True)
            cause = str(error) if isinstance(error, RlframeError) else f"{env.id} raised {error!r}."
            if stop.interruption:
                log.warning(f"{cause} The signal may have ended its simulator, so the run stops unsaved.")
                raise stop.interruption from None
            log.warning(f"{cause} Restart {restart} of {env.max_restarts}.")
            set_unresumable_progress_aside(folder, status)
    return None


def _train(job: Job, folder: RunFolder, status: Status, stop: StopRequest, on_progress: OnProgress) -> None:
    settings = job.settings
    if start := newest_good_checkpoint(folder) or choose_extension(settings, folder):
        try:
            return _train_from(start, job, folder, status, stop, on_progress)
        except UnfitTwinError as error:
            log.info(str(error))
    return _train_from(WarmStart(settings), job, folder, status, stop, on_progress)


def _train_from(
    start: Checkpoint | WarmStart,
    job: Job,
    folder: RunFolder,
    status: Status,
    stop: StopRequest,
    on_progress: OnProgress,
) -> None:
    resumed = start if type(start) is Checkpoint else None
    with (
        ExitStack() as traces,
        build(
            job.settings,
            start.conditions,
            start.head_start,
            start.path if isinstance(start, Checkpoint) else None,
        ) as run,
    ):
        if job.settings.env.max_restarts or isinstance(start, Extension):
            run.may_start_again = True
            traces.push(lambda failure, *_: run.undo_traces() if failure else None)
        if isinstance(start, WarmStart | Extension):
            start.check(run)
        lock.check_still_held(folder.lock_file)  # building can take minutes
        _announce(job, folder, status, run, start)
        history = start.copy_history(folder) if isinstance(start, Extension) else None
        if resumed:  # later ones are damaged, and describe the history that is about to be cut
            set_damage_aside(folder, resumed.step, bool(resumed.damaged_rows))
        with run.writing_to(folder, resumed.state["history"] if resumed else history):
            if not resumed:
                run.history.write_settings(status.swept or job.overrides)
            if job.settings.wandb.project:
                run.callbacks = own_callbacks(job.settings)
            _Trainer(run, start, status, stop, on_progress).learn()
            _finish(run, status)


class _Trainer(BaseCallback):
    """Calls SB3's own `learn`, restores the run once that has set itself up, and stops at each boundary."""

    def __init__(
        self,
        run: Run,
        start: Checkpoint | WarmStart,
        status: Status,
        stop: StopRequest,
        on_progress: OnProgress,
    ) -> None:
        super().__init__()
        self._run, self._start, self._status, self._stop, self._on_progress = (
            run,
            start,
            status,
            stop,
            on_progress,
        )
        self._overrun: _Overrun | None = None
        self._checkpointer: Checkpointer | None = None
        self._first_step = start.step if isinstance(start, Checkpoint) else start.head_start.step
        self._left_boundary_at = self._lock_checked_at = time.monotonic()

    def learn(self) -> None:
        try:
            self._learn()
            self._end()
        finally:
            if self._checkpointer:
                self._checkpointer.wait()

    def _learn(self) -> None:
        run = self._run
        first: list[BaseCallback] = [PlayedActions()] if PlayedActions.is_needed(run.model) else []
        first += [ResetSteps(run.settings.seed)] if run.pool.description.has_reset_steps else []
        own = [OwnCallbacks(run.callbacks)] if run.callbacks else []
        total = run.settings.total_timesteps
        try:
            run.model.learn_in_run(
                total, [*first, *own, self], at_start=self._restore, at_boundary=self._at_boundary
            )
        except Exception as error:
            if self._overrun:  # a resume will meet the error itself
                raise self._overrun.interruption from None
            if isinstance(error, UsageError) and run.model.num_timesteps > self._first_step:
                raise RunError(str(error)) from None  # bad input would leave no folder, and this is a run
            if not isinstance(error, RlframeError | UnfitTwinError):
                refuse_if_diverged(run.model)  # torch reports NaN as a puzzling ValueError
            raise
        finally:
            if self._overrun:
                self._overrun.end()
        if self._overrun:
            raise self._overrun.interruption
        if run.model.num_timesteps < total and not run.stopped_early:
            run.stopped_early = STOPPED_BY_A_CALLBACK

    def _end(self) -> None:
        """The last checkpoint holds nothing that is done only at the end, so a longer run can start there."""
        if self._best:
            self._best.at_boundary(self._run.model.num_timesteps, is_last=False)
        if self._checkpointer:
            self._checkpointer.save()
        self._run_callbacks(is_last=True)
        recording.check_data()
        if edits := [edit.reason for edit in recording.current_record().edits if edit.step is None]:
            self._run.mark_inexact(list(dict.fromkeys(edits)))
        self._progress.refresh()

    def _restore(self) -> None:
        run, settings = self._run, self._run.settings.callbacks
        run.start_tracking()
        self._start.restore(run, self._stop.check)

        self._best = best = BestModel(run, settings.best_model) if settings.best_model else None
        evaluation = Evaluation(run, best, self._stop.check) if run.evaluator else None
        early_stop = EarlyStop(run, settings.early_stop) if settings.early_stop else None
        self._checkpointer = Checkpointer(run, settings.checkpoint) if settings.checkpoint else None
        self._progress = Progress(run, self._status, best, self._on_progress)
        metrics = MetricChecks(run) if MetricChecks.is_needed(run.settings) else None
        memory = BufferMemory(run) if run.built.buffer and run.built.buffer.frame_bytes else None
        # The checkpoint comes after all that writes history, so that it covers this boundary's.
        in_order = (metrics, best, evaluation, early_stop, Scalars(run), self._checkpointer)
        self._callbacks: list[Callable[[int, bool], None]] = [
            each.at_boundary for each in (*in_order, self._progress, memory) if each
        ]
        if not self._checkpointer:
            run.pool.journal.stop()
        elif self._start.has_sources:
            self._checkpointer.save()  # from here on the run does not need its sources
        if best:
            best.rescore_if_stale(self._stop.check)
        self._progress.refresh()
        self._status.write(run.folder.status_file)

    def _on_step(self) -> bool:
        if self._overrun:
            self._overrun.at_step()
        return True

    def _at_boundary(self) -> None:
        if self._overrun:
            return self._overrun.at_boundary()
        run, seconds_between = self._run, time.monotonic() - self._left_boundary_at
        if not run.stopped_early:
            try:
                self._run_callbacks(is_last=False)
            except Interrupted as interruption:
                is_worth_it = self._checkpointer and seconds_between < _SECONDS_FOR_EVIDENCE
                if not (is_worth_it and _Overrun.is_of_use(run, interruption)):
                    raise
                self._overrun = _Overrun(run, interruption)
        if run.stopped_early:
            raise StopLearning
        self._left_boundary_at = time.monotonic()
        return None

    def _run_callbacks(self, is_last: bool) -> None:
        run = self._run
        if time.monotonic() - self._lock_checked_at > _SECONDS_BETWEEN_LOCK_CHECKS:
            lock.check_still_held(run.folder.lock_file)
            self._lock_checked_at = time.monotonic()
        run.compare_weights()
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


class _Overrun:
    """After its checkpoint, an interrupted run trains on briefly and unlogged, to leave digests."""

    def __init__(self, run: Run, interruption: Interrupted) -> None:
        self._run, self.interruption = run, interruption
        self._deadline = time.monotonic() + _SECONDS_FOR_EVIDENCE
        self._updates, self._episodes = update_count(run.model), 0
        self._writers, run.model.logger.output_formats = run.model.logger.output_formats, []
        run.pool.on_episode = self._count_episode

    @staticmethod
    def is_of_use(run: Run, interruption: Interrupted) -> bool:
        is_needed = not (run.inexact_reasons or run.digests.has_more_to_match or run.stopped_early)
        return is_needed and run.settings.env.restore != "reset" and not isinstance(interruption, TrialPruned)

    def at_step(self) -> None:
        if (
            time.monotonic() > self._deadline
            or self._run.model.num_timesteps >= self._run.settings.total_timesteps
        ):
            raise self.interruption

    def at_boundary(self) -> None:
        is_enough = self._episodes and update_count(self._run.model) > self._updates
        self._run.digests.at_boundary(always=bool(is_enough))
        if is_enough:
            raise self.interruption

    def end(self) -> None:
        self._run.model.logger.output_formats = self._writers

    def _count_episode(self, episode: object) -> None:
        self._episodes += 1


def _announce(job: Job, folder: RunFolder, status: Status, run: Run, start: Checkpoint | WarmStart) -> None:
    log.info(opening_summary(run, folder))
    for note in [*job.notes, *run.built.notes, *notes_on_envs(run)]:
        log.info(f"Note: {note}")
    for warning in run.pool.description.warnings:
        log.warning(warning)
    if type(start) is Checkpoint:
        status.resumes += 1
        log.info(f"Resuming from step {start.step:,}.")
    status.mark_running()
    folder.write_settings(job.settings)
    status.write(folder.status_file)
    provenance.record_start(folder.provenance_file, **run.conditions)


@store.retrying
def _finish(run: Run, status: Status) -> None:
    refuse_if_diverged(run.model)
    finished = status.model_copy()
    finished.mark_finished()
    with store.committing(run.folder.final, step=finished.step, status=finished.model_dump()) as staging:
        write_policy(staging, run.model, run.settings)
        run.folder.copy_settings_to(staging)
    status.mark_finished()
    status.write(run.folder.status_file)


def _leave(folder: RunFolder, status: Status, reason: Interrupted | RunError) -> None:
    """For an env that is stuck in native code, where no exception can reach it. As safe as any kill."""
    outlook = "The run has finished."
    if status.state != "finished":
        status.mark_interrupted() if isinstance(reason, Interrupted) else status.mark_failed(str(reason))
        outlook = "The same command resumes from the last checkpoint."
    log.warning(f"Leaving at once: {str(reason).rstrip('.')}. {outlook}")
    with suppress(OSError):
        status.write(folder.status_file)
    os._exit(reason.exit_code)
