"""Runs that wait for a job: queueing them for a sweep, giving them up, and requeueing their SLURM jobs."""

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
from rlframe.runs import lock, migrations, store
from rlframe.runs.finding import set_unresumable_progress_aside, store_inputs, with_stored_retention
from rlframe.runs.folder import RunFolder
from rlframe.runs.inputs.project import Project
from rlframe.runs.status import Status
from rlframe.system import slurm
from rlframe.system.output import ignoring_output_errors
from rlframe.system.signals import StopRequest, raising_on_signals

log = logging.getLogger(__name__)
_USUAL_SIGNAL_DELAY_SECONDS = 120
SUBMITTER_LOCK = "submitter.lock"


@dataclass(frozen=True)
class QueueEntry:
    """The .ticket file in a run's folder, which says which sweep or SLURM job is going to run it."""

    sweep: str | None = None
    """The folder of the sweep that queued the run. The submitting process holds a lock there."""
    slurm_job: str | None = None
    log: str | None = None
    cluster: str | None = None
    """The cluster of `slurm_job`, if known."""

    @classmethod
    def of_own_job(cls) -> Self:
        return cls(slurm_job=slurm.own_job(), cluster=slurm.own_cluster())

    @classmethod
    def read(cls, folder: RunFolder) -> Self | None:
        try:
            values = json.loads(store.read_bytes(folder.queue_file))
            # In a copied or moved folder the entry is void, since its job will run the original.
            return cls(**values["ticket"]) if values["run"] == str(folder.path.resolve()) else None
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def write(self, folder: RunFolder) -> None:
        text = json.dumps({"run": str(folder.path.resolve()), "ticket": asdict(self)})
        store.write_atomically(folder.queue_file, text.encode(), suffix=".draft")  # written without the lock

    def submitter_is_alive(self) -> bool:
        return self.sweep is not None and lock.holder(Path(self.sweep) / SUBMITTER_LOCK) is not None


def enqueue(
    job: Job, project: Project | None, folder: RunFolder, sweep: Path, entry_seen: QueueEntry | None
) -> bool:
    """Writes the run's folder and marks it queued. False if another command has taken the run meanwhile."""
    with suppress(lock.RunHeldError), folder.claimed():
        status = None
        with suppress(store.DamagedError):  # the run rebuilds it from the checkpoints
            status = folder.read_status()
        if (status and status.state == "finished") or QueueEntry.read(folder) not in (None, entry_seen):
            return False
        status = status or Status.of_new_run(
            migrations.settings_as_stored(folder.path, job.settings), folder.path
        )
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
    """Records this SLURM job in the run's queue entry while it trains, for nodes that cannot see its lock."""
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
    """Whether `sweep` still owns the run, which may have been moved, finished or queued again since."""
    entry = QueueEntry.read(folder)
    return entry is not None and entry.sweep == str(sweep)


def withdraw(folder: RunFolder, sweep: Path) -> None:
    """Marks a queued run as interrupted once its launcher has returned, unless SLURM has a job for it."""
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
    """Marks a run failed whose job was killed or never began. With `entry`, only if that is still current."""
    with suppress(RlframeError, OSError), folder.claimed():
        status = folder.read_status()
        if status and status.state not in ("finished", "failed") and entry in (None, QueueEntry.read(folder)):
            status.mark_failed(message)
            status.write(folder.status_file)
            with folder.log_file.open("a", encoding="utf-8") as file:
                print(status.error, file=file)


@contextmanager
def requeueing() -> Iterator[None]:
    """Wraps a command, and requeues the user's own SLURM job if the command is interrupted inside one."""
    try:
        with raising_on_signals():
            yield
    except Interrupted as interruption:
        if slurm.own_job():
            with ignoring_output_errors(), StopRequest():  # a requeue makes SLURM send another signal
                _requeue_own_script(interruption)
        raise


def _requeue_own_script(interruption: Interrupted) -> None:
    """Writes a queue entry first, so that sweeps leave the run alone until the job is back."""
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
    """Requeues the job where SLURM will not: at the time limit, and in the grace time of a preemption.

    Returns False if the job goes on without the run, as after `kill` or `timeout`.
    """
    job = slurm.own_job()
    if job is None or interruption.signal == signal.SIGINT:
        return False
    try:
        # Each attempt queries the job again, since a requeue that timed out may have taken effect.
        return slurm.retry_while_busy(lambda: _try_requeue(job, interruption, at_time_limit), signal_delay_s)
    except slurm.SlurmError as error:
        log.warning(f"Could not requeue SLURM job {job}: {error}. The same command resumes it.")
        return False


def _try_requeue(job: str, interruption: Interrupted, at_time_limit: Callable[[str], None]) -> bool:
    """Makes one attempt, and returns what `requeue_if_due` does.

    After `scancel`, `scontrol requeue` or a preemption without grace time, the job is no longer RUNNING, and
    SLURM has already decided. With a grace time, SLURM requeues only a job that is still alive at its end.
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
    """Whether another attempt under the same time limit would get further. If not, logs why."""
    with suppress(RlframeError, OSError):  # a run that had not begun
        if interruption.run and RunFolder(interruption.run).read_settings().callbacks.checkpoint is None:
            log.warning(
                "Not requeued: without the checkpoint callback, every attempt would start from step 0."
            )
            return False
    return True
