"""Build, restore, learn, finish."""

import logging
from collections.abc import Callable
from contextlib import closing

from stable_baselines3.common.callbacks import BaseCallback, CallbackList

from rlframe.algos.hooks import call_at_boundaries
from rlframe.buffers.sizing import HeadStart
from rlframe.callbacks.checkpoint import Checkpointer
from rlframe.config.job import Job
from rlframe.errors import RlframeError
from rlframe.runs import provenance, store
from rlframe.runs.folder import RunFolder
from rlframe.runs.retention import drop_checkpoints
from rlframe.runs.status import Status
from rlframe.state.history import History
from rlframe.state.model import refuse_if_diverged
from rlframe.state.policy_files import write_policy
from rlframe.state.snapshot import Checkpoint, LiveRun, head_start_of, newest_good_checkpoint
from rlframe.training.assembly import Parts, assembled
from rlframe.training.conditions import changes
from rlframe.training.observers import Observers
from rlframe.training.origin import Origin, has_sources
from rlframe.training.signals import StopRequest
from rlframe.training.summary import opening_summary

log = logging.getLogger(__name__)


class Trainer:
    def __init__(
        self,
        job: Job,
        folder: RunFolder,
        status: Status,
        stop: StopRequest,
        on_progress: Callable[[Status], None],
    ) -> None:
        self._job, self._folder, self._status = job, folder, status
        self._stop, self._on_progress = stop, on_progress

    def train(self) -> None:
        settings, folder = self._job.settings, self._folder
        checkpoint = newest_good_checkpoint(folder)
        origin = Origin(settings) if not checkpoint and has_sources(settings) else None
        earlier, head_start = (origin.conditions, origin.head_start) if origin else ({}, HeadStart())
        if checkpoint:
            earlier, head_start = checkpoint.manifest["conditions"], head_start_of(checkpoint.manifest)
        with assembled(settings, earlier, head_start) as parts:
            if origin:
                origin.check(parts)
                head_start = origin.head_start
            self._announce(parts, checkpoint, head_start)
            with closing(
                History(folder, settings, checkpoint.state["history"] if checkpoint else None)
            ) as history:
                model = parts.built.model
                model.set_logger(history.logger)
                parts.pool.on_episode = history.add_episode
                run = LiveRun(folder, settings, model, parts.pool, parts.callbacks, history, parts.conditions)
                run.head_start = head_start
                self._learn(run, lambda: self._begin(run, parts, checkpoint, origin))
                self._finish(run)

    def _announce(self, parts: Parts, checkpoint: Checkpoint | None, head_start: HeadStart) -> None:
        folder, status = self._folder, self._status
        log.info(opening_summary(self._job.settings, folder, parts, head_start))
        for note in [*self._job.notes, *parts.built.notes]:
            log.info(f"Note: {note}")
        if checkpoint:
            status.resumes += 1
            log.info(f"Resuming from step {checkpoint.step:,}.")
        elif status.step:
            log.warning(
                f"This run reached step {status.step:,} but has no checkpoint. "
                f"Starting from step {head_start.step:,}."
            )
        status.state, status.error = "running", None
        folder.write_settings(self._job.settings)
        status.write(folder.status_file)
        provenance.record_start(folder.provenance_file, **parts.conditions)
        # Before the history is cut back: a later checkpoint is damaged, and describes what is being cut.
        drop_checkpoints(
            folder, [step for step in folder.checkpoint_steps() if checkpoint and step > checkpoint.step]
        )

    def _begin(
        self, run: LiveRun, parts: Parts, checkpoint: Checkpoint | None, origin: Origin | None
    ) -> None:
        """Inside `learn`, once it has reset the counters and the envs."""
        if checkpoint:
            problems = run.restore(checkpoint) + changes(checkpoint.manifest["conditions"], run.conditions)
            if problems:
                log.warning(f"This resume is not exact: {'; '.join(problems)}.")
            run.inexact_reasons += [problem for problem in problems if problem not in run.inexact_reasons]
        if origin:
            origin.apply(run)
            if saving := run.settings.callbacks.checkpoint:  # from here on the run does not need its sources
                Checkpointer(run, saving).save()
        self._observers = Observers(run, parts.scorer, self._status, self._stop, self._on_progress)
        call_at_boundaries(run.model, lambda: self._at_boundary(run))

    def _learn(self, run: LiveRun, begin: Callable[[], None]) -> None:
        total = run.settings.total_timesteps
        callback = CallbackList([*run.callbacks.values(), _AtStart(begin)])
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

    def _at_boundary(self, run: LiveRun) -> None:
        if not run.stopped_early:
            self._observers.at_boundary(is_last=False)
        if run.stopped_early:
            raise _StopEarly

    def _finish(self, run: LiveRun) -> None:
        self._observers.at_boundary(is_last=True)
        refuse_if_diverged(run.model)
        finished = self._status.model_copy(update={"state": "finished"})
        with store.committing(run.folder.final, step=finished.step, status=finished.model_dump()) as staging:
            write_policy(staging, run.model)
        self._status.state = "finished"
        self._status.write(run.folder.status_file)


class _StopEarly(Exception):
    """Leaves `learn` at a boundary."""


class _AtStart(BaseCallback):
    def __init__(self, begin: Callable[[], None]) -> None:
        super().__init__()
        self._begin = begin

    def _on_training_start(self) -> None:
        self._begin()

    def _on_step(self) -> bool:
        return True
