"""The lock that gives each run one writer. The kernel holds it, so it ends with its process.

Some file systems have no locks, such as Lustre mounted with `noflock`. There each contender writes a lease
file beside the lock file, and then looks for other leases. Of two that do so at once, at least one sees the
other and withdraws. A holder on this machine is alive if its process is. A holder on another machine shows
that it is alive by touching its lease.
"""

import errno
import fcntl
import json
import logging
import os
import random
import secrets
import socket
import struct
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from rlframe.errors import RunError
from rlframe.runs import store

log = logging.getLogger(__name__)

RENEWAL_SECONDS = 3.0
EXPIRY_SECONDS = 60.0
_WAIT_SECONDS = 0.5  # `holder` takes the lock for an instant to test it
_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL)
_open_descriptors: set[int] = set()
_holder_names: dict[Path, str] = {}


class RunHeldError(RunError):
    """Another live process holds the run's lock."""


class _Lease(NamedTuple):
    file: Path
    holder: str
    renewed_at: float
    is_local: bool


@store.retrying
def holder(path: Path) -> str | None:
    """The live process that holds the lock, in words, or None."""
    with suppress(FileNotFoundError), path.open() as file:
        try:
            if not _lock(file.fileno(), exclusive=False):
                return next((each.holder for each in _live_leases(path)), None)
        except BlockingIOError:
            return file.read().strip() or "another process"
    return None


@contextmanager
def holding(path: Path) -> Iterator[None]:
    """Holds the lock at `path` for the block. Raises RunHeldError if another process has it."""
    job = f", SLURM job {os.environ['SLURM_JOB_ID']}" if "SLURM_JOB_ID" in os.environ else ""
    name = f"process {os.getpid()} on {socket.gethostname()}{job}"
    with ExitStack() as stack:
        descriptor, is_locked = _open_and_lock(path)
        _open_descriptors.add(descriptor)
        stack.callback(_close, descriptor)
        if not is_locked:
            stack.enter_context(_holding_a_lease(path, name))
        _write_name(descriptor, name)
        _holder_names[path] = name
        stack.callback(_holder_names.pop, path, None)
        yield


def check_still_held(path: Path) -> None:
    """Raises if another process has taken over the run, as it can after the lock file was deleted."""
    with suppress(OSError):  # a folder that is gone makes the next write fail anyway
        if (name := path.read_text(errors="replace").strip()) and name != _holder_names.get(path, name):
            raise RunHeldError(
                f"{path.parent} has been taken over by {name}, so this process stops. The folder or its lock "
                "was deleted while the run was training, or the disk's locks do not reach other machines."
            )


@store.retrying
def _open_and_lock(path: Path) -> tuple[int, bool]:
    """Returns the file's descriptor, and False if the file system does not support locks."""
    deadline = time.monotonic() + _WAIT_SECONDS
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            return descriptor, _lock(descriptor, exclusive=True)
        except OSError as error:
            os.close(descriptor)
            if not isinstance(error, BlockingIOError):
                raise
        if time.monotonic() > deadline:
            raise _in_use(path, holder(path) or "another process")
        time.sleep(0.02)


def _in_use(path: Path, name: str) -> RunHeldError:
    return RunHeldError(
        f"{path.parent} is in use by {name}. "
        "Wait for it or stop it; name=... starts a second run of the same settings."
    )


def _lock(descriptor: int, exclusive: bool) -> bool:
    """Returns whether the file system has locks. Raises BlockingIOError if the lock is taken."""
    try:
        # Linux's OFD lock belongs to the open file, like flock. Unlike flock, GPFS shares it between nodes.
        if hasattr(fcntl, "F_OFD_SETLK"):
            kind = fcntl.F_WRLCK if exclusive else fcntl.F_RDLCK
            fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", kind, os.SEEK_SET, 0, 0, 0))
        else:
            fcntl.flock(descriptor, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except PermissionError:  # POSIX allows this error for a lock that is taken
        raise BlockingIOError from None
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        return False
    return True


@store.retrying
def _write_name(descriptor: int, name: str) -> None:
    os.ftruncate(descriptor, 0)
    os.pwrite(descriptor, f"{name}\n".encode(), 0)


def _close(descriptor: int) -> None:
    _open_descriptors.discard(descriptor)
    with suppress(OSError):  # the descriptor is closed even after an error
        os.close(descriptor)


def _release_in_forked_child() -> None:
    """A process that a simulator forks would otherwise keep the lock after the run has died."""
    while _open_descriptors:
        os.close(_open_descriptors.pop())


os.register_at_fork(after_in_child=_release_in_forked_child)


# Leases, for file systems without locks


@contextmanager
def _holding_a_lease(path: Path, name: str) -> Iterator[None]:
    deadline = time.monotonic() + _WAIT_SECONDS
    while True:
        if others := _live_leases(path):
            if not others[0].is_local:
                _wait_for_expiry(path, others[0])
            elif time.monotonic() > deadline:
                raise _in_use(path, others[0].holder)
        else:
            with _offering_lease(path, name) as ours:
                if all(each.file == ours for each in _live_leases(path)):
                    _remove_dead_leases(path)
                    yield
                    return
        time.sleep(random.SystemRandom().uniform(0, 0.05))  # so that two contenders fall out of step


def _wait_for_expiry(path: Path, other: _Lease) -> None:
    """Waits for another machine's lease to expire, as after a requeue. Raises if its holder renews it."""
    log.info(f"Waiting up to {EXPIRY_SECONDS:.0f} s to see whether {other.holder} is alive.")
    while now := next((each for each in _live_leases(path) if each.file == other.file), None):
        if now.renewed_at != other.renewed_at:
            raise _in_use(path, other.holder)
        time.sleep(RENEWAL_SECONDS / 10)


@contextmanager
def _offering_lease(lock_file: Path, holder: str) -> Iterator[Path]:
    """Writes a lease and keeps renewing it. The caller has the lock only if no other lease is live."""
    name = f"{lock_file.name}.{secrets.token_hex(8)}.lease"
    process = {"machine": _machine(), "pid": os.getpid(), "started": psutil.Process().create_time()}
    folder = os.open(lock_file.parent, os.O_RDONLY)  # the holder may rename the folder
    is_released = threading.Event()

    def renew() -> None:
        while not is_released.wait(RENEWAL_SECONDS):
            with suppress(OSError):
                os.utime(name, dir_fd=folder)

    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        store.write_json(lock_file.with_name(name), process | {"holder": holder}, suffix=".draft")
        yield lock_file.with_name(name)
    finally:
        is_released.set()
        renewer.join()
        with suppress(OSError):
            os.unlink(name, dir_fd=folder)
        os.close(folder)


def _live_leases(lock_file: Path) -> list[_Lease]:
    return [lease for file in _lease_files(lock_file) if (lease := _read_if_live(file))]


def _remove_dead_leases(lock_file: Path) -> None:
    for file in _lease_files(lock_file):
        if _read_if_live(file) is None:
            file.unlink(missing_ok=True)


def _lease_files(lock_file: Path) -> list[Path]:
    return store.entries(lock_file.parent, f"{lock_file.name}.*.lease")


def _read_if_live(file: Path) -> _Lease | None:
    with suppress(FileNotFoundError, ValueError), file.open() as opened:  # opening refreshes NFS's cache
        facts, renewed_at = json.load(opened), os.fstat(opened.fileno()).st_mtime
        is_local = facts["machine"] == _machine()
        if is_local:
            is_alive = _is_running(facts["pid"], facts["started"])
        else:
            is_alive = time.time() - renewed_at < EXPIRY_SECONDS
        return _Lease(file, facts["holder"], renewed_at, is_local) if is_alive else None
    return None


def _is_running(pid: int, started: float) -> bool:
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)  # the pid may have been reused, so the start time is compared
        return process.status() != psutil.STATUS_ZOMBIE and abs(process.create_time() - started) < 2
    return False


def _machine() -> str:
    """Identifies the host and its pid namespace, since containers may share a host name but not pids."""
    namespace = Path("/proc/self/ns/pid")
    return f"{socket.gethostname()} {namespace.readlink() if namespace.is_symlink() else ''}"
