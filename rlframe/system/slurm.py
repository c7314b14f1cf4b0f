"""Asking SLURM about jobs, and requeueing the job of an interrupted run."""

import logging
import os
import re
import shutil
import signal
import subprocess
from collections.abc import Callable, Iterable

from rlframe.errors import Interrupted

CRASHED = {"FAILED", "OUT_OF_MEMORY", "BOOT_FAIL"}
ENDED = CRASHED | {"COMPLETED", "CANCELLED", "TIMEOUT", "DEADLINE", "NODE_FAIL", "PREEMPTED"}
_PATIENCE_SECONDS = 60


class SlurmError(Exception):
    """A SLURM command failed."""


def own_job() -> str | None:
    """The job that this process is in. For an array's last task, SLURM_JOB_ID names the whole array."""
    if "SLURM_ARRAY_JOB_ID" in os.environ and "SLURM_ARRAY_TASK_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID")


def arrays_of(jobs: Iterable[str]) -> list[str]:
    return sorted({job.partition("_")[0] for job in jobs})


def job_states(jobs: Iterable[str]) -> dict[str, str]:
    """SLURM forgets a job some minutes after its end, and then it is left out."""
    arrays = ",".join(arrays_of(jobs))
    if not arrays or not shutil.which("squeue"):
        return {}
    try:
        listing = _ask(
            "squeue", "--noheader", "--array", "--states=all", "--format=%i %T", f"--jobs={arrays}"
        )
    except SlurmError as error:
        if "Invalid job id" in str(error):
            return {}
        raise
    return dict(re.findall(r"^(\S+) (\S+)$", listing, re.MULTILINE))


def describe(job: str) -> dict[str, str]:
    """The fields that decide whether a job should be requeued."""
    text = _ask("scontrol", "show", "job", job)
    return dict(re.findall(r"\s(JobState|Requeue|BatchFlag|PreemptTime)=(\S+)", text.partition("\n")[2]))


def requeue(job: str) -> None:
    _ask("scontrol", "requeue", job)


def _ask(*command: str) -> str:
    # A user's SQUEUE_PARTITION and the like would hide jobs.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    try:
        result = subprocess.run(
            command, capture_output=True, text=True, env=environment, timeout=_PATIENCE_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SlurmError(str(error)) from None
    if result.returncode:
        raise SlurmError(result.stderr.strip().rpartition("\n")[2] or f"{command[0]} was stopped")
    return result.stdout


log = logging.getLogger(__name__)

NO_CHECKPOINTS = "Not requeued: without the checkpoint callback, every attempt would start from step 0."


def requeue_if_due(interruption: Interrupted, at_time_limit: Callable[[str], None] = requeue) -> bool:
    """Requeues where SLURM will not: at the time limit, and in the grace time of a preemption.

    After `scancel`, `scontrol requeue` or a preemption without grace, the job is no longer RUNNING,
    and SLURM has already decided. In a grace time it requeues only a job that is alive at the end.
    Returns False if the job simply goes on without the run, as after a `kill` or a `timeout`.
    """
    job = own_job()
    if job is None or interruption.signal == signal.SIGINT:
        return False
    try:
        facts = describe(job)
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
        (requeue if is_preempted else at_time_limit)(job)
    except SlurmError as error:
        log.warning(f"Could not requeue SLURM job {job}: {error}. The same command resumes it.")
        return False
    return True
