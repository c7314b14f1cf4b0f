"""One writer for each run. The kernel holds the lock, so it ends with its process.

Where the file system has no locks, a `lease` takes its place.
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
_held: set[int] = set()
_names: dict[Path, str] = {}


class RunHeldError(RunError):
    """Another live process has the run."""


@store.retrying
def holder(path: Path) -> str | None:
    """Who has the lock, if anyone alive does."""
    with suppress(FileNotFoundError), path.open() as file:
        try:
            if not _lock(file.fileno(), exclusive=False):
                return next((each.holder for each in live_leases(path)), None)
        except BlockingIOError:
            return file.read().strip() or "another process"
    return None


@contextmanager
def holding(path: Path) -> Iterator[None]:
    job = f", SLURM job {os.environ['SLURM_JOB_ID']}" if "SLURM_JOB_ID" in os.environ else ""
    name = f"process {os.getpid()} on {socket.gethostname()}{job}"
    with ExitStack() as stack:
        descriptor, is_locked = _open_and_lock(path)
        _held.add(descriptor)
        stack.callback(_close, descriptor)
        if not is_locked:
            stack.enter_context(_holding_a_lease(path, name))
        _write_name(descriptor, name)
        _names[path] = name
        stack.callback(_names.pop, path, None)
        yield


def check_still_held(path: Path) -> None:
    """A lock on a deleted file excludes no one, so another command may have made the folder anew."""
    with suppress(OSError):  # a folder that is simply gone fails at the next write
        if (name := path.read_text(errors="replace").strip()) and name != _names.get(path, name):
            raise RunHeldError(
                f"{path.parent} has been taken over by {name}, so this process stops. The folder or its lock "
                "was deleted while the run was training, or the disk's locks do not reach other machines."
            )


@store.retrying
def _open_and_lock(path: Path) -> tuple[int, bool]:
    """The open file, and whether the file system could lock it."""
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


class Lease(NamedTuple):
    file: Path
    holder: str
    renewed_at: float
    is_local: bool


@contextmanager
def _holding_a_lease(path: Path, name: str) -> Iterator[None]:
    deadline = time.monotonic() + _WAIT_SECONDS
    while True:
        if others := live_leases(path):
            if not others[0].is_local:
                _wait_for_expiry(path, others[0])
            elif time.monotonic() > deadline:
                raise _in_use(path, others[0].holder)
        else:
            with offered(path, name) as ours:
                if all(each.file == ours for each in live_leases(path)):
                    remove_dead(path)
                    yield
                    return
        time.sleep(random.SystemRandom().uniform(0, 0.05))  # so that two contenders fall out of step


def _wait_for_expiry(path: Path, other: Lease) -> None:
    """A holder on another machine may have died a moment ago, as when SLURM requeues a job."""
    log.info(f"Waiting up to {EXPIRY_SECONDS:.0f} s to see whether {other.holder} is alive.")
    while now := next((each for each in live_leases(path) if each.file == other.file), None):
        if now.renewed_at != other.renewed_at:
            raise _in_use(path, other.holder)
        time.sleep(RENEWAL_SECONDS / 10)


def _in_use(path: Path, name: str) -> RunHeldError:
    return RunHeldError(
        f"{path.parent} is in use by {name}. "
        "Wait for it or stop it; name=... starts a second run of the same settings."
    )


def _lock(descriptor: int, exclusive: bool) -> bool:
    """Returns whether the file system has locks. Raises BlockingIOError if the lock is taken."""
    try:
        # Linux's OFD lock belongs to the open file, as flock does, and GPFS shares only it between nodes.
        if hasattr(fcntl, "F_OFD_SETLK"):
            kind = fcntl.F_WRLCK if exclusive else fcntl.F_RDLCK
            fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", kind, os.SEEK_SET, 0, 0, 0))
        else:
            fcntl.flock(descriptor, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except PermissionError:  # which POSIX allows for a lock that is taken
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
    _held.discard(descriptor)
    with suppress(OSError):  # it is closed all the same
        os.close(descriptor)


def _release_in_forked_child() -> None:
    """A simulator's forked helper would otherwise keep the lock after the run had died."""
    while _held:
        os.close(_held.pop())


os.register_at_fork(after_in_child=_release_in_forked_child)


@contextmanager
def offered(lock_file: Path, holder: str) -> Iterator[Path]:
    """Writes a lease and keeps it renewed. It confers the lock only if `live_leases` then finds no other."""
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


def live_leases(lock_file: Path) -> list[Lease]:
    return [lease for file in _files(lock_file) if (lease := _read_if_live(file))]


def remove_dead(lock_file: Path) -> None:
    for file in _files(lock_file):
        if _read_if_live(file) is None:
            file.unlink(missing_ok=True)


def _files(lock_file: Path) -> list[Path]:
    return store.entries(lock_file.parent, f"{lock_file.name}.*.lease")


def _read_if_live(file: Path) -> Lease | None:
    with suppress(FileNotFoundError, ValueError), file.open() as opened:  # opening refreshes NFS's cache
        facts, renewed_at = json.load(opened), os.fstat(opened.fileno()).st_mtime
        is_local = facts["machine"] == _machine()
        if is_local:
            is_alive = _is_running(facts["pid"], facts["started"])
        else:
            is_alive = time.time() - renewed_at < EXPIRY_SECONDS
        return Lease(file, facts["holder"], renewed_at, is_local) if is_alive else None
    return None


def _is_running(pid: int, started: float) -> bool:
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)  # its number may have been given to a later process
        return process.status() != psutil.STATUS_ZOMBIE and abs(process.create_time() - started) < 2
    return False


def _machine() -> str:
    """Containers may share a host name and still number their processes apart."""
    namespace = Path("/proc/self/ns/pid")
    return f"{socket.gethostname()} {namespace.readlink() if namespace.is_symlink() else ''}"
