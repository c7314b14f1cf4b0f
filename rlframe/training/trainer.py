"""One run from top to bottom: build, restore, learn, finish."""

import itertools
import logging
import os
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial

from stable_baselines3.common.callbacks import BaseCallback

from rlframe.callbacks.collected_data import PlayedActions, ResetSteps
from rlframe.callbacks.user_callbacks import OwnCallbacks, OwnLearnCheck
from rlframe.checkpoint.exactness import Exactness
from rlframe.checkpoint.files import newest_good_checkpoint
from rlframe.checkpoint.model import refuse_if_diverged
from rlframe.checkpoint.run import Parts, Run
from rlframe.checkpoint.state import RunState
from rlframe.config.job import Job
from rlframe.config.schema import Settings
from rlframe.envs.watchdog import came_from_an_env, watching_envs
from rlframe.errors import Interrupted, RlframeError, RunError, UsageError
from rlframe.loggers.history import History
from rlframe.policy.files import write_policy
from rlframe.runs import lock, provenance, store
from rlframe.runs.finding import set_unresumable_progress_aside
from rlframe.runs.folder import RunFolder
from rlframe.runs.status import OnProgress, Status
from rlframe.system.signals import StopRequest
from rlframe.training.boundary import Boundary, StepsAfterInterruption
from rlframe.training.build import build, own_callbacks
from rlframe.training.summary import notes_on_envs, opening_summary
from rlframe.warmstart.extend import UnfitTwinError, choose_twin
from rlframe.warmstart.start import Resume, Start, WarmStart, has_sources

log = logging.getLogger(__name__)

_SECONDS_FOR_A_SIGNAL = 0.2  # SLURM signals a job's processes one by one, and a simulator may be first


def train(job: Job, folder: RunFolder, status: Status, stop: StopRequest, on_progress: OnProgress) -> None:
    """Trains to the end. If an env fails, goes back to the last checkpoint, `env.max_restarts` times."""
    settings, trainer = job.settings, partial(Trainer, job, folder, status, stop, on_progress)
    for restart in itertools.count(1):
        try:
            with watching_envs(stop, settings.env.step_timeout, partial(_exit_at_once, folder, status)):
                try:
                    return trainer(_choose_start(settings, folder)).train()
                except UnfitTwinError as error:
                    log.info(str(error))
                return trainer(_first_start(settings)).train()
        except Exception as error:
            if not _may_restart(error, restart, settings, stop):
                raise
            set_unresumable_progress_aside(folder, status)
    return None


def _choose_start(settings: Settings, folder: RunFolder) -> Start:
    if checkpoint := newest_good_checkpoint(folder):
        return Resume(checkpoint)
    return choose_twin(settings, folder) or _first_start(settings)


def _first_start(settings: Settings) -> Start:
    return WarmStart(settings) if has_sources(settings) else Start()


class Trainer:
    """Takes a run from one start to its end, or to an interruption."""

    def __init__(
        self,
        job: Job,
        folder: RunFolder,
        status: Status,
        stop: StopRequest,
        on_progress: OnProgress,
        start: Start,
    ) -> None:
        self._job, self._folder, self._status, self._stop = job, folder, status, stop
        self._on_progress, self._start = on_progress, start
        self._resources = ExitStack()
        self._boundary: Boundary | None = None
        # To build the run a second time in this process, the user's classes and modules must be as new.
        self._may_build_again = bool(job.settings.env.max_restarts) or start.may_be_given_up
        self._undo_changes: list[Callable[[], None]] = []

    def train(self) -> None:
        try:
            with self._resources:
                run = self._build()
                self._learn(run)  # which first calls `_restore`
                self._finish(run)
        except BaseException:
            for undo in reversed(self._undo_changes):
                undo()
            raise

    def _build(self) -> Run:
        """Bad input fails in the first half, before anything is written."""
        job, folder, start = self._job, self._folder, self._start
        parts = self._resources.enter_context(build(job.settings, start))
        if self._may_build_again:
            self._undo_changes.append(parts.pool.hosts.undo_building)
        start.check(parts)
        parts = replace(parts, starting_point=start.starting_point)  # the check has counted any prefill

        lock.check_still_held(folder.lock_file)  # building can take minutes
        self._announce(parts)
        history = store.retrying(History)(folder, parts.settings, start.prepare_folder(folder))
        self._resources.callback(self._close, history)
        if not start.is_resume:
            history.write_settings(self._status.swept or job.overrides)
        if job.settings.wandb.project:  # the history has just opened the run that W&B's callback needs
            parts.callbacks.update(own_callbacks(job.settings))
        return Run(
            **vars(parts),
            folder=folder,
            history=history,
            exactness=Exactness(folder.digests_file, parts.model),
        )

    def _restore(self, run: Run, late_steps: StepsAfterInterruption) -> None:
        """Runs inside SB3's `learn`, once that has reset the envs and the counters and started the callbacks.

        Anything that was restored earlier would be overwritten by those steps.
        """
        state = RunState(run)
        if self._may_build_again:
            self._undo_changes.append(state.learner.remember_shared_state())
        self._start.restore(state, self._stop.check)
        self._boundary = Boundary(state, self._status, self._stop, self._on_progress, late_steps)
        self._resources.callback(self._boundary.close)
        self._boundary.at_start(must_save=self._start.has_sources)

    def _learn(self, run: Run) -> None:
        model, total, late_steps = run.model, run.settings.total_timesteps, StepsAfterInterruption(run)
        callbacks = [*_sb3_callbacks(run), late_steps]
        try:
            with late_steps:
                model.learn_in_run(
                    total,
                    [OwnLearnCheck(run, callbacks), *callbacks],
                    at_start=partial(self._restore, run, late_steps),
                    at_boundary=self._at_boundary,
                )
        except (RlframeError, UnfitTwinError) as error:
            if isinstance(error, UsageError) and model.num_timesteps > self._start.step:
                raise RunError(str(error)) from None  # bad input would leave no folder, and this is a run
            raise
        except Exception:
            refuse_if_diverged(model)  # torch reports NaN as a puzzling ValueError
            raise
        if self._boundary is None:
            raise UsageError(
                f"{type(model).__name__}.learn never called callback.on_training_start(locals(), globals()), "
                "so the run could not log or save. Call it after _setup_learn, as SB3's own learn does."
            )
        if model.num_timesteps < total and not run.stopped_early:
            run.stopped_early, run.stopped_by_callback = "a callback returned False", True
        self._boundary.at_end()

    def _at_boundary(self) -> None:
        assert self._boundary is not None
        self._boundary.before_collecting()

    @store.retrying
    def _finish(self, run: Run) -> None:
        refuse_if_diverged(run.model)
        finished = self._status.model_copy()
        finished.mark_finished()
        with store.committing(run.folder.final, step=finished.step, status=finished.model_dump()) as staging:
            write_policy(staging, run.model, run.settings)
            run.folder.copy_settings_to(staging)
        self._status.mark_finished()
        self._status.write(run.folder.status_file)

    def _announce(self, parts: Parts) -> None:
        """Tells the user, status.json and provenance.json that the run is starting."""
        job, folder, status = self._job, self._folder, self._status
        log.info(opening_summary(parts, folder))
        for note in [*job.notes, *parts.built.notes, *notes_on_envs(parts)]:
            log.info(f"Note: {note}")
        for warning in parts.pool.description.warnings:
            log.warning(warning)
        self._start.announce(status)
        status.mark_running()
        folder.write_settings(job.settings)
        status.write(folder.status_file)
        provenance.record_start(folder.provenance_file, **parts.conditions)

    def _close(self, history: History) -> None:
        lock.check_still_held(self._folder.lock_file)  # closing writes to the logs
        history.close()


def _sb3_callbacks(run: Run) -> list[BaseCallback]:
    """Those that mend the collected data come before the user's, which then see it as it is stored."""
    callbacks: list[BaseCallback] = []
    if PlayedActions.is_needed(run.model):
        callbacks.append(PlayedActions())
    if run.pool.description.has_reset_steps:
        callbacks.append(ResetSteps(run.settings.seed))
    if run.callbacks:
        callbacks.append(OwnCallbacks(run.callbacks))
    return callbacks


def _may_restart(error: Exception, restart: int, settings: Settings, stop: StopRequest) -> bool:
    """Only an env's failure is worth a restart. Raises the interruption if a signal came with it."""
    env = settings.env
    if isinstance(error, UsageError) or not came_from_an_env(error):
        return False
    time.sleep(_SECONDS_FOR_A_SIGNAL)
    if restart > env.max_restarts and not stop.interruption:
        return False
    log.debug("An env failed.", exc_info=True)
    cause = str(error) if isinstance(error, RlframeError) else f"{env.id} raised {error!r}."
    if stop.interruption:
        log.warning(f"{cause} The signal may have ended its simulator, so the run stops unsaved.")
        raise stop.interruption from None
    log.warning(f"{cause} Restart {restart} of {env.max_restarts}.")
    return True


def _exit_at_once(folder: RunFolder, status: Status, reason: Interrupted | RunError) -> None:
    """For an env that is stuck in native code, where no exception can reach it. This is as safe as a kill."""
    outlook = "The run has finished."
    if status.state != "finished":
        status.mark_interrupted() if isinstance(reason, Interrupted) else status.mark_failed(str(reason))
        outlook = "The same command resumes from the last checkpoint."
    log.warning(f"Leaving at once: {str(reason).rstrip('.')}. {outlook}")
    with suppress(OSError):
        status.write(folder.status_file)
    os._exit(reason.exit_code)
