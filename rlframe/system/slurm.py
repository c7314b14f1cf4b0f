"""Talking to SLURM: which job and cluster this process is in, the state of other jobs, and requeueing."""

import logging
import os
import re
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from typing import TypeVar

from rlframe.errors import retry

T = TypeVar("T")

log = logging.getLogger(__name__)

CRASHED = {"FAILED", "OUT_OF_MEMORY", "BOOT_FAIL"}
ENDED = CRASHED | {"COMPLETED", "CANCELLED", "TIMEOUT", "DEADLINE", "NODE_FAIL", "PREEMPTED"}
_COMMAND_SECONDS = 30
_MIN_ATTEMPTS = 3
_LONGEST_PAUSE_SECONDS = 30
_DEFAULT_LARGEST_ARRAY = 1_000
# SLURM's commands exit with 1 for every failure, so only their message tells a temporary one.
_BUSY = re.compile(
    r"timed out|unable to contact|temporarily|try again|zero bytes|connection|standby|communication", re.I
)


class SlurmError(Exception):
    """A SLURM command failed."""


class SlurmBusyError(SlurmError):
    """The controller did not answer. The command may have taken effect all the same."""


def error_from(message: str) -> SlurmError:
    return SlurmBusyError(message) if _BUSY.search(message) else SlurmError(message)


def retry_while_busy(action: Callable[[], T], seconds: float = 0) -> T:
    """Retries `action` while the controller is busy, for `seconds` and for at least three attempts."""
    deadline = time.monotonic() + seconds

    def backoff() -> Iterator[float]:
        attempt = 1
        while attempt < _MIN_ATTEMPTS or time.monotonic() < deadline:
            yield min(0.1 * 2**attempt, 5)
            attempt += 1

    return retry(action, lambda error: isinstance(error, SlurmBusyError), backoff())


def pauses() -> Iterator[float]:
    """Seconds to wait between polls. They grow, so that a long sweep does not burden the controller."""
    began = time.monotonic()
    while True:
        yield min(1 + (time.monotonic() - began) / 30, _LONGEST_PAUSE_SECONDS)


def own_job() -> str | None:
    """This process's job id. SLURM_JOB_ID alone would name the whole array in an array's last task."""
    if "SLURM_ARRAY_JOB_ID" in os.environ and "SLURM_ARRAY_TASK_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID")


def own_cluster() -> str | None:
    """This cluster's name. Job ids are unique only within a cluster, and clusters may share a disk."""
    return os.environ.get("SLURM_CLUSTER_NAME") or _site_setting(r"^ClusterName\s*= (\S+)")


def largest_array() -> int:
    """The most tasks to put in one job array, within this site's limits."""
    limits = map(_site_setting, (r"^MaxArraySize\s*= (\d+)", r"\bmax_array_tasks=(\d+)"))
    return max(1, min([_DEFAULT_LARGEST_ARRAY, *(int(limit) for limit in limits if limit)]))


def warn_of_unused_cpus() -> None:
    """Warns if the job is bound to too few CPUs. SLURM 22.05 and 23.02 hide --cpus-per-task from srun."""
    allocated = os.environ.get("SLURM_CPUS_PER_TASK", "")
    if allocated.isdecimal() and hasattr(os, "sched_getaffinity"):
        bound = len(os.sched_getaffinity(0))
        if bound < min(int(allocated), os.cpu_count() or 1):
            log.warning(
                f"This job has {allocated} CPUs for each task, and the run is bound to {bound}. "
                "Start it with srun --cpus-per-task=$SLURM_CPUS_PER_TASK."
            )


def arrays_of(jobs: Iterable[str]) -> list[str]:
    """The ids of the arrays to which jobs such as 123_4 belong."""
    return sorted({job.partition("_")[0] for job in jobs}, key=lambda array: (len(array), array))


def job_states(jobs: Iterable[str], cluster: str | None = None) -> dict[str, str]:
    """Each job's state, such as RUNNING. Jobs that ended long enough ago for SLURM to forget are missing."""
    if not (arrays := ",".join(arrays_of(jobs))):
        return {}
    command = ["squeue", "--noheader", "--array", "--states=all", "--format=%i %T", f"--jobs={arrays}"]
    if cluster and (cluster != own_cluster() or "SLURM_CLUSTERS" in os.environ):
        command.append(f"--clusters={cluster}")
    try:
        listing = retry_while_busy(lambda: _run_command(*command))
    except SlurmError as error:
        if "Invalid job id" in str(error):
            return {}
        raise
    return dict(re.findall(r"^(\S+) (\S+)$", listing, re.MULTILINE))


def describe(job: str) -> dict[str, str]:
    """The fields of `scontrol show job` that decide whether a job should be requeued."""
    text = _run_command("scontrol", "show", "job", job)
    return dict(re.findall(r"\s(JobState|Requeue|BatchFlag|PreemptTime)=(\S+)", text.partition("\n")[2]))


def requeue(job: str) -> None:
    _run_command("scontrol", "requeue", job)


def _site_setting(pattern: str) -> str | None:
    with suppress(SlurmError):
        if found := re.search(pattern, _site_config(), re.MULTILINE):
            return found[1]
    return None


@cache
def _site_config() -> str:
    return retry_while_busy(lambda: _run_command("scontrol", "show", "config"))


def _run_command(*command: str) -> str:
    # A user's SQUEUE_PARTITION and the like would hide jobs.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    try:
        result = subprocess.run(
            command, capture_output=True, text=True, env=environment, timeout=_COMMAND_SECONDS
        )
    except FileNotFoundError:
        raise SlurmError(f"there is no {command[0]} here") from None
    except OSError as error:
        raise SlurmError(str(error)) from None
    except subprocess.TimeoutExpired:
        raise SlurmBusyError(f"{command[0]} did not answer in {_COMMAND_SECONDS} s") from None
    if result.returncode < 0:  # SLURM signals every process of a job
        raise SlurmBusyError(f"{command[0]} was stopped")
    if result.returncode:
        raise error_from(result.stderr.strip().rpartition("\n")[2] or f"{command[0]} failed")
    return result.stdout
