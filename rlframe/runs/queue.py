"""Runs that wait for a job: who has queued each one, and what becomes of it if the job never reports."""

import json
import logging
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Self

from rlframe.config.job import Job
from rlframe.config.secrets import conceal_override
from rlframe.errors import Interrupted, RlframeError
from rlframe.runs import lock, store
from rlframe.runs.finding import set_unresumable_progress_aside, store_inputs, with_stored_retention
from rlframe.runs.folder import RunFolder
from rlframe.runs.identity import as_stored_in
from rlframe.runs.inputs.project import Project
from rlframe.runs.status import Status
from rlframe.system import slurm
from rlframe.system.output import ignoring_output_errors
from rlframe.system.signals import StopRequest, raising_on_signals

SUBMITTER_LOCK = "submitter.lock"


@dataclass(frozen=True)
class QueueEntry:
    """A note in a run's folder that says who is going to run it."""

    sweep: str | None = None
    """The folder of the sweep that queued the run. Its submitter holds a lock there."""
    slurm_job: str | None = None
    log: str | None = None
    cluster: str | None = None
    """That of `slurm_job`, where it is known."""

    @classmethod
    def of_own_job(cls) -> Self:
        return cls(slurm_job=slurm.own_job(), cluster=slurm.own_cluster())

    @classmethod
    def read(cls, folder: RunFolder) -> Self | None:
        try:
            values = json.loads(store.read_bytes(folder.queue_file))
            # No one is coming for a copy of the folder.
            return cls(**values["ticket"]) if values["run"] == str(folder.path.resolve()) else None
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def write(self, folder: RunFolder) -> None:
        text = json.dumps({"run": str(folder.path.resolve()), "ticket": asdict(self)})
        store.write_atomically(folder.queue_file, text.encode(), suffix=".draft")  # the job may hold the lock

    def submitter_is_alive(self) -> bool:
        return self.sweep is not None and lock.holder(Path(self.sweep) / SUBMITTER_LOCK) is not None


def enqueue(
    job: Job, project: Project | None, folder: RunFolder, sweep: Path, entry_seen: QueueEntry | None
) -> bool:
    """Stores the run for a job of this sweep. False if another command has taken it since it was seen."""
    with suppress(lock.RunHeldError), folder.claimed():
        status = None
        with suppress(store.DamagedError):  # the run rebuilds it from the checkpoints
            status = folder.read_status()
        if (status and status.state == "finished") or QueueEntry.read(folder) not in (None, entry_seen):
            return False
        status = status or Status.of_new_run(as_stored_in(folder.path, job.settings), folder.path)
        set_unresumable_progress_aside(folder, status)
        store_inputs(folder, job, project)
        status.mark_queued()
        status.swept = list(map(conceal_override, job.swept)) or status.swept
        folder.write_settings(with_stored_retention(job, folder).settings)
        folder.write_hydra_files(job)
        QueueEntry(str(sweep)).write(folder)
        status.write(folder.status_file)
        return True
    return False


@contextmanager
def known_to_slurm(folder: RunFolder) -> Iterator[None]:
    """Around training in a SLURM job. Other nodes then ask SLURM about the run, even if they see no lock."""
    before, job = QueueEntry.read(folder), slurm.own_job()
    if job:
        slurm.warn_of_unused_cpus()
    if job is None or (before and before.sweep and before.slurm_job == job):
        yield
        return
    entry = replace(QueueEntry.of_own_job(), sweep=before.sweep if before else None)
    entry.write(folder)
    try:
        yield
    finally:
        with suppress(OSError):
            is_ours = QueueEntry.read(folder) == entry
            if is_ours and before and before.sweep:
                before.write(folder)
            elif is_ours:
                folder.queue_file.unlink()


def is_queued_by(sweep: Path, folder: RunFolder) -> bool:
    """The run may since have been moved, finished by hand, or queued again by a later command."""
    entry = QueueEntry.read(folder)
    return entry is not None and entry.sweep == str(sweep)


def withdraw(folder: RunFolder, sweep: Path) -> None:
    """Unless SLURM has the run, no one is coming for it once the launcher has returned."""
    entry = QueueEntry.read(folder)
    if entry is None or entry.sweep != str(sweep) or entry.slurm_job:
        return
    with suppress(RlframeError, OSError), folder.claimed():
        if (status := folder.read_status()) and status.has_no_outcome:
            status.mark_interrupted()
            status.write(folder.status_file)
        if not entry.log:
            folder.queue_file.unlink()


def record_failure(folder: RunFolder, message: str, entry: QueueEntry | None = None) -> None:
    """For a job that was killed, or never began. With `entry`, only if no other job has the run by now."""
    with suppress(RlframeError, OSError), folder.claimed():
        status = folder.read_status()
        if status and status.state not in ("finished", "failed") and entry in (None, QueueEntry.read(folder)):
            status.mark_failed(message)
            status.write(folder.status_file)
            with folder.log_file.open("a", encoding="utf-8") as file:
                print(status.error, file=file)


log = logging.getLogger(__name__)

_USUAL_SIGNAL_DELAY_SECONDS = 120


@contextmanager
def requeueing() -> Iterator[None]:
    """Around a command, which may be running inside the user's own SLURM job."""
    try:
        with raising_on_signals():
            yield
    except Interrupted as interruption:
        if slurm.own_job():
            with ignoring_output_errors(), StopRequest():  # SLURM answers a requeue with another signal
                _requeue_own_script(interruption)
        raise


def _requeue_own_script(interruption: Interrupted) -> None:
    """The run's entry makes sweeps leave it alone while SLURM is asked, and until the job is back."""
    folder = RunFolder(interruption.run) if interruption.run else None
    with suppress(OSError):
        if folder:
            QueueEntry.of_own_job().write(folder)
    if not requeue_if_due(interruption) and folder:
        with suppress(OSError):
            folder.queue_file.unlink()


def requeue_if_due(
    interruption: Interrupted,
    at_time_limit: Callable[[str], None] = slurm.requeue,
    signal_delay_s: float = _USUAL_SIGNAL_DELAY_SECONDS,
) -> bool:
    """Requeues where SLURM will not: at the time limit, and in the grace time of a preemption.

    Returns False if the job simply goes on without the run, as after a `kill` or a `timeout`.
    """
    job = slurm.own_job()
    if job is None or interruption.signal == signal.SIGINT:
        return False
    try:
        # Each attempt looks at the job anew, since a requeue that timed out may have taken effect.
        return slurm.retry_while_busy(lambda: _try_requeue(job, interruption, at_time_limit), signal_delay_s)
    except slurm.SlurmError as error:
        log.warning(f"Could not requeue SLURM job {job}: {error}. The same command resumes it.")
        return False


def _try_requeue(job: str, interruption: Interrupted, at_time_limit: Callable[[str], None]) -> bool:
    """After `scancel`, `scontrol requeue` or a preemption without grace, the job is no longer RUNNING,
    and SLURM has already decided. In a grace time it requeues only a job that is alive at the end.
    """
    facts = slurm.describe(job)
    is_preempted = facts.get("PreemptTime", "None") != "None"
    is_due = is_preempted or interruption.signal == signal.SIGUSR2
    if facts.get("JobState") != "RUNNING":
        return True
    if not is_due or facts.get("BatchFlag") == "0":
        return False
    if facts.get("Requeue") == "0":
        log.warning(f"SLURM job {job} may not be requeued. Submit it again, with --requeue.")
        return False
    if not (is_preempted or can_make_progress(interruption)):
        return False
    log.info(f"SLURM job {job} {'is preempted' if is_preempted else 'is at its time limit'}: requeueing.")
    (slurm.requeue if is_preempted else at_time_limit)(job)
    return True


def can_make_progress(interruption: Interrupted) -> bool:
    """Whether another attempt under the same time limit would get further. If not, the log says why."""
    with suppress(RlframeError, OSError):  # a run that had not begun
        if interruption.run and RunFolder(interruption.run).read_settings().callbacks.checkpoint is None:
            log.warning(
                "Not requeued: without the checkpoint callback, every attempt would start from step 0."
            )
            return False
    return True
