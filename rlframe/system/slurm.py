"""SLURM's commands: which job this is, and how other jobs are doing."""

import os
import re
import shutil
import subprocess
import time
from collections.abc import Iterable, Iterator

CRASHED = {"FAILED", "OUT_OF_MEMORY", "BOOT_FAIL"}
ENDED = CRASHED | {"COMPLETED", "CANCELLED", "TIMEOUT", "DEADLINE", "NODE_FAIL", "PREEMPTED"}
_PATIENCE_SECONDS = 60
_LONGEST_PAUSE_SECONDS = 30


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


def pauses() -> Iterator[float]:
    """Seconds to wait between queries. A long sweep has no need to ask the controller every second."""
    began = time.monotonic()
    while True:
        yield min(1 + (time.monotonic() - began) / 30, _LONGEST_PAUSE_SECONDS)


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
