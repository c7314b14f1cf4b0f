"""Build, restore, learn, finish."""

import logging
from contextlib import closing

from rlframe.checkpoint.checkpoint import LiveRun
from rlframe.checkpoint.model import refuse_if_diverged
from rlframe.config.job import Job
from rlframe.loggers.history import History
from rlframe.policy.files import write_policy
from rlframe.runs import provenance, store
from rlframe.runs.folder import RunFolder
from rlframe.runs.status import OnProgress, Status
from rlframe.system.signals import StopRequest
from rlframe.training.assembly import Parts, assembled
from rlframe.training.learning import learn
from rlframe.training.observers import Observers
from rlframe.training.start import Start
from rlframe.training.summary import opening_summary

log = logging.getLogger(__name__)


def train(job: Job, folder: RunFolder, status: Status, stop: StopRequest, on_progress: OnProgress) -> None:
    settings, start = job.settings, Start(job.settings, folder)
    with assembled(settings, start.conditions, start.head_start) as parts:
        start.check(parts)
        _open(job, folder, status, parts, start)
        with closing(History(folder, settings, start.history)) as history:
            model = parts.built.model
            model.set_logger(history.logger)
            parts.pool.on_episode = history.add_episode
            run = LiveRun(folder, settings, model, parts.pool, parts.callbacks, history, parts.conditions)
            run.head_start = start.head_start

            def begin() -> Observers:
                start.restore(run)
                return Observers(run, parts.scorer, status, stop, on_progress)

            learn(run, begin)
            _finish(run, status)


def _open(job: Job, folder: RunFolder, status: Status, parts: Parts, start: Start) -> None:
    log.info(opening_summary(job.settings, folder, parts, start.head_start))
    for note in [*job.notes, *parts.built.notes]:
        log.info(f"Note: {note}")
    start.announce(status)
    status.mark_running()
    folder.write_settings(job.settings)
    status.write(folder.status_file)
    provenance.record_start(folder.provenance_file, **parts.conditions)
    start.drop_later_checkpoints()


def _finish(run: LiveRun, status: Status) -> None:
    refuse_if_diverged(run.model)
    finished = status.model_copy()
    finished.mark_finished()
    with store.committing(run.folder.final, step=finished.step, status=finished.model_dump()) as staging:
        write_policy(staging, run.model)
    status.mark_finished()
    status.write(run.folder.status_file)
