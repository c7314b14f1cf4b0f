"""Putting the SLURM job of an interrupted run back in the queue."""

import logging
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from rlframe.errors import Interrupted, RlframeError
from rlframe.runs.folder import RunFolder
from rlframe.runs.queue import QueueEntry
from rlframe.system import slurm
from rlframe.system.output import ignoring_output_errors
from rlframe.system.signals import StopRequest, raising_on_signals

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
