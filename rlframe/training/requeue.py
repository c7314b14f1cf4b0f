"""What an interrupted run does about the SLURM job that it is in."""

import logging
import signal
from collections.abc import Callable

from rlframe.errors import Interrupted
from rlframe.runs import slurm

log = logging.getLogger(__name__)

NO_CHECKPOINTS = "Not requeued: without the checkpoint callback, every attempt would start from step 0."


def requeue_if_due(interruption: Interrupted, at_time_limit: Callable[[str], None] = slurm.requeue) -> bool:
    """Requeues where SLURM will not: at the time limit, and in the grace time of a preemption.

    After `scancel`, `scontrol requeue` or a preemption without grace, the job is no longer RUNNING,
    and SLURM has already decided. In a grace time it requeues only a job that is alive at the end.
    Returns False if the job simply goes on without the run, as after a `kill` or a `timeout`.
    """
    job = slurm.own_job()
    if job is None or interruption.signal == signal.SIGINT:
        return False
    try:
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
        log.info(f"SLURM job {job} {'is preempted' if is_preempted else 'is at its time limit'}: requeueing.")
        (slurm.requeue if is_preempted else at_time_limit)(job)
    except slurm.SlurmError as error:
        log.warning(f"Could not requeue SLURM job {job}: {error}. The same command resumes it.")
        return False
    return True
