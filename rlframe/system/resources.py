"""The CPUs, memory and GPU slot that this process may use."""

import fcntl
import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
from hydra.core.utils import env_override

from rlframe.config.values import format_bytes
from rlframe.errors import UsageError

CPU_SHARE = "RLFRAME_CPUS"  # set by a sweep whose jobs share one machine
MAX_DEFAULT_THREADS = 8
SLOT = "RLFRAME_SLOT"
log = logging.getLogger(__name__)
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def usable_cpus() -> int:
    """The smallest of the CPU affinity, the cgroup's quota, SLURM's allocation and a sweep's share."""
    import joblib  # imported late, since it imports NumPy

    limits = [joblib.cpu_count()]
    if allocated := _number_in("SLURM_CPUS_PER_TASK") or _number_in("SLURM_CPUS_ON_NODE"):
        limits.append(allocated)
    if share := _number_in(CPU_SHARE):
        limits.append(share)
    for quota, period in map(str.split, _cgroup_values("", "cpu.max")):  # joblib reads only the root cgroup
        if quota.isdecimal():
            limits.append(max(1, int(quota) // int(period)))
    return min(limits)


def usable_memory() -> tuple[int, str]:
    """The bytes that this process may use, and what sets that limit."""
    limits = [(psutil.virtual_memory().total, "this machine")]
    for value in [*_cgroup_values("", "memory.max"), *_cgroup_values("memory", "memory.limit_in_bytes")]:
        if value.isdecimal():
            limits.append((int(value), "the cgroup"))
    cpus = _number_in("SLURM_CPUS_ON_NODE") or _number_in("SLURM_CPUS_PER_TASK") or 1
    if mebibytes := _number_in("SLURM_MEM_PER_NODE") or _number_in("SLURM_MEM_PER_CPU") * cpus:
        limits.append((mebibytes << 20, "the SLURM allocation"))
    return min(limits)


def free_memory() -> tuple[int, str]:
    """The bytes left to this process and its workers, and what sets the limit."""
    limit, limiter = usable_memory()
    this = psutil.Process()
    return max(0, limit - sum(process.memory_info().rss for process in [this, *this.children()])), limiter


def refuse_beyond_memory(nbytes: int) -> None:
    free, limiter = free_memory()
    if nbytes > free:
        raise UsageError(
            f"it would unpack to {format_bytes(nbytes)}, and {limiter} leaves {format_bytes(free)} "
            "of memory. Use fewer transitions, or a machine with more memory."
        )


def _number_in(variable: str) -> int:
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else 0


def _cgroup_values(controller: str, name: str) -> Iterator[str]:
    """Reads the file `name` in this process's cgroup and its ancestors. For cgroup v2, `controller` is ""."""
    lines = _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []
    for _, controllers, group in (line.split(":", 2) for line in lines):
        if controller in controllers.split(","):
            for level in (Path(group), *Path(group).parents):
                file = _CGROUP_ROOT / controller / level.relative_to("/") / name
                if file.is_file():
                    yield file.read_text().strip()


@contextmanager
def holding_a_slot() -> Iterator[None]:
    """Sets $RLFRAME_SLOT to the lowest number that no other job of this user on this machine holds.

    Parallel jobs use the number to spread over the GPUs. It is a file lock, so a killed job's slot is freed.
    """
    with ExitStack() as stack:
        try:
            slot, descriptor = _lock_lowest_slot()
        except OSError as error:
            log.warning(f"This job has no {SLOT}, so it may share a GPU while another is idle: {error}")
        else:
            stack.callback(os.close, descriptor)
            stack.enter_context(env_override({SLOT: str(slot)}))
        yield


def _lock_lowest_slot() -> tuple[int, int]:
    # The temporary directory may be one that several machines share.
    folder = Path(tempfile.gettempdir()) / f"rlframe-slots-{os.getuid()}-{os.uname().nodename}"
    folder.mkdir(mode=0o700, exist_ok=True)
    slot = 0
    while True:
        descriptor = os.open(folder / str(slot), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)  # not inherited by an env's subprocess
        except (BlockingIOError, PermissionError):
            os.close(descriptor)
            slot += 1
        else:
            return slot, descriptor
